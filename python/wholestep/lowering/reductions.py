"""Sums, extremes, moments and norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from wholestep.ir import Unsupported, Value
from wholestep.lowering.arithmetic import constant_power
from wholestep.lowering.masks import truth
from wholestep.lowering.table import (
    Call,
    Scalar,
    at_least_1d,
    axes_of,
    axis_of,
    known,
    rule,
    widened,
    widened_float,
)

Dims = int | Sequence[int] | None

_SLICES = 8  # that one loop multiplies
_MOST_DIFFERENCES = 1 << 22  # the interpreter stores them all


def _in_result_dtype(call: Call, x: Value) -> Value:
    return widened(x.cast(call.dtype))


def count_of(x: Value, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


@rule("sum sum.dim_IntList")
def total(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _in_result_dtype(call, x).sum(axes_of(x, dims))


@rule("nansum")
def nansum(call: Call, x: Value, dims: Dims, keepdim: bool) -> Value:
    x = widened(x)
    return total(call, x.is_nan().where(0, x).with_slope(x, x.eq(x).cast(x.dtype)), dims)


@rule("mean mean.dim")
def mean(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _in_result_dtype(call, x).mean(axes_of(x, dims))


@rule("count_nonzero count_nonzero.dim_IntList")
def count_nonzero(call: Call, x: Value, dims: Dims) -> Value:
    return total(call, truth(x), dims)


@rule("trace")
def trace(call: Call, x: Value) -> Value:
    return total(call, call.graph.view(x, [min(x.shape)], 0, [sum(x.strides)]))


@rule("cumsum")
def cumsum(call: Call, x: Value, dim: int) -> Value:
    return call.graph.cumsum(at_least_1d(_in_result_dtype(call, x)), axis_of(x, dim))


def _as_factor(x: Value) -> Value:
    """In float64, so that taking them in another order than eager's does not overflow."""
    return x.cast(torch.float64) if x.dtype.is_floating_point else x


def _keeping_zeros(product: Value, x: Value, zeros: Value, total: Callable[[Value], Value]) -> Value:
    """Zero times finite factors is zero, even if their own product has overflowed."""
    if not x.dtype.is_floating_point:
        return product
    vanishes = total(zeros.cast(x.dtype) + x * 0) > 0  # which a factor that is not finite makes NaN
    return (vanishes & product.is_nan()).where(0, product).differentiated_as(product)


@rule("cumprod")
def cumprod(call: Call, x: Value, dim: int) -> Value:
    """On a GPU, and for the derivative, each round doubles the number of factors in every element."""
    factors, axis = at_least_1d(_in_result_dtype(call, x)), axis_of(x, dim)
    x = _as_factor(factors)
    product, size, reach = x, x.shape[axis], 1
    while reach < size:
        longer = product.narrow(axis, 0, size - reach) * product.narrow(axis, reach, size - reach)
        product = call.graph.concat([product.narrow(axis, 0, reach), longer], axis)
        reach *= 2
    if call.on_gpu:
        return _keeping_zeros(product, x, product.eq(0), lambda terms: call.graph.cumsum(terms, axis))
    in_turn = call.graph.append("cumprod", factors.dtype, factors.shape, (factors.detach(),), (axis,))
    return in_turn.differentiated_as(product.cast(factors.dtype))


@rule("prod prod.dim_int")
def prod(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """Multiplies equal slices until one element is left. The derivative of that is right at zeros too."""
    x = _in_result_dtype(call, x)
    x, axis = (x.reshape([x.elements]), 0) if dim is None else (at_least_1d(x), axis_of(x, dim))
    if not x.shape[axis]:
        raise Unsupported("a product of no elements")
    product, leftovers = x, []
    while (size := product.shape[axis]) > 1:
        count = _SLICES if size % _SLICES == 0 else 2
        length = size // count
        if size % 2:
            leftovers.append(_as_factor(product.narrow(axis, size - 1, 1)))
        first, *rest = (_as_factor(product.narrow(axis, part * length, length)) for part in range(count))
        product = math.prod(rest, start=first)
    return _keeping_zeros(math.prod(leftovers, start=product), x, x.eq(0), lambda terms: terms.sum([axis]))


def _count_true(mask: Value, dims: Dims) -> Value:
    """Here an empty list of dims reduces none."""
    axes = [] if isinstance(dims, Sequence) and not dims else axes_of(mask, dims)
    return mask.cast(torch.int32 if mask.elements < 2**31 else torch.int64).sum(axes)


@rule("any any.dim any.dims _is_any_true")
def any_true(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _count_true(truth(x), dims).ne(0)


@rule("all all.dim all.dims _is_all_true")
def all_true(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _count_true(~truth(x), dims).eq(0)


# Extremes


def _extreme(op: str, x: Value, axes: Sequence[int]) -> Value:
    """Shares the gradient among ties, as MAX and MIN do, but among NaNs as well."""
    x = widened(x)
    result = x.graph.reduce(op, x, axes)
    if not x.dtype.is_floating_point:
        return result
    wins = x.eq(result) | x.is_nan()
    return result.with_slope(x.with_gate(x, wins), 1 / wins.cast(x.dtype).sum(axes))


def _position_of(op: str, x: Value, axis: int) -> Value:
    if op == "min":
        x = -x if x.dtype.is_floating_point else ~x
    return x.graph.argmax(x, axis)


def _first_extreme(op: str, x: Value, dim: int) -> tuple[Value, Value]:
    """The value and its position, which alone gets the gradient."""
    x, axis = at_least_1d(widened(x)), axis_of(x, dim)
    position = _position_of(op, x, axis)
    return x.graph.reduce(op, x, [axis]).with_gate(x, x.positions(axis).eq(position)), position


def _extremes(op: str) -> None:
    @rule(f"a{op}")
    def over_dims(call: Call, x: Value, dims: Dims, keepdim: bool) -> Value:
        return call.graph.reduce(op, widened(x), axes_of(x, dims))

    @rule("max _foreach_max" if op == "max" else op)
    def over_all(call: Call, x: Value) -> Value:
        return _extreme(op, x, range(x.rank))

    @rule(f"{op}.dim")
    def with_position(call: Call, x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
        return _first_extreme(op, x, dim)

    @rule(f"arg{op}")
    def position(call: Call, x: Value, dim: int | None, keepdim: bool) -> Value:
        if dim is None:
            x, dim = x.reshape([x.elements]), 0
        return _position_of(op, at_least_1d(widened(x)), axis_of(x, dim))


_extremes("max")
_extremes("min")


@rule("aminmax")
def aminmax(call: Call, x: Value, dim: int | None, keepdim: bool) -> list[Value]:
    return [call.graph.reduce(op, widened(x), axes_of(x, dim)) for op in ("min", "max")]


@rule("logsumexp")
def logsumexp(call: Call, x: Value, dims: Dims, keepdim: bool) -> Value:
    (x,), axes = call.floats(x), axes_of(x, dims)
    greatest = x.max(axes)
    shift = abs(greatest).eq(math.inf).where(0, greatest).detach()
    result = (x - shift).exp().sum(axes).log() + shift
    return result.with_slope(x, (x - result).exp())


# Moments and norms


def root(x: Value, exponent: float = 0.5) -> Value:
    """A root of a sum of powers, with eager's subgradient of 0 at 0."""
    vanishes = x.eq(0)
    return vanishes.where(0, constant_power(vanishes.where(1, x), exponent))


class _Moments(NamedTuple):
    variance: Value
    deviation: Value
    mean: Value


def _moments(call: Call, x: Value, dims: Dims, correction: Scalar | None) -> _Moments:
    x, axes = _in_result_dtype(call, x), axes_of(x, dims)
    count = count_of(x, axes)
    freedom = count - (1 if correction is None else known(correction))
    if freedom <= 0 or not x.elements:
        raise Unsupported("a variance with no degrees of freedom")
    # Eager takes float32 in float64, where no square overflows or vanishes.
    wide = torch.float64 if call.dtype == torch.float32 else x.dtype
    # Measured from one of them, equal elements have a variance of exactly 0, as in eager.
    first = call.graph.view(x, [1 if axis in axes else n for axis, n in enumerate(x.shape)], 0, x.strides)
    first = first.cast(wide).detach()
    shifted = x.cast(wide) - first
    offset = shifted.mean(axes)
    if wide == x.dtype:
        squares = constant_power(shifted - offset, 2).sum(axes)
    else:  # there are digits to spare, so one pass will do
        squares = ((shifted * shifted).sum(axes) - offset * offset * count).apply("relu")
    exact, average = squares / freedom, x.mean(axes)
    variance = exact.cast(x.dtype).with_slope(x, (x - average) * call.graph.ratio(2, freedom, x.dtype))
    deviation = root(exact).cast(x.dtype)
    varies = deviation.ne(0)
    deviation = deviation.with_slope(variance.with_gate(variance, varies), 0.5 / varies.where(deviation, 1))
    return _Moments(variance, deviation, (first + offset).cast(x.dtype).differentiated_as(average))


@rule("var_mean.correction")
def var_mean(call: Call, x: Value, dims: Dims, correction: Scalar | None, keepdim: bool) -> list[Value]:
    moments = _moments(call, x, dims, correction)
    return [moments.variance, moments.mean]


@rule("std_mean.correction")
def std_mean(call: Call, x: Value, dims: Dims, correction: Scalar | None, keepdim: bool) -> list[Value]:
    moments = _moments(call, x, dims, correction)
    return [moments.deviation, moments.mean]


@rule("var.correction")
def var(call: Call, x: Value, dims: Dims, correction: Scalar | None, keepdim: bool) -> Value:
    return _moments(call, x, dims, correction).variance


@rule("std.correction")
def std(call: Call, x: Value, dims: Dims, correction: Scalar | None, keepdim: bool) -> Value:
    return _moments(call, x, dims, correction).deviation


def norm(x: Value, order: float, axes: Sequence[int]) -> Value:
    if order == 2:
        return root(constant_power(x, 2).sum(axes)) if count_of(x, axes) != 1 else abs(x)
    if order == 1:
        return abs(x).sum(axes)
    if math.isinf(order):
        return _extreme("max" if order > 0 else "min", abs(x), axes)
    if order > 1:
        return root(constant_power(abs(x), order).sum(axes), 1 / order)
    raise Unsupported("a norm of an order below 1")


@rule("linalg_vector_norm _foreach_norm")
def vector_norm(call: Call, x: Value, order: Scalar, dims: Dims = None, keepdim: bool = False) -> Value:
    return norm(widened_float(x.cast(call.dtype)), known(order), axes_of(x, dims))


@rule("norm.ScalarOpt_dim")
def norm_over_dims(call: Call, x: Value, order: Scalar | None, dims: Dims, keepdim: bool) -> Value:
    return vector_norm(call, x, 2 if order is None else order, dims)


@rule("_cdist_forward")
def cdist(call: Call, x: Value, y: Value, order: Scalar, mode: int | None) -> Value:
    if known(order) not in (1, 2) or not 0 < math.prod(call.shape) * x.shape[-1] <= _MOST_DIFFERENCES:
        raise Unsupported("distances of an unusual order, or between no points or very many")
    differences = x.unsqueeze(x.rank - 1) - y.unsqueeze(y.rank - 2)
    return vector_norm(call, differences, order, -1)


@rule("dist")
def dist(call: Call, x: Value, y: Value, order: Scalar) -> Value:
    x, y = call.floats(x, y)
    return vector_norm(call, x - y, order)
