"""Batch, layer, RMS, group and weight normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from wholestep.ir import Unsupported, Value
from wholestep.lowering.reductions import count_of
from wholestep.lowering.table import Call, Scalar, along, axis_of, rule, widened


class _Normalized(NamedTuple):
    value: Value
    mean: Value
    variance: Value
    inverse_deviation: Value

    def saved(self) -> tuple[Value, Value]:
        """What eager keeps for its backward operator."""
        return self.mean.detach(), self.inverse_deviation.detach()


def _moments(
    x: Value,
    mean_of: Callable[[Value], Value],
    spread: Callable[[Value], Value] = lambda statistic: statistic,
) -> tuple[Value, Value]:
    """The mean and variance. The second pass also finds the first's error, so equal elements centre to 0."""
    estimate = mean_of(x)
    centred = x - spread(estimate)
    error = mean_of(centred).detach()
    error = (abs(error) < math.inf).where(error, 0)
    variance = mean_of(centred * centred)
    return estimate + error, (variance - error * error).apply("relu").differentiated_as(variance)


def _normalize(x: Value, axes: Sequence[int], eps: Scalar) -> _Normalized:
    if not x.elements:
        raise Unsupported("normalising no elements")
    x = widened(x)
    mean, variance = _moments(x, lambda value: value.mean(axes))
    inverse = (variance + x.scalar(eps)).apply("rsqrt")
    value = x.graph.marker("as_normalized", (x - mean) * inverse, x, inverse, axes=axes)
    return _Normalized(value, mean, variance, inverse)


def _by_running_statistics(
    x: Value, mean: Value | None, variance: Value | None, eps: Scalar
) -> tuple[Value, Value]:
    """`x` centred, and the inverse deviation."""
    if mean is None or variance is None:
        raise Unsupported("batch normalisation with no statistics")
    mean, variance = (along(vector.cast(x.dtype), 1, x.rank).detach() for vector in (mean, variance))
    return x - mean, (variance + x.scalar(eps)).apply("rsqrt")


def _through_normalization(grad: Value, normalized: Value, inverse: Value, axes: Sequence[int]) -> Value:
    return inverse * (grad - grad.mean(axes) - normalized * (grad * normalized).mean(axes))


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is not None:
        x *= weight.cast(x.dtype)
    return x if bias is None else x + bias.cast(x.dtype)


def _per_channel(x: Value, vector: Value | None) -> Value | None:
    return None if vector is None else along(vector.cast(x.dtype), 1, x.rank)


@rule("native_layer_norm")
def layer_norm(
    call: Call, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: Scalar
) -> tuple[Value, ...]:
    normalized = _normalize(x, range(x.rank - len(shape), x.rank), eps)
    return _affine(normalized.value, weight, bias), *normalized.saved()


@rule("native_layer_norm_backward")
def layer_norm_backward(
    call: Call,
    grad: Value,
    x: Value,
    shape: Sequence[int],
    mean: Value,
    inverse_deviation: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> tuple[Value, ...]:
    grad, x, mean, inverse = map(widened, (grad, x, mean, inverse_deviation))
    rows, axes = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    # The saved statistics are functions of x, which matters to a second derivative.
    centred = x - mean.differentiated_as(x.mean(axes))
    variance = (centred * centred).mean(axes)
    eps = (1 / (inverse * inverse) - variance).detach()
    inverse = inverse.differentiated_as((variance + eps).apply("rsqrt"))
    normalized = centred * inverse
    to_input = _through_normalization(_affine(grad, weight, None), normalized, inverse, axes)
    return to_input, (grad * normalized).sum(rows), grad.sum(rows)


@rule("_fused_rms_norm")
def rms_norm(
    call: Call, x: Value, shape: Sequence[int], weight: Value | None, eps: Scalar | None
) -> tuple[Value, Value]:
    """Only a GPU has this operator."""
    if not x.elements:
        raise Unsupported("normalising no elements")
    x = widened(x)
    margin = x.scalar(torch.finfo(x.dtype).eps if eps is None else eps)
    inverse = ((x * x).mean(range(x.rank - len(shape), x.rank)) + margin).apply("rsqrt")
    return _affine(x * inverse, weight, None), inverse.detach()


@rule("native_group_norm")
def group_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: Scalar,
) -> tuple[Value, ...]:
    if not x.elements:
        raise Unsupported("normalising no elements")
    x, grouped = widened(x), (batch, groups, channels // groups)

    # The large passes go channel by channel, which fills vectors however few channels a group has.
    def mean_of_groups(value: Value) -> Value:
        return value.mean(range(2, x.rank)).reshape(grouped).mean([2])

    def for_channels(statistic: Value) -> Value:
        return statistic.expand(grouped).reshape((batch, channels, *[1] * (x.rank - 2)))

    mean, variance = _moments(x, mean_of_groups, for_channels)
    centred = x - for_channels(mean)
    inverse = (variance + x.scalar(eps)).apply("rsqrt")
    scale = _affine(for_channels(inverse), _per_channel(x, weight), None)
    return (
        _affine(centred, scale, _per_channel(x, bias)),
        mean,
        inverse,
    )  # these two have derivatives in eager


@rule("native_group_norm_backward")
def group_norm_backward(
    call: Call,
    grad: Value,
    x: Value,
    mean: Value,
    inverse: Value,
    weight: Value | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Value, ...]:
    grad, x = (widened(value).reshape((batch, groups, channels // groups, area)) for value in (grad, x))
    mean, inverse = (value.cast(x.dtype).reshape((batch, groups, 1, 1)) for value in (mean, inverse))
    normalized = (x - mean) * inverse
    to_normalized = _affine(grad, None if weight is None else weight.reshape((1, *x.shape[1:3], 1)), None)
    to_input = _through_normalization(to_normalized, normalized, inverse, [2, 3])
    return to_input, (grad * normalized).sum([0, 3]), grad.sum([0, 3])


@rule("native_batch_norm _native_batch_norm_legit")
def batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> tuple[Value, ...]:
    x = widened(x)
    weight, bias = _per_channel(x, weight), _per_channel(x, bias)
    if not training:
        centred, inverse = _by_running_statistics(x, running_mean, running_variance, eps)
        result = _affine(centred, _affine(inverse, weight, None), bias)
        if running_mean is None or 0 in call.result(1).shape:
            return result, *[call.graph.const(0, x.dtype)] * 2
        return result, running_mean.detach(), inverse  # a GPU returns these, and its backward reads them
    axes = [0, *range(2, x.rank)]
    normalized, count = _normalize(x, axes, eps), count_of(x, axes)
    if count == 1:
        raise Unsupported("batch normalisation of one element")
    share = call.graph.scalar(momentum, torch.float64)
    unbiased = normalized.variance * call.graph.ratio(count, count - 1, normalized.variance.dtype)
    for running, current in ((running_mean, normalized.mean), (running_variance, unbiased)):
        if running is not None:
            kept = running.cast(x.dtype) * (1 - share).cast(x.dtype)
            call.write(running, (current.reshape(running.shape) * share.cast(x.dtype) + kept).detach())
    return _affine(normalized.value, weight, bias), *normalized.saved()


@rule("native_batch_norm_backward")
def batch_norm_backward(
    call: Call,
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    saved_mean: Value | None,
    saved_inverse_deviation: Value | None,
    training: bool,
    eps: Scalar,
    wanted: Sequence[bool],
) -> tuple[Value, ...]:
    grad, x, axes = widened(grad), widened(x), [0, *range(2, x.rank)]
    to_normalized = _affine(grad, _per_channel(x, weight), None)
    if training:
        normalized, _, _, inverse = _normalize(x, axes, eps)
        to_input = _through_normalization(to_normalized, normalized, inverse, axes)
    else:
        centred, inverse = _by_running_statistics(x, running_mean, running_variance, eps)
        normalized, to_input = centred * inverse, to_normalized * inverse
    return to_input, (grad * normalized).sum(axes), grad.sum(axes)


@rule("_weight_norm_interface")
def weight_norm(call: Call, direction: Value, length: Value, dim: int) -> tuple[Value, Value]:
    direction, length = widened(direction), widened(length)
    others = [axis for axis in range(direction.rank) if axis != axis_of(direction, dim)]
    # Eager's second derivative holds the norms constant.
    norms = (direction * direction).sum(others).sqrt().detach()
    length, unit = length.reshape(norms.shape), direction / norms
    stretch, varying_norms = length / norms, norms.with_slope(direction, unit)
    slopes = (direction, stretch), (length, unit), (varying_norms, -unit * stretch)
    return (direction * stretch).with_slopes(*slopes), norms
