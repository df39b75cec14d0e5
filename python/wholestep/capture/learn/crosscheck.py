"""Compares a rule with the operator that it stands for, once for each kind of call.

The rules were written against the CPU kernels of a few versions of torch. Another device or version may give
other results, and then PyTorch must run the operator. Only differences far beyond rounding count.
"""

from __future__ import annotations

import functools
import logging
import math
import random
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from wholestep import ir, lowering
from wholestep.backends import interpreter
from wholestep.capture.learn import gpu, pairs
from wholestep.capture.learn.arguments import map_leaves, tensors_in
from wholestep.capture.learn.effects import Layout, named_arguments
from wholestep.torch_internals import Operator, operator_name, plain_torch

_log = logging.getLogger("wholestep")

# A larger call is not worth the time and memory, and leaves the comparison to a smaller one.
_MOST_ELEMENTS = {False: 1 << 17, True: 1 << 24}  # on the CPU, and on a GPU
_PERIOD = 1021
_MOST_INDICES = 100
_FEW_INTEGERS = 9  # so that no function of one overflows
_TOLERANCE = 0.03
_HALF_TOLERANCE = 0.15

# These trust some arguments to be what their forward operator gave for the others.
_NEED_THEIR_FORWARD = frozenset(
    "native_batch_norm_backward log_sigmoid_backward max_pool2d_with_indices_backward "
    "max_pool3d_with_indices_backward adaptive_max_pool3d_backward "
    "adaptive_max_pool2d_backward _scaled_dot_product_flash_attention_for_cpu_backward".split()
)

_verdicts: dict[Hashable, bool] = {}


def agrees(operator: Operator, args: Any, kwargs: Any, results: Sequence[Tensor | None]) -> bool:
    """False if the rule is known to differ from the operator on calls like this one, which it can lower."""
    signature = _signature(operator, args, kwargs)
    if signature in _verdicts:
        return _verdicts[signature]
    tensors = tensors_in((args, kwargs, list(results)))
    sizes = [max(x.numel(), _span(Layout.of(x))) for x in tensors]
    if not all(x.numel() for x in tensors_in((args, kwargs, list(results[:1])))):
        return True
    if sum(sizes) > _MOST_ELEMENTS[gpu.is_involved(tensors)]:
        return True
    try:
        with plain_torch():
            same = (
                operator_name(operator)[1] in _NEED_THEIR_FORWARD
                or _Trial(operator, args, kwargs, results).passes()
            )
    except torch.OutOfMemoryError:
        return True  # as for one that is too large
    if not same:
        _log.warning("the native form of %s differs from PyTorch's here, so PyTorch will run it", operator)
    _verdicts[signature] = same
    return same


def _signature(operator: Operator, args: Any, kwargs: Any) -> Hashable:
    """All but the sizes, axes and numbers."""

    def kind(argument: Any) -> object:
        if isinstance(argument, Tensor):
            return argument.dtype, argument.device.type, argument.dim() > 0
        if isinstance(argument, list | tuple):
            return frozenset(map(kind, argument))
        return argument if isinstance(argument, bool | str | torch.dtype | torch.device) else type(argument)

    given = named_arguments(operator, args, kwargs)
    return operator, given.get("reduction"), *((name, kind(x)) for name, x in given.items())


def _span(layout: Layout) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))


@functools.cache
def _fractions() -> Tensor:
    """Evenly spread over (0, 1), in no order. They come from no generator of the user's."""
    order = random.Random(0).sample(range(_PERIOD), _PERIOD)
    return (torch.tensor(order, dtype=torch.float32, device="cpu") + 0.5) / _PERIOD


@functools.cache
def _pattern(dtype: torch.dtype, indices: int, is_signed: bool) -> Tensor:
    """Floats stay away from zero, and most are positive so that sums do not cancel."""
    fractions = _fractions()
    if dtype == torch.bool:
        return fractions < 0.5
    if dtype.is_complex:
        real = _pattern(dtype.to_real(), indices, is_signed)
        return torch.complex(real, real.flip(0))
    if not dtype.is_floating_point:
        return (fractions * indices + (not is_signed)).to(dtype)
    if not is_signed:
        return (fractions * 0.8 + 0.1).to(dtype)
    return torch.where(fractions < 0.3, -0.25 - 2 * fractions, 2 * fractions - 0.35).to(dtype)


class _Trial:
    """One call as a graph of its own."""

    def __init__(self, operator: Operator, args: Any, kwargs: Any, results: Sequence[Tensor | None]) -> None:
        self.operator, self.tree = operator, (args, kwargs)
        self.tensors = list({id(x): x for x in tensors_in(self.tree)}.values())
        self.graph = ir.Graph()
        inputs = [
            lowering.operand(self.graph.input(slot, x.dtype.to_real(), pairs.shape_of(x)), x.dtype)
            for slot, x in enumerate(self.tensors)
        ]
        symbols, keywords = self._with(inputs)
        lowered = gpu.lower(self.graph, operator, symbols, keywords, results, gpu.is_involved(self.tensors))
        written = dict(lowered.writes)
        self.values = lowered.results + [written[x] if x in written else lowering.stored(x) for x in inputs]

    def _with(self, operands: Sequence[Any]) -> Any:
        by_id = dict(zip(map(id, self.tensors), operands, strict=True))
        return map_leaves(lambda leaf: by_id[id(leaf)] if isinstance(leaf, Tensor) else leaf, self.tree)

    def passes(self) -> bool:
        """The graph goes first, since on a GPU an operator that refuses its data ends the use of CUDA."""
        for is_signed in (True, False):  # probabilities and divisors must be positive
            operands = [self._operand(number, is_signed) for number in range(len(self.tensors))]
            try:
                found = self._interpret(operands)
            except interpreter.NodeFailed:
                continue
            args, kwargs = self._with(operands)
            try:
                result = self.operator(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, IndexError, ValueError):
                return False
            results = list(result) if isinstance(result, tuple | list) else [] if result is None else [result]
            tolerance = _HALF_TOLERANCE if any(x.dtype in ir.HALVES for x in operands) else _TOLERANCE
            both = zip(found, results + operands, strict=True)
            return all(got is None or _is_close(got, pairs.of(want), tolerance) for got, want in both)
        return True

    def _operand(self, number: int, is_signed: bool) -> Tensor:
        layout, nodes = Layout.of(self.tensors[number]), self.graph.nodes
        bounds = [
            attrs[1] for op, _, _, reads, attrs in nodes if op == "check" and nodes[reads[0]][1] != "bool"
        ]
        pattern = _pattern(layout.dtype, min(*bounds, _MOST_INDICES) if bounds else _FEW_INTEGERS, is_signed)
        start, span = (number * 389 + 1) % _PERIOD, _span(layout)
        if number and any(node[0] == "scatter" for node in nodes):  # any of several stores to a place may win
            pattern = pattern[start].expand(_PERIOD)
        memory = pattern.to(layout.device).repeat(math.ceil((start + span) / _PERIOD))[start:].clone()
        return memory.as_strided(layout.shape, layout.strides)

    def _interpret(self, operands: Sequence[Tensor]) -> list[Tensor | None]:
        nodes, scalars = self.graph.nodes, [float(number) for number in self.graph.scalars]
        roots = [x.id for x in self.values if x is not None]
        roots += [id for id, node in enumerate(nodes) if node[0] == "check"]
        values = interpreter.values_of(
            nodes, roots, list(map(pairs.of, operands)), scalars, lambda slot, operands: ()
        )
        return [None if x is None else values[x.id].clone() for x in self.values]


def _is_close(got: Tensor, want: Tensor, tolerance: float) -> bool:
    got = got.to(want.device)
    if torch.equal(got, want):
        return True
    if not want.is_floating_point():
        return False
    got, want = got.double(), want.double()
    typical = max(want.abs().nan_to_num_(0, 0).mean().item(), tolerance)
    return torch.allclose(got, want, tolerance, tolerance * typical, equal_nan=True)
