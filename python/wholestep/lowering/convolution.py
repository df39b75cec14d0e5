"""Sliding windows in one and two dimensions, as src/ir/sliding.h defines them. volumes.py builds on these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from wholestep.ir import Shape, Unsupported, Value
from wholestep.lowering.table import Call, along, rule, widened_float

_LARGEST_ATTR = 1 << 24
_EXACT_IN_FLOAT = 1 << 24


class Window(NamedTuple):
    """Along one axis."""

    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


def windows_of(rank: int, *options: Sequence[int]) -> list[Window]:
    """An option with one number applies to every axis."""
    return [Window(*(option[axis % len(option)] for option in options)) for axis in range(rank)]


def slide(op: str, a: Value, b: Value, shape: Shape, windows: Sequence[Window], groups: int) -> Value:
    """A sequence is an image of one column."""
    if len(windows) == 1:
        column = slide(op, a.unsqueeze(3), b.unsqueeze(3), (*shape, 1), [*windows, Window()], groups)
        return column.reshape(shape)
    if len(windows) != 2 or not a.elements or not b.elements or 0 in shape:
        raise Unsupported("only one or two dimensions with some elements are convolved or pooled natively")
    attrs = (*windows[0], *windows[1], groups)
    if not all(0 <= attr <= _LARGEST_ATTR for attr in attrs):
        raise Unsupported(f"{op} has no native form for {windows}")
    return a.graph.append(op, a.dtype, shape, (a, b), attrs)


def _batched(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (1, *shape)


def _images(x: Value) -> Value:
    return widened_float(x).reshape(_batched(x.shape))


def places_of(x: Value) -> Value:
    """Each element's number within its channel, in a float dtype that holds it exactly."""
    count = math.prod(x.shape[2:])
    dtype = x.dtype if count <= _EXACT_IN_FLOAT else torch.float64
    return x.graph.iota(count).cast(dtype).reshape((1, 1, *x.shape[2:]))


def pool_greatest(call: Call, x: Value, places: Value, windows: Sequence[Window]) -> tuple[Value, Value]:
    for window, size in zip(windows, x.shape[2:], strict=True):
        if window.dilation > size or window.padding > (window.taps - 1) * window.dilation:
            raise Unsupported("a window may miss the image")
    shape, channels = _batched(call.shape), x.shape[1]
    return (
        slide("max_pool", x, x, shape, windows, channels),
        slide("max_pool", x.cast(places.dtype), places.expand(x.shape), shape, windows, channels),
    )


def _cover(windows: Sequence[Window], x: Value) -> bool:
    """Whether one window is the whole image, as in pooling over all of a sentence."""
    return x.elements > 0 and all(
        (window.taps, window.padding, window.dilation) == (size, 0, 1)
        for window, size in zip(windows, x.shape[2:], strict=True)
    )


def _by_window(x: Value, shape: Shape) -> Value:
    """For windows that lie end to end. Each is then axes 3 and 5, whose sizes may vary as taps may not."""
    return x.reshape((*x.shape[:2], shape[2], x.shape[2] // shape[2], shape[3], x.shape[3] // shape[3]))


def _max_by_window(x: Value, windows: Value, places: Value) -> tuple[Value, Value]:
    """The last NaN of each window, or else its first greatest, and its place."""
    windows, area = windows.detach(), x.shape[2] * x.shape[3]
    first = windows.eq(windows.max([3, 5])).where(places, area).min([3, 5])
    last_nan = windows.ne(windows).where(places, -1).max([3, 5])
    chosen = (last_nan < 0).where(first, last_nan).cast(torch.int64)
    chosen = chosen.reshape((*x.shape[:2], windows.shape[2] * windows.shape[4]))
    return x.graph.gather(x.reshape((*x.shape[:2], area)), 2, chosen), chosen


@rule("max_pool2d_with_indices")
def max_pool(
    call: Call,
    x: Value,
    taps: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> tuple[Value, Value]:
    x, windows = _images(x), windows_of(2, taps, stride or taps, padding, dilation)
    if _cover(windows, x):
        return _max_by_window(x, *(_by_window(value, _batched(call.shape)) for value in (x, places_of(x))))
    return pool_greatest(call, x, places_of(x), windows)


def _sum_pool(x: Value, shape: Shape, windows: Sequence[Window]) -> Value:
    channels = x.shape[1]
    ones = x.graph.full((channels, 1, windows[0].taps, windows[1].taps), 1, x.dtype)
    return slide("conv", x, ones, shape, windows, channels)


def _counts(call: Call, window: Window, axis: int, size: int, margin: int) -> Value | int:
    """How many taps of each window lie on the image, or on a margin around it."""
    windows = _batched(call.shape)[axis]
    if (
        window.padding <= margin
        and (windows - 1) * window.stride - window.padding + window.taps <= size + margin
    ):
        return window.taps
    starts = call.graph.iota(windows, axis, 4) * window.stride - window.padding
    return (starts + window.taps).apply("minimum", size + margin) - starts.apply("maximum", -margin)


@rule("avg_pool2d")
def avg_pool(
    call: Call,
    x: Value,
    taps: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Value:
    return pool_mean(call, _images(x), windows_of(2, taps, stride or taps, padding), count_padding, divisor)


def pool_mean(
    call: Call, x: Value, windows: Sequence[Window], count_padding: bool, divisor: int | None
) -> Value:
    sums = x.sum([2, 3]) if _cover(windows, x) else _sum_pool(x, _batched(call.shape), windows)
    if divisor is not None:
        return sums / divisor
    down, across = (
        _counts(call, window, axis, x.shape[axis], window.padding if count_padding else 0)
        for axis, window in enumerate(windows, 2)
    )
    count = down * across
    return sums / (count.cast(x.dtype) if isinstance(count, Value) else count)


class _Spans(NamedTuple):
    """One axis of an adaptive pooling, its windows laid end to end. A short one repeats its last element."""

    axis: int
    taps: int
    places: Value | None = None  # None where that is how they lie already
    own: Value | None = None  # which of those places are not repeats

    @classmethod
    def of(cls, x: Value, axis: int, size: int) -> _Spans:
        """Window i runs from floor(i * old / size) up to ceil((i + 1) * old / size)."""
        old, graph = x.shape[axis], x.graph
        if not size or not old:
            raise Unsupported("pooling no elements")
        if old % size == 0:
            return cls(axis, old // size)
        longest = old // size + 2  # a bound, which grows steadily with `old` as the true length does not
        steps = graph.iota(size, 0, 2).cast(torch.float64)
        ends = -(-(steps + 1) * old / size).apply("floor")
        places = (steps * old / size).apply("floor") + graph.iota(longest, 1, 2).cast(torch.float64)
        clamped = places.apply("minimum", ends - 1).cast(torch.int64)
        return cls(axis, longest, along(clamped, axis, 4), places < ends)

    def take(self, x: Value) -> Value:
        return x if self.places is None else x.graph.gather(x, self.axis, self.places)


def _adaptive_spans(call: Call, x: Value) -> list[_Spans]:
    return [_Spans.of(x, axis, _batched(call.shape)[axis]) for axis in (2, 3)]


@rule("_adaptive_avg_pool2d")
def adaptive_avg_pool(call: Call, x: Value, sizes: Sequence[int]) -> Value:
    x, shape = _images(x), _batched(call.shape)
    if x.shape == shape:
        return x
    both = _adaptive_spans(call, x)
    count = call.graph.const(1, x.dtype)
    for spans in both:
        if spans.own is None:
            count *= spans.taps
        else:
            x = along(spans.own, spans.axis, 4).where(spans.take(x), 0)
            count *= along(spans.own.cast(x.dtype).sum([1]), spans.axis, 4)
    return _by_window(x, shape).sum([3, 5]).reshape(shape) / count


@rule("adaptive_max_pool2d")
def adaptive_max_pool(call: Call, x: Value, sizes: Sequence[int]) -> tuple[Value, Value]:
    x = _images(x)
    down, across = _adaptive_spans(call, x)
    shape = _batched(call.shape)
    return _max_by_window(
        x, *(_by_window(across.take(down.take(y)), shape) for y in (x.detach(), places_of(x)))
    )
