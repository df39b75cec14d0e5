"""Sorting and `topk`, with eager's choices among equal elements."""

import functools

import torch

from wholestep.ir import Unsupported, Value, resized
from wholestep.lowering.table import Call, at_least_1d, axis_of, rule, widened
from wholestep.torch_internals import plain_torch

_MOST_PAIRED = 32
_MOST_INTEGERS = 1024  # in a lone row. Well below where eager turns to a radix sort, since sizes may vary
_STABLE, _SELECTED_IN_ORDER, _SELECTED, _UNSTABLE = range(4)  # as ORDER's attr


@functools.cache
def _ties_of_equal_elements() -> tuple[list[int], list[int]]:
    """What this build of torch gives for an unstable sort, and for a selection."""
    with plain_torch():
        equal = torch.zeros(20, dtype=torch.float32, device="cpu")
        return equal.sort().indices.tolist(), equal.topk(5).indices.tolist()


def _sort_method(x: Value, stable: bool | None) -> int:
    if stable or _ties_of_equal_elements()[0] == list(range(20)):
        return _STABLE
    if _ties_of_equal_elements()[0] != [10, *range(19, 10, -1), 0, *range(9, 0, -1)]:
        raise Unsupported("this C++ library sorts equal elements differently")
    if x.rank == 1 and not x.dtype.is_floating_point and x.elements > _MOST_INTEGERS:
        raise Unsupported("eager may sort a long row of integers in another way")
    return _UNSTABLE


def _keys(x: Value, descending: bool) -> Value:
    """Integers that rise in the order wanted. NaN is the greatest, and the two zeros are equal."""
    if x.dtype.is_floating_point:
        integer = torch.int64 if x.dtype == torch.float64 else torch.int32
        bits, greatest = x.graph.bitcast(x.detach() + 0.0, integer), torch.iinfo(integer).max
        x = x.is_nan().where(greatest, (bits < 0).where(bits.apply("bitwise_xor", greatest), bits))
    x = x.cast(torch.int64)
    return ~x if descending else x


def _order(x: Value, axis: int, count: int, descending: bool, method: int) -> Value:
    if not x.elements or not count:
        raise Unsupported("ordering no elements")
    axes = [*(other for other in range(x.rank) if other != axis), axis]
    keys = _keys(x, descending).permute(axes)
    places = x.graph.append("order", torch.int64, resized(keys.shape, x.rank - 1, count), (keys,), (method,))
    return places.permute([axes.index(other) for other in range(x.rank)])


def _order_by_pairs(x: Value, axis: int, descending: bool) -> Value:
    """For a GPU, which has no ORDER."""
    if x.shape[axis] > _MOST_PAIRED:
        raise Unsupported(f"sorting more than {_MOST_PAIRED} elements on a GPU")
    keys = _keys(x, descending)
    own, other = keys.unsqueeze(axis + 1), keys.unsqueeze(axis)
    before = (other < own) | (other.eq(own) & (other.positions(axis + 1) < own.positions(axis)))
    ranks = before.cast(torch.int64).sum([axis + 1]).reshape(x.shape)
    return x.graph.scatter(ranks.filled(0), axis, ranks, x.positions(axis))


@rule("sort.stable")
def stable_sort(call: Call, x: Value, stable: bool | None, dim: int, descending: bool) -> tuple[Value, Value]:
    x, axis = at_least_1d(widened(x)), axis_of(x, dim)
    if call.on_gpu:
        order = _order_by_pairs(x, axis, descending)
    else:
        order = _order(x, axis, x.shape[axis], descending, _sort_method(x, stable))
    return call.graph.gather(x, axis, order), order


@rule("sort")
def sort(call: Call, x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    return stable_sort(call, x, False, dim, descending)


@rule("topk")
def topk(call: Call, x: Value, count: int, dim: int, largest: bool, in_order: bool) -> tuple[Value, Value]:
    if _ties_of_equal_elements()[1] != [12, 14, 13, 15, 11]:
        raise Unsupported("this C++ library chooses differently among equal elements")
    x, axis = at_least_1d(widened(x)), axis_of(x, dim)
    order = _order(x, axis, count, largest, _SELECTED_IN_ORDER if in_order else _SELECTED)
    return call.graph.gather(x, axis, order), order
