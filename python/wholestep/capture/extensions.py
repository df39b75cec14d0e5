"""Runs the graph before C code that no mode sees reads a tensor: an extension's, and a few of torch's own.

Only a library that is linked to torch's Python bindings can take a tensor apart. Any other must ask it for a
pointer, an array or DLPack, all of which capture sees.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import types
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from typing import Any

import torch
from torch import Tensor

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.capture import mappings, reports
from wholestep.capture.reasons import Reason


def _call_on_real_values(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """It may also use tensors that it was given earlier, so all must be real."""
    _core.await_graph(None)
    return _core.call_outside_graph(Reason.EXTENSION, function, args, kwargs)


def _is_linked_to_torch(path: str) -> bool:
    if os.path.realpath(path).startswith(os.path.realpath(reports.TORCH) + os.sep):
        return False
    try:
        return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), internals.BINDINGS_SYMBOL)
    except OSError:  # it is no library, or its file has gone
        return False


def _intercept_extensions() -> None:
    code = [x for x in mappings.read() if x.is_code]
    spans = [x.addresses for x in code if _is_linked_to_torch(x.path)]
    for found in gc.get_objects() if spans else ():
        if issubclass(type(found), types.BuiltinFunctionType):
            address = _core.address_of(found)
            if any(address in span for span in spans):
                _core.intercept(found, _call_on_real_values, None)


def _watch_imports() -> None:
    load = ExtensionFileLoader.exec_module

    @functools.wraps(load)
    def exec_module(self: ExtensionFileLoader, module: types.ModuleType) -> None:
        load(self, module)
        if _is_linked_to_torch(self.path):
            _intercept_extensions()

    ExtensionFileLoader.exec_module = exec_module  # type: ignore[method-assign]


def install() -> None:
    for function in internals.DLPACK_EXPORTERS:
        _core.intercept(function, _call_on_real_values, None)
    _core.intercept_set_state(torch.Generator.set_state, _call_on_real_values)
    Tensor.__dlpack_c_exchange_api__ = _core.intercept_dlpack(Tensor.data_ptr)
    _intercept_extensions()
    _watch_imports()
