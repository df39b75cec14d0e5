"""Joins, repeats, padding and other rearrangements that copy."""

from collections.abc import Sequence

import torch

from wholestep.ir import Unsupported, Value, resized
from wholestep.lowering.table import Call, Scalar, at_least_1d, axis_of, rule


@rule("cat")
def cat(call: Call, tensors: Sequence[Value], dim: int) -> Value:
    parts = [x.cast(call.dtype) for x in tensors if x.rank == len(call.shape)]  # eager skips a 1-d empty one
    return call.graph.concat(parts, axis_of(parts[0], dim))


@rule("stack")
def stack(call: Call, tensors: Sequence[Value], dim: int) -> Value:
    axis = dim % len(call.shape)
    return call.graph.concat([x.cast(call.dtype).unsqueeze(axis) for x in tensors], axis)


@rule("repeat")
def repeat(call: Call, x: Value, repeats: Sequence[int]) -> Value:
    x = x.reshape((1,) * (len(repeats) - x.rank) + x.shape)
    sizes, strides = [], []
    for count, size, stride in zip(repeats, x.shape, x.strides, strict=True):
        for length, step in ((count, 0), (size, stride)):
            if length != 1:
                sizes.append(length)
                strides.append(step)
    return call.graph.view(x, sizes, 0, strides)


@rule("flip")
def flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = at_least_1d(x).flip(axis_of(x, dim))
    return x


@rule("roll")
def roll(call: Call, x: Value, shifts: Sequence[int], dims: Sequence[int] | None) -> Value:
    if not dims:
        x, dims = x.reshape([x.elements]), [0]
    for shift, dim in zip(shifts, dims, strict=True):
        axis = axis_of(x, dim)
        size = x.shape[axis]
        if abs(shift) > size > 0:  # the graph takes the remainder, which no rule for sizes could predict
            if abs(shift) >= 2**31:
                raise Unsupported("so long a shift")
            places = x.positions(axis).cast(torch.float64) - shift
            x = call.graph.gather(x, axis, (places - (places / size).apply("floor") * size).cast(torch.int64))
        elif size and (moved := shift % size):
            x = call.graph.concat(
                [x.narrow(axis, size - moved, moved), x.narrow(axis, 0, size - moved)], axis
            )
    return x


def _margins(x: Value, padding: Sequence[int]) -> list[tuple[int, int, int]]:
    """(axis, before, after), from pairs that start at the last axis."""
    return list(zip(reversed(range(x.rank)), padding[::2], padding[1::2], strict=False))


@rule("constant_pad_nd")
def constant_pad(call: Call, x: Value, padding: Sequence[int], filling: Scalar) -> Value:
    starts = [0] * x.rank
    for axis, before, after in _margins(x, padding):
        x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        starts[axis] = max(before, 0)
    return x.scalar(filling).expand(call.shape).with_part(x, starts)


@rule("im2col")
def im2col(
    call: Call,
    x: Value,
    taps: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Value:
    sizes = [size + 2 * margin for size, margin in zip(x.shape[-2:], padding, strict=True)]
    x = call.graph.full((*x.shape[:-2], *sizes), 0, x.dtype).with_part(x, [0] * (x.rank - 2) + [*padding])
    counts = [
        (size - (n - 1) * gap - 1) // step + 1
        for size, n, gap, step in zip(sizes, taps, dilation, stride, strict=True)
    ]
    steps = [dilation[0] * sizes[1], dilation[1], stride[0] * sizes[1], stride[1]]
    return call.graph.view(x, (*x.shape[:-2], *taps, *counts), 0, (*x.strides[:-2], *steps))


def _padded(x: Value, padding: Sequence[int], *, reflect: bool) -> Value:
    if min(padding) < 0:
        raise Unsupported("negative padding")
    for axis, before, after in _margins(x, padding):
        last = x.shape[axis] - 1
        if reflect:
            head, tail = x.narrow(axis, before, before, -1), x.narrow(axis, last - 1, after, -1)
        else:
            head, tail = x.narrow(axis, 0, before, 0), x.narrow(axis, last, after, 0)
        x = x.graph.concat([part for part in (head, x, tail) if part.shape[axis]], axis)
    return x


@rule("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(call: Call, x: Value, padding: Sequence[int]) -> Value:
    return _padded(x, padding, reflect=True)


@rule("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(call: Call, x: Value, padding: Sequence[int]) -> Value:
    return _padded(x, padding, reflect=False)


def _diagonal(x: Value, offset: int, dim1: int, dim2: int) -> tuple[list[int], int, list[int]]:
    """The sizes, offset and strides of a diagonal."""
    rows, columns = axis_of(x, dim1), axis_of(x, dim2)
    row, column = max(-offset, 0), max(offset, 0)
    length = max(0, min(x.shape[rows] - row, x.shape[columns] - column))
    others = [axis for axis in range(x.rank) if axis not in (rows, columns)]
    strides = x.strides
    return (
        [x.shape[axis] for axis in others] + [length],
        row * strides[rows] + column * strides[columns],
        [strides[axis] for axis in others] + [strides[rows] + strides[columns]],
    )


@rule("diagonal_copy")
def diagonal_copy(call: Call, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    return call.graph.view(x, *_diagonal(x, offset, dim1, dim2))


@rule("diag_embed")
def diag_embed(call: Call, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    zeros = call.graph.full(call.shape, 0, x.dtype)
    return call.graph.place(zeros, x, *_diagonal(zeros, offset, dim1, dim2)[1:])


@rule("slice_scatter")
def slice_scatter(
    call: Call, x: Value, part: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    axis, strides = axis_of(x, dim), x.strides
    first = slice(start, end, step).indices(x.shape[axis])[0]
    stepped = resized(strides, axis, step * strides[axis])
    return call.graph.place(x, part.cast(x.dtype), first * strides[axis], stepped)


@rule("select_scatter")
def select_scatter(call: Call, x: Value, part: Value, dim: int, index: int) -> Value:
    return slice_scatter(call, x, part.unsqueeze(axis_of(x, dim)), dim, index, None, 1)


@rule("slice_backward")
def slice_backward(
    call: Call, grad: Value, sizes: object, dim: int, start: int, end: int, step: int
) -> Value:
    return slice_scatter(call, call.graph.full(call.shape, 0, grad.dtype), grad, dim, start, end, step)


@rule("select_backward")
def select_backward(call: Call, grad: Value, sizes: object, dim: int, index: int) -> Value:
    return select_scatter(call, call.graph.full(call.shape, 0, grad.dtype), grad, dim, index)


@rule("channel_shuffle")
def channel_shuffle(call: Call, x: Value, groups: int) -> Value:
    batch, channels, *rest = x.shape
    return x.reshape((batch, groups, channels // groups, *rest)).permute((0, 2, 1, *range(3, x.rank + 1)))


@rule("pixel_shuffle")
def pixel_shuffle(call: Call, x: Value, factor: int) -> Value:
    height, width = x.shape[-2:]
    planes = x.elements // max(factor * factor * height * width, 1)
    return x.reshape((planes, factor, factor, height, width)).permute((0, 3, 1, 4, 2))


@rule("pixel_unshuffle")
def pixel_unshuffle(call: Call, x: Value, factor: int) -> Value:
    height, width = call.shape[-2:]
    planes = x.elements // max(factor * factor * height * width, 1)
    return x.reshape((planes, height, factor, width, factor)).permute((0, 2, 4, 1, 3))
