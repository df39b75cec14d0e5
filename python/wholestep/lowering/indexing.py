"""Reading and writing by index. Every index is checked, with the exception type that eager raises."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from wholestep.ir import Failure, Shape, Unsupported, Value, broadcast_shape, resized
from wholestep.lowering.masks import choose
from wholestep.lowering.table import (
    Call,
    Operand,
    Scalar,
    along,
    as_value,
    at_least_1d,
    axis_of,
    rule,
    scaled,
    widened,
)

_MEAN_MODE, _MAX_MODE = 1, 2  # of a bag
_MASKS = (torch.bool, torch.uint8)


def _checked(index: Value, x: Value, axis: int, kind: type[Exception], *, wraps: bool = False) -> Value:
    """An i64 index into one axis of `x`. If it `wraps`, a negative one counts from the end."""
    size = x.shape[axis]
    index = index.cast(torch.int64)
    failure = Failure(kind, f"index is out of bounds for dimension {axis}", size)
    x.graph.check(index, -size if wraps else 0, size, failure)
    return (index < 0).where(index + size, index) if wraps else index


def _corner(x: Value, shape: Shape) -> Value:
    return x.graph.view(x, shape, 0, x.strides)


def _scatter(base: Value, axis: int, index: Value, source: Value, *, add: bool = False) -> Value:
    dtype = base.dtype
    if add:
        base, source = widened(base), widened(source)
    return base.graph.scatter(base, axis, index, source, add=add).cast(dtype)


# One index for each element


@rule("gather")
def gather(call: Call, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    if sparse_grad or not index.elements:
        raise Unsupported("a gather with a sparse gradient, or of nothing")
    x, axis, index = at_least_1d(x), axis_of(x, dim), at_least_1d(index)
    index = _checked(index, x, axis, RuntimeError)
    return call.graph.gather(_corner(x, resized(index.shape, axis, x.shape[axis])), axis, index)


def _scatter_elements(x: Value, dim: int, index: Value, source: Operand, *, add: bool) -> Value:
    if not index.elements:
        raise Unsupported("a scatter of nothing")
    x, axis, index = at_least_1d(x), axis_of(x, dim), at_least_1d(index)
    index = _checked(index, x, axis, RuntimeError)
    source = _corner(at_least_1d(source), index.shape) if isinstance(source, Value) else x.scalar(source)
    if index.shape == resized(x.shape, axis, 1) and not add:  # as for one-hot rows: a mask fuses
        return choose(x.positions(axis).eq(index), source, x)
    reached = _corner(x, resized(index.shape, axis, x.shape[axis]))
    return x.with_part(_scatter(reached, axis, index, source, add=add), [0] * x.rank)


@rule("scatter.src scatter.value")
def scatter(call: Call, x: Value, dim: int, index: Value, source: Operand) -> Value:
    return _scatter_elements(x, dim, index, source, add=False)


@rule("scatter_add")
def scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter_elements(x, dim, index, source, add=True)


def _scatter_extreme(
    x: Value, dim: int, index: Value, source: Value, greatest: bool, include_self: bool
) -> Value:
    if not index.elements:
        raise Unsupported("a scatter of nothing")
    whole, axis, index = at_least_1d(x), axis_of(x, dim), at_least_1d(index)
    index, source = _checked(index, whole, axis, RuntimeError), _corner(at_least_1d(source), index.shape)
    graph, x = x.graph, _corner(whole, resized(index.shape, axis, whole.shape[axis]))

    def oriented(value: Value) -> Value:
        return value if greatest else -value if value.dtype.is_floating_point else ~value

    values, base = oriented(source.detach()), oriented(x.detach())
    base = base if include_self else graph.scatter(base, axis, index, values)
    result = oriented(graph.append("scatter_max", x.dtype, x.shape, (base, index, values), (axis,)))
    if x.dtype.is_floating_point:  # the gradient is shared evenly among all that equal the result
        own, wins = x.eq(result).cast(x.dtype), source.eq(graph.gather(result, axis, index)).cast(x.dtype)
        kept = x if include_self else graph.scatter(x, axis, index, source.filled(0))
        winners = graph.scatter(kept * own, axis, index, source * wins, add=True)
        result = result.differentiated_as(winners / graph.scatter(own, axis, index, wins, add=True))
    return whole.with_part(result, [0] * whole.rank)


@rule("scatter_reduce.two")
def scatter_reduce(
    call: Call, x: Value, dim: int, index: Value, source: Value, reduction: str, include_self: bool
) -> Value:
    x, source = widened(x), widened(source)
    if reduction in ("amax", "amin"):
        return _scatter_extreme(x, dim, index, source, reduction == "amax", include_self)
    if reduction not in ("sum", "mean"):
        raise Unsupported(f"the IR cannot scatter with {reduction}")
    base = x if include_self else scatter(call, x, dim, index, 0)
    totals = scatter_add(call, base, dim, index, source)
    if reduction == "sum":
        return totals
    counts = scatter_add(call, x.filled(int(include_self)), dim, index, source.filled(1))
    return totals / counts.apply("maximum", 1)


# One index for each slice


@rule("index_select")
def index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    x, axis = at_least_1d(x), axis_of(x, dim)
    index = _checked(index, x, axis, RuntimeError if axis == 1 else IndexError)
    return call.graph.gather(x, axis, along(index, axis, x.rank))


@rule("index_add")
def index_add(call: Call, x: Value, dim: int, index: Value, source: Value, alpha: Scalar) -> Value:
    x, axis = at_least_1d(widened(x)), axis_of(x, dim)
    # Eager hands these calls to scatter_add, which raises another type.
    scatters = x.rank > 1 and axis in (0, x.rank - 1) and index.dtype == torch.int64
    index = _checked(index, x, axis, RuntimeError if scatters and alpha == 1 else IndexError)
    return _scatter(x, axis, along(index, axis, x.rank), scaled(widened(source), alpha, call.dtype), add=True)


@rule("index_copy")
def index_copy(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    x, axis = at_least_1d(x), axis_of(x, dim)
    return _scatter(x, axis, along(_checked(index, x, axis, IndexError), axis, x.rank), source)


@rule("index_fill.int_Scalar")
def index_fill(call: Call, x: Value, dim: int, index: Value, filling: Scalar) -> Value:
    x, axis = at_least_1d(x), axis_of(x, dim)
    index = _checked(index, x, axis, IndexError, wraps=True)
    return _scatter(x, axis, along(index, axis, x.rank), as_value(call.graph, filling, x.dtype))


def _embedding_rows(table: Value, indices: Value, by_frequency: bool) -> Value:
    if by_frequency:
        raise Unsupported("an embedding whose gradient is scaled by frequency")
    return along(_checked(indices, table, 0, IndexError), 0, 2)


@rule("embedding")
def embedding(
    call: Call, table: Value, indices: Value, padding: int, by_frequency: bool, sparse: bool
) -> Value:
    rows = _embedding_rows(table, indices, by_frequency)
    vectors = call.graph.gather(table, 0, rows)
    return vectors if padding < 0 else vectors.with_gate(vectors, rows.ne(padding))


@rule("embedding_dense_backward")
def embedding_backward(
    call: Call, grad: Value, indices: Value, count: int, padding: int, by_frequency: bool
) -> Value:
    grad = widened(grad).reshape((indices.elements, call.shape[1]))
    zeros = call.graph.full(call.shape, 0, grad.dtype)
    rows = _embedding_rows(zeros, indices, by_frequency)
    return _scatter(zeros, 0, rows, rows.eq(padding).where(0, grad), add=True)


@rule("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    call: Call,
    table: Value,
    indices: Value,
    offsets: Value,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    has_last_offset: bool,
    padding: int,
) -> tuple[Value, None, None, None]:
    if mode == _MAX_MODE or by_frequency or indices.rank != 1 or not indices.elements or not call.shape[0]:
        raise Unsupported("bags that take a maximum, scale by frequency or hold nothing")
    if has_last_offset:
        raise Unsupported("eager's kernels disagree on the indices after the last offset")
    graph, count, offsets = call.graph, indices.elements, offsets.cast(torch.int64)
    failure = Failure(RuntimeError, "offsets must rise from 0 to at most the number of indices")
    graph.check(offsets.narrow(0, 0, 1).eq(0), 1, 2, failure)
    graph.check(offsets, 0, count + 1, failure)
    if later := offsets.elements - 1:
        graph.check(offsets.narrow(0, 1, later) - offsets.narrow(0, 0, later), 0, count + 1, failure)
    starts = graph.scatter(graph.full((count + 1,), 0, torch.int64), 0, offsets, offsets.filled(1), add=True)
    bags = along(graph.cumsum(starts.narrow(0, 0, count), 0) - 1, 0, 2)
    rows = along(_checked(indices, table, 0, RuntimeError), 0, 2)
    counted = rows.ne(padding)
    vectors = widened(graph.gather(table, 0, rows))
    if weights is not None:
        vectors *= along(widened(weights), 0, 2)
    totals = _scatter(graph.full(call.shape, 0, vectors.dtype), 0, bags, counted.where(vectors, 0), add=True)
    if mode == _MEAN_MODE:
        sizes = _scatter(
            graph.full((call.shape[0], 1), 0, totals.dtype), 0, bags, counted.cast(totals.dtype), add=True
        )
        totals /= sizes.apply("maximum", 1)
    return totals, None, None, None


# Advanced indexing


class _Flattened(NamedTuple):
    """Several indices as one, into the axis that merges those which they index."""

    order: list[int]  # brings the indexed axes together
    merged: Value  # the tensor in that order, with those axes merged
    axis: int
    position: Value
    picked: Shape  # the shape of what the indices select


def _flatten(x: Value, indices: Sequence[Value | None]) -> _Flattened:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype in _MASKS for index in given.values()):
        raise Unsupported("a mask makes the shape depend on values")
    shape = broadcast_shape(*(index.shape for index in given.values()))
    if not x.elements or 0 in shape:
        raise Unsupported("an index that selects nothing")
    position = None
    for axis, index in given.items():
        within = _checked(index, x, axis, IndexError, wraps=True)
        position = within if position is None else position * x.shape[axis] + within
    assert position is not None
    start = min(given) if max(given) - min(given) < len(given) else 0  # indices that are apart go first
    others = [axis for axis in range(x.rank) if axis not in given]
    order = [*others[:start], *given, *others[start:]]
    before, after = (tuple(x.shape[axis] for axis in axes) for axes in (others[:start], others[start:]))
    merged = x.permute(order).reshape((*before, math.prod(x.shape[axis] for axis in given), *after))
    return _Flattened(order, merged, start, along(position, start, merged.rank), (*before, *shape, *after))


@rule("index.Tensor")
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    flat = _flatten(x, indices)
    return call.graph.gather(flat.merged, flat.axis, flat.position)


def _put_where(x: Value, axis: int, mask: Value, source: Value, accumulate: bool) -> Value:
    """`x[mask] = source`, where the source is the same for each position that the mask selects."""
    trailing = x.rank - axis - mask.rank
    if math.prod(source.shape[: max(source.rank - trailing, 0)]) != 1:
        raise Unsupported("the source must match the number of elements in a mask")
    source = source.reshape(source.shape[max(source.rank - trailing, 0) :])
    if accumulate:
        source = (widened(x) + widened(source)).cast(x.dtype)
    return choose(mask.reshape(mask.shape + (1,) * trailing), source, x)


@rule("index_put _index_put_impl")
def index_put(
    call: Call,
    x: Value,
    indices: Sequence[Value | None],
    source: Value,
    accumulate: bool,
    unsafe: bool = False,
) -> Value:
    source = source.cast(x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool:
        return _put_where(x, *given[0], source, accumulate)
    flat = _flatten(x, indices)
    source = source.expand(flat.picked).reshape(resized(flat.merged.shape, flat.axis, flat.position.elements))
    merged = _scatter(flat.merged, flat.axis, flat.position, source, add=accumulate)
    restored = [flat.order.index(axis) for axis in range(x.rank)]
    return merged.reshape([x.shape[axis] for axis in flat.order]).permute(restored)
