"""Relates tensors that share a storage. An exported step has no storages: its tensors never overlap."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wholestep import ir
from wholestep.capture.learn.arguments import is_dense, may_overlap_itself


class Piece(NamedTuple):
    """The value that one window on a storage holds."""

    window: Tensor
    value: ir.Value


def bytes_of(tensor: Tensor) -> memoryview:
    """In row-major order. They are a copy, since a write to memory that NumPy has seen breaks a graph."""
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().data


def layout_of(tensor: Tensor) -> tuple[ir.Shape, ir.Shape, int]:
    """Arguments for `as_strided`, without the strides that address nothing."""
    strides = (stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tuple(tensor.shape), tuple(strides), int(tensor.storage_offset())


def window_in(whole: Tensor, part: Tensor) -> tuple[ir.Shape, ir.Shape, int] | None:
    """Where a tensor lies in what `cover` gave for it. None if it is all of that."""
    shape, strides, offset = layout_of(part)
    return None if layout_of(whole) == layout_of(part) else (shape, strides, offset - span_of(whole).start)


def span_of(*tensors: Tensor) -> range:
    """The elements of the storage from the first that any of these has to the last."""
    layouts = list(map(layout_of, tensors))
    ends = (
        offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        for shape, strides, offset in layouts
    )
    return range(min(offset for *_, offset in layouts), max(ends))


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def contains(whole: Tensor, part: Tensor) -> bool:
    return span_of(whole, part) == span_of(whole)


def cover(tensors: Sequence[Tensor]) -> Tensor:
    """One tensor that can be stored for all of these. It is contiguous unless each of them is all of it."""
    first, span = tensors[0], span_of(*tensors)
    if len(set(map(layout_of, tensors))) == 1 and not may_overlap_itself(first):
        return first
    whole = (x for x in tensors if x.is_contiguous() and x.numel() == len(span))
    return next(whole, first.as_strided([len(span)], [1], span.start))


def is_covered(window: Tensor, pieces: Sequence[Piece]) -> bool:
    return any(is_dense(piece.window) and contains(piece.window, window) for piece in pieces)


def read(graph: ir.Graph, window: Tensor, pieces: Sequence[Piece]) -> ir.Value:
    """The window's value once each piece has been written, in order."""
    wanted = span_of(window)
    pieces = [piece for piece in pieces if overlap(span_of(piece.window), wanted)]
    top, value = pieces[-1]
    if layout_of(top) == layout_of(window):
        return value
    if is_covered(window, pieces[-1:]):
        span = span_of(top)
        value = value.permute(sorted(range(top.dim()), key=top.stride, reverse=True))
    else:
        span = span_of(window, *(piece.window for piece in pieces))
        value = graph.full([len(span)], 0, window.dtype)
        for part, contents in pieces:
            value = graph.place(value, contents, span_of(part).start - span.start, part.stride())
    return graph.view(value, window.shape, wanted.start - span.start, window.stride())
