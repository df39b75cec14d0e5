"""Sorting along a short axis, by comparing every pair.

`topk` is left to PyTorch: which of several equal elements it picks depends on the C++ library.
"""

import torch

from wholestep.ir import Unsupported, Value
from wholestep.lowering.table import Call, at_least_1d, axis_of, rule, widened

_LONGEST_AXIS = 32


def _precedes(x: Value, y: Value) -> Value:
    """NaN is the greatest."""
    return (x < y) | (x.eq(x) & y.is_nan())


@rule("sort")
def sort(call: Call, x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    x, axis = at_least_1d(widened(x)), axis_of(x, dim)
    if x.shape[axis] > _LONGEST_AXIS:
        raise Unsupported(f"sorting more than {_LONGEST_AXIS} elements")
    own, other = x.unsqueeze(axis + 1), x.unsqueeze(axis)
    before, after = _precedes(other, own), _precedes(own, other)
    if descending:
        before, after = after, before
    before |= ~after & (other.positions(axis + 1) < own.positions(axis))
    ranks = before.cast(torch.int64).sum([axis + 1]).reshape(x.shape)
    order = call.graph.scatter(ranks.filled(0), axis, ranks, x.positions(axis))
    return call.graph.gather(x, axis, order), order


@rule("sort.stable")
def stable_sort(call: Call, x: Value, stable: bool | None, dim: int, descending: bool) -> tuple[Value, Value]:
    return sort(call, x, dim, descending)
