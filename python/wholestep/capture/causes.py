"""Says why a call cannot be part of a graph, for the break that it makes."""

import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.api_types import Break
from wholestep.backends import cuda
from wholestep.capture import calls, learn, reasons, reports
from wholestep.capture.learn.arguments import tensors_in
from wholestep.capture.learn.effects import named_arguments
from wholestep.ir import COMPLEX, DTYPES, MAX_RANK


def _oddity_of(tensor: Tensor) -> str | None:
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return f"is of the subclass {type(tensor).__name__}"
    if tensor.is_nested:
        return "is a nested tensor"
    if tensor.layout != torch.strided:
        return f"has the layout {tensor.layout}"
    if tensor.dtype not in DTYPES and tensor.dtype not in COMPLEX:
        return f"has the dtype {tensor.dtype}"
    if not (tensor.is_cpu or (tensor.is_cuda and cuda.is_usable())):
        return f"is on the device {tensor.device}"
    if tensor.dim() > (limit := MAX_RANK - tensor.is_complex()):
        return f"has {tensor.dim()} dimensions, and the limit is {limit}"
    if not (internals.has_plain_bytes(tensor) and internals.has_storage(tensor)):
        return "has no bytes of its own that hold its values"
    if tensor.data_ptr() % tensor.itemsize:
        return "lies at an address that is not a multiple of its element's size"
    return None


def _arguments(function: Any, args: Any, kwargs: Any) -> Iterator[tuple[object, object]]:
    """Each with its name, or else its position from 1."""
    if isinstance(function, internals.Operator):
        yield from named_arguments(function, args, kwargs).items()
    else:
        yield from (*enumerate(args, 1), *kwargs.items())


def _cause_in_function(function: Any) -> str:
    if isinstance(function, internals.Operator | internals.OperatorPacket):
        if (namespace := internals.operator_name(function)[0]) != "aten":
            return f"it is an operator of the library {namespace}, whose effects are unknown"
    elif calls.classify(function, False) == _core.COLLECTIVE:
        return "it is asynchronous, or its tensor is not contiguous"
    elif isinstance(function, types.FunctionType) and function.__module__ not in calls.PURE_MODULES:
        return f"it is a function of {function.__module__}, whose effects are unknown"
    return learn.failures.get(calls.name_of(function), "it works on a tensor's memory directly")


def _cause_of(function: Any, args: Any, kwargs: Any) -> str:
    if internals.is_functorch_active():
        return "it is called under torch.func"
    if internals.dispatch_mode_count():
        return "another dispatch mode is active"
    with internals.plain_torch():
        for name, argument in _arguments(function, args, kwargs):
            for oddity in filter(None, map(_oddity_of, tensors_in(argument))):
                return f"its argument {name} {oddity}"
    return _cause_in_function(function)


def locate_break(reason: int, function: Any = None, args: Any = (), kwargs: Any = None) -> Break:
    cause = _cause_of(function, args, kwargs or {}) if function and reasons.has_cause(reason) else ""
    return reports.locate(reason, function, cause)
