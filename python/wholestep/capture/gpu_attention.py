"""PyTorch's fused attention on a GPU, as operators that a graph can hold.

Flash, efficient and cuDNN attention also give integers, host tensors or unsigned ones, and their dropout
draws from the generator when they run. So each is replaced by a twin in the namespace `wholestep`, which
takes and gives only what a graph has. Its random numbers are set aside when it is recorded, which keeps
eager's order of draws.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholestep.backends import cuda, cuda_delegates
from wholestep.capture.calls import GPU_ATTENTION, name_of
from wholestep.capture.learn.arguments import map_leaves, tensors_in
from wholestep.capture.learn.effects import Layout, named_arguments
from wholestep.torch_internals import Operator, has_plain_bytes, plain_torch, schema

_LIBRARY = torch.library.Library("wholestep", "DEF")
_STATE = "philox_seed", "philox_offset"
_MOST_FORMS = 1024


def _reserve(device: torch.device, count: int) -> Tensor:
    """Moves a GPU's generator on, and gives the seed and offset that it had."""
    generator = cuda.generators()[device.index]
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + cuda_delegates.in_whole_blocks(count))
    return torch.tensor([seed - (seed >> 63 << 64), offset], dtype=torch.int64, device="cpu")


def _retyped(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    with plain_torch():
        return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _is_computed(name: str, result: Tensor | Layout, drops_out: bool) -> bool:
    """The other results are the generator's state on the host, or are left unwritten."""
    return result.dtype.is_floating_point or (drops_out and result.device.type == "cuda" and name != "unused")


def _named_results(operator: Operator, results: Any) -> zip[tuple[str, Any]]:
    return zip((x.name for x in schema(operator).returns), results, strict=True)


# The twins.


def _forward(operator: Operator, place: Tensor | None, count: int, *args: Any, **kwargs: Any) -> list[Tensor]:
    drops_out = place is not None
    with (
        contextlib.nullcontext()
        if place is None
        else cuda_delegates.drawing_from(place, count, args[0].device)
    ):
        results = operator(*args, **kwargs)
    # Efficient attention has its state on the GPU only while it is captured.
    keeps_state = drops_out and "efficient" not in name_of(operator)
    return [
        x if x.is_floating_point() else x.view(torch.int64)
        for name, x in _named_results(operator, results)
        if isinstance(x, Tensor) and _is_computed(name, x, keeps_state)
    ]


def _backward(operator: Operator, state_dtype: torch.dtype, *args: Any, **kwargs: Any) -> list[Tensor]:
    given = named_arguments(operator, args, kwargs)
    for name in _STATE:
        if (state := given[name]) is None:
            given[name] = torch.empty((), dtype=state_dtype, device="cpu")
        else:
            given[name] = cuda_delegates.for_capture(state) if state.is_cpu else state.view(state_dtype)
    return [x for x in operator(**given) if x is not None]


# What is called in place of PyTorch's operators.


class _Form(NamedTuple):
    results: tuple[Any, ...]  # with a `Layout` for each tensor
    draws: int


_forms: dict[Hashable, _Form] = {}


def _form_of(operator: Operator, args: Any, kwargs: Any) -> _Form:
    """What a forward call gives and draws. It is made once to see, on values that may not be written yet."""
    with plain_torch():
        key = (
            operator,
            repr(map_leaves(lambda x: Layout.of(x) if isinstance(x, Tensor) else x, (args, kwargs))),
        )
        if key not in _forms:
            with cuda_delegates.as_default(generator := torch.Generator(args[0].device)):
                results = operator(*args, **kwargs)
            if len(_forms) >= _MOST_FORMS:
                _forms.clear()
            layouts = tuple(Layout.of(x) if isinstance(x, Tensor) else x for x in results)
            count, scores = generator.get_offset(), args[0].shape[:-1].numel() * args[1].shape[-2]
            # Before it is rounded up, the count follows sizes that vary as a polynomial.
            _forms[key] = _Form(layouts, scores if cuda_delegates.in_whole_blocks(scores) == count else count)
    return _forms[key]


def _call_forward(operator: Operator, twin: Operator, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    form = _form_of(operator, args, kwargs)
    place = torch.ops.wholestep.reserve.default(args[0].device, form.draws) if form.draws else None
    computed = iter(twin(place, form.draws, *args, **kwargs))

    def result(name: str, like: Any) -> Any:
        if not isinstance(like, Layout):
            return like
        if _is_computed(name, like, place is not None):
            return _retyped(next(computed), like.dtype)
        if place is not None and name in _STATE:
            return place[_STATE.index(name)]
        return _retyped(torch.zeros(like.shape, dtype=torch.int64, device=like.device), like.dtype)

    return tuple(result(*pair) for pair in _named_results(operator, form.results))


def _call_backward(operator: Operator, twin: Operator, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    given = named_arguments(operator, args, kwargs)
    dtype = given[_STATE[0]].dtype
    for name in _STATE:
        is_unread = given[name].is_cpu and not given["dropout_p"]
        given[name] = None if is_unread else _retyped(given[name], torch.int64)
    gradients = twin(dtype, **given)  # the last, the bias's, may be missing
    return *gradients, *[None] * (len(schema(operator).returns) - len(gradients))


_replacements: dict[Operator, Callable[..., Any]] = {}


def replacement_of(operator: Operator, args: Any) -> Callable[..., Any] | None:
    if operator not in _replacements:
        return None
    tensors = tensors_in(args)
    are_plain = all(type(x) in (Tensor, torch.nn.Parameter) and has_plain_bytes(x) for x in tensors)
    return _replacements[operator] if are_plain and tensors[0].is_cuda else None


def _define(signature: str, function: Callable[..., Any], *tags: torch.Tag) -> Operator:
    name = _LIBRARY.define(signature, tags=tags)
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    return getattr(torch.ops.wholestep, name).default


def install() -> None:
    _define("reserve(Device device, int count) -> Tensor", _reserve, torch.Tag.nondeterministic_seeded)
    for name in GPU_ATTENTION:
        operator = getattr(torch.ops.aten, name).default
        arguments = str(schema(operator)).partition("(")[2].partition(") -> ")[0]
        first, run, call = (
            ("ScalarType state_dtype", _backward, _call_backward)
            if name.endswith("backward")
            else ("Tensor? place, int count", _forward, _call_forward)
        )
        twin = _define(f"{name}({first}, {arguments}) -> Tensor[]", functools.partial(run, operator))
        _replacements[operator] = functools.partial(call, operator, twin)
