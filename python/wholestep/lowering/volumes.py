"""Convolution and pooling in three dimensions, made of those in two.

Each slice of a volume is an image. A convolution takes its taps along the depth as more channels, so it gets
the same kernels, and fuses in the same way. A pooling goes over each slice, and then along the depth.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from wholestep.ir import Shape, Unsupported, Value, resized
from wholestep.lowering import convolution as planar
from wholestep.lowering.convolution import Window, slide, windows_of
from wholestep.lowering.table import Call, Result, along, rule, widened_float


def _slices(x: Value) -> Value:
    batch, channels, depth, *image = x.shape
    return x.permute([0, 2, 1, 3, 4]).reshape((batch * depth, channels, *image))


def _volumes(slices: Value, batch: int) -> Value:
    return slices.reshape((batch, slices.shape[0] // batch, *slices.shape[1:])).permute([0, 2, 1, 3, 4])


def _taps_as_channels(weight: Value) -> Value:
    return weight.permute([0, 2, 1, 3, 4]).reshape(
        (weight.shape[0], weight.shape[1] * weight.shape[2], *weight.shape[3:])
    )


def _convolve(x: Value, weight: Value, shape: Shape, windows: Sequence[Window], groups: int) -> Value:
    (deep, *flat), (batch, channels, depth, *image) = windows, x.shape
    x = x.permute([0, 2, 1, 3, 4])
    padded = x.graph.full(resized(x.shape, 1, depth + 2 * deep.padding), 0, x.dtype)
    padded = padded.with_part(x, [0, deep.padding, 0, 0, 0])
    whole, layer, channel, *pixel = padded.strides
    members = channels // groups
    stacked = x.graph.view(
        padded,
        (batch, shape[2], groups, deep.taps, members, *image),
        0,
        (whole, layer * deep.stride, channel * members, layer * deep.dilation, channel, *pixel),
    ).reshape((batch * shape[2], channels * deep.taps, *image))
    result = (batch * shape[2], shape[1], *shape[3:])
    return _volumes(slide("conv", stacked, _taps_as_channels(weight), result, flat, groups), batch)


def _convolve_transposed(
    x: Value, weight: Value, shape: Shape, windows: Sequence[Window], groups: int
) -> Value:
    (deep, *flat), (batch, channels, depth, *image) = windows, shape
    stacked = (batch * x.shape[2], channels * deep.taps, *image)
    parts = slide("conv_to_input", _slices(x), _taps_as_channels(weight), stacked, flat, groups)
    parts = parts.reshape((batch, x.shape[2], groups, deep.taps, channels // groups, *image))
    if deep == Window(deep.taps, deep.taps) and depth == x.shape[2] * deep.taps:  # the windows lie end to end
        return _volumes(
            parts.permute([0, 1, 3, 2, 4, 5, 6]).reshape((batch * depth, channels, *image)), batch
        )
    total = zeros = x.graph.full((batch, depth + 2 * deep.padding, channels, *image), 0, x.dtype)
    strides = resized(zeros.strides, 1, zeros.strides[1] * deep.stride)
    for tap in range(deep.taps):
        part = parts.narrow(3, tap, 1).reshape((batch, x.shape[2], channels, *image))
        total += x.graph.place(zeros, part, tap * deep.dilation * zeros.strides[1], strides)
    return total.narrow(1, deep.padding, depth).permute([0, 2, 1, 3, 4])


@rule("convolution")
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    """In any number of dimensions."""
    windows = windows_of(weight.rank - 2, weight.shape[2:], stride, padding, dilation)
    operands = widened_float(x), widened_float(weight), call.shape, windows, groups
    if len(windows) == 3 and x.elements and weight.elements:
        y = (_convolve_transposed if transposed else _convolve)(*operands)
    else:
        y = slide("conv_to_input" if transposed else "conv", *operands)
    return y if bias is None else y + along(bias.cast(y.dtype), 1, y.rank)


def _batched(shape: Shape) -> Shape:
    return shape if len(shape) == 5 else (1, *shape)


class _Stages:
    """The two planar poolings that make one of a volume: over slices, then over columns of depth."""

    def __init__(self, call: Call, x: Value) -> None:
        if not x.elements or not math.prod(call.shape):
            raise Unsupported("pooling an empty volume")
        self.x = widened_float(x).reshape(_batched(x.shape))
        batch, channels, depth, *image = _batched(call.shape)
        shapes = (batch * self.x.shape[2], channels, *image), (batch, channels, depth, math.prod(image))
        self.first, self.second = (Call(call.graph, [Result(self.x.dtype, shape)]) for shape in shapes)

    def columns(self, slices: Value) -> Value:
        volumes = _volumes(slices.reshape(self.first.shape), self.x.shape[0])
        return volumes.reshape((*volumes.shape[:3], self.second.shape[3]))


@rule("max_pool3d_with_indices")
def max_pool(
    call: Call,
    x: Value,
    taps: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> tuple[Value, Value]:
    stages, (deep, *flat) = _Stages(call, x), windows_of(3, taps, stride or taps, padding, dilation)
    places = _slices(planar.places_of(stages.x).expand(stages.x.shape))
    values, places = planar.pool_greatest(stages.first, _slices(stages.x), places, flat)
    return planar.pool_greatest(
        stages.second, stages.columns(values), stages.columns(places), [deep, Window()]
    )


@rule("adaptive_max_pool3d")
def adaptive_max_pool(call: Call, x: Value, sizes: Sequence[int]) -> tuple[Value, Value]:
    stages = _Stages(call, x)
    values, pixels = map(stages.columns, planar.adaptive_max_pool(stages.first, _slices(stages.x), ()))
    values, chosen = planar.adaptive_max_pool(stages.second, values, ())
    places = pixels + pixels.positions(2) * (stages.x.shape[3] * stages.x.shape[4])
    return values, call.graph.gather(
        places.reshape((*places.shape[:2], math.prod(places.shape[2:]))), 2, chosen
    )


@rule("avg_pool3d")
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
    stages, (deep, *flat) = _Stages(call, x), windows_of(3, taps, stride or taps, padding)
    means = planar.pool_mean(stages.first, _slices(stages.x), flat, count_padding, divisor and 1)
    return planar.pool_mean(stages.second, stages.columns(means), [deep, Window()], count_padding, divisor)


@rule("_adaptive_avg_pool3d")
def adaptive_avg_pool(call: Call, x: Value, sizes: Sequence[int]) -> Value:
    stages = _Stages(call, x)
    means = planar.adaptive_avg_pool(stages.first, _slices(stages.x), ())
    return planar.adaptive_avg_pool(stages.second, stages.columns(means), ())
