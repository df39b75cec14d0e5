"""Pointwise arithmetic: sums, products, quotients, powers, bounds and rounding."""

from __future__ import annotations

import math

import torch

from wholestep.ir import HALVES, Failure, Unsupported, Value
from wholestep.lowering import conventions
from wholestep.lowering.table import Call, Operand, Scalar, common_dtype, known, rounded, rule, scaled

_LONGEST_PRODUCT = 8
_LARGEST_DOUBLE_IN_I64 = 2.0**63 - 1024


def _sum(call: Call, x: Operand, y: Operand, alpha: Scalar, *, subtracts: bool) -> Value:
    """A GPU keeps these numbers in float32, where the CPU rounds them to a half type that they meet."""
    dtype = common_dtype(x, y)
    x, y = call.promote(x, y, unrounded=(0, 1) if call.on_gpu else ())
    if call.on_gpu or (isinstance(alpha, int) and alpha == 1):  # cuBLAS can take over a separate product
        return x - scaled(y, alpha) if subtracts else x + scaled(y, alpha)
    factor = rounded(y.scalar(alpha), dtype)
    return x.plus_product(y, -factor if subtracts else factor)


def _unrounded_factors(call: Call) -> tuple[int, ...]:
    return (0, 1) if call.on_gpu else (1,)


@rule("add.Tensor add.Scalar _foreach_add")
def add(call: Call, x: Operand, y: Operand, alpha: Scalar = 1) -> Value:
    return _sum(call, x, y, int(bool(known(alpha))) if call.dtype == torch.bool else alpha, subtracts=False)


@rule("sub.Tensor sub.Scalar _foreach_sub")
def sub(call: Call, x: Operand, y: Operand, alpha: Scalar = 1) -> Value:
    return _sum(call, x, y, alpha, subtracts=True)


@rule("rsub.Tensor rsub.Scalar")
def rsub(call: Call, x: Operand, y: Operand, alpha: Scalar) -> Value:
    return sub(call, y, x, alpha)


@rule("mul.Tensor mul.Scalar")
def mul(call: Call, x: Operand, y: Operand) -> Value:
    x, y = call.promote(x, y, unrounded=_unrounded_factors(call))
    return x * y


@rule("_foreach_mul")
def mul_each(call: Call, x: Value, y: Operand) -> Value:
    if call.in_place and not call.on_gpu and not isinstance(y, Value) and conventions.FOREACH_MUL_ROUNDS:
        x, y = call.promote(x, y)
        return x * y
    return mul(call, x, y)


@rule("addcmul _foreach_addcmul")
def addcmul(call: Call, x: Value, y: Value, z: Value, factor: Scalar) -> Value:
    x, y, z = call.promote(x, y, z)
    return x.plus_product(scaled(y, factor), z)


@rule("addcdiv _foreach_addcdiv")
def addcdiv(call: Call, x: Value, y: Value, z: Value, factor: Scalar) -> Value:
    x, y, z = call.promote(x, y, z)
    return x + scaled(y, factor) / z


@rule("lerp.Scalar lerp.Tensor _foreach_lerp")
def lerp(call: Call, start: Value, end: Value, weight: Operand) -> Value:
    start, end, weight = call.promote(start, end, weight, unrounded=() if isinstance(weight, Value) else (2,))
    near_start = abs(weight) < 0.5  # measuring from the nearer end is exact at both
    return near_start.where(start, end).plus_product(near_start.where(weight, weight - 1), end - start)


@rule("neg _foreach_neg")
def neg(call: Call, x: Value) -> Value:
    return -call.promote(x)[0]


@rule("abs _foreach_abs")
def absolute(call: Call, x: Value) -> Value:
    return abs(call.promote(x)[0])


@rule("sign sgn _foreach_sign")
def sign(call: Call, x: Value) -> Value:
    return call.promote(x)[0].apply("sign")


# Quotients


@rule("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode _foreach_div")
def div(call: Call, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        x, y = call.floats(x, y, unrounded=_unrounded_factors(call))
        return x / y
    return _divide(call, x, y, rounding_mode)[0]


@rule("floor_divide floor_divide.Scalar")
def floor_divide(call: Call, x: Operand, y: Operand) -> Value:
    return _divide(call, x, y, "floor")[0]


@rule("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(call: Call, x: Operand, y: Operand) -> Value:
    return _divide(call, x, y, "floor")[1]


@rule("fmod.Tensor fmod.Scalar")
def fmod(call: Call, x: Operand, y: Operand) -> Value:
    return _divide(call, x, y, "trunc")[1]


def _divide(call: Call, x: Operand, y: Operand, rounding_mode: str) -> tuple[Value, Value]:
    """The whole quotient, and the remainder."""
    if common_dtype(x, y) in HALVES:
        raise Unsupported("a whole quotient of half types depends on where eager rounds")
    x, y = call.promote(x, y)
    if not x.dtype.is_floating_point:
        return _divide_integers(x, y, rounding_mode)
    rest = x.apply("fmod", y)
    if rounding_mode == "trunc":
        return (x / y).apply("trunc").flat_in(x + y), rest
    wrong_sign = rest.ne(0) & (rest < 0).ne(y < 0)
    whole = ((x - rest) / y - wrong_sign.cast(x.dtype)).apply("round")
    quotient = y.eq(0).where(x / y, whole).flat_in(x + y)
    return quotient, wrong_sign.where(rest + y, rest).differentiated_as(x - y * quotient.detach())


def _divide_integers(x: Value, y: Value, rounding_mode: str) -> tuple[Value, Value]:
    """Exact. Doubles estimate the quotient, and then that estimate's error."""
    if x.elements:
        x.graph.check(y.ne(0), 1, 2, Failure(RuntimeError, "ZeroDivisionError"))
    x, y = x.cast(torch.int64), y.cast(torch.int64)
    divisor = y.eq(0).where(1, y).cast(torch.float64)
    quotient = (x.cast(torch.float64) / divisor).apply("minimum", _LARGEST_DOUBLE_IN_I64).cast(torch.int64)
    quotient += ((x - quotient * y).cast(torch.float64) / divisor).cast(torch.int64)
    rest = x - quotient * y
    wrong_sign = rest.ne(0) & (rest < 0).ne((y if rounding_mode == "floor" else x) < 0)
    step = wrong_sign.cast(torch.int64) * rest.apply("sign") * y.apply("sign")
    return quotient + step, rest - step * y


# Powers


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar _foreach_pow")
def power(call: Call, base: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, Value):
        base, exponent = call.promote(base, exponent)
        return base.apply("pow", exponent)
    held_in = common_dtype(base, known(exponent))
    return constant_power(call.promote(base, known(exponent))[0], known(exponent), held_in)


def constant_power(x: Value, exponent: float, held_in: torch.dtype | None = None) -> Value:
    if exponent in range(_LONGEST_PRODUCT + 1):
        result = x.filled(1).flat_in(x)
        for count in range(1, int(exponent) + 1):
            result = (result * x).with_slope(x, result * count) if count > 1 else x.with_slope(x, result)
        return result
    if exponent == -2:
        return (x * x).apply("reciprocal").with_slope(x, -2 / (x * x * x))
    if op := {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent):
        return x.apply(op)
    return x.apply("pow", rounded(x.scalar(exponent), held_in or x.dtype))


# Bounds


@rule("maximum _foreach_maximum")
def maximum(call: Call, x: Value, y: Operand) -> Value:
    x, y = call.promote(x, y)
    return x.apply("maximum", y)


@rule("minimum _foreach_minimum")
def minimum(call: Call, x: Value, y: Operand) -> Value:
    x, y = call.promote(x, y)
    return x.apply("minimum", y)


def _share(x: Value, whole: Value, half: Value) -> Value:
    """A term of a stand-in, which gives `x` half of the gradient, or else all of it, or none."""
    return half.where(x * 0.5, whole.where(x, 0))


def _choice(op: str, takes_x: Value, x: Value, y: Value) -> Value:
    result = takes_x.where(x, y)
    if conventions.FMAX_PASSES_TO_NAN and x.dtype.is_floating_point:
        return result.differentiated_as(x.apply(op, y))
    if not conventions.FMAX_SHARES_TIES or not x.dtype.is_floating_point:
        return result
    return result.differentiated_as(_share(x, takes_x, x.eq(y)) + _share(y, ~takes_x, x.eq(y)))


@rule("fmax")
def fmax(call: Call, x: Value, y: Value) -> Value:
    x, y = call.promote(x, y)
    return _choice("maximum", (x >= y) | y.is_nan(), x, y)


@rule("fmin")
def fmin(call: Call, x: Value, y: Value) -> Value:
    x, y = call.promote(x, y)
    return _choice("minimum", (x <= y) | y.is_nan(), x, y)


def _passes(lesser: Value, greater: Value) -> Value:
    """Whether the gradient gets past a bound that is a number."""
    return lesser < greater if conventions.CLAMP_IS_FLAT_AT_NUMBERS else lesser <= greater


def _clamp_one_side(call: Call, op: str, x: Value, bound: Operand) -> Value:
    x, limit = call.promote(x, bound)
    result = x.apply(op, limit)
    lesser, greater = (limit, x) if op == "maximum" else (x, limit)
    if not isinstance(bound, Value):
        return result.with_gate(x, _passes(lesser, greater))
    if conventions.CLAMP_SHARES_TIES:
        return result
    return result.differentiated_as((lesser <= greater).where(x, (greater < lesser).where(limit, 0)))


@rule("clamp_min clamp_min.Tensor _foreach_clamp_min")
def clamp_min(call: Call, x: Value, low: Operand) -> Value:
    return _clamp_one_side(call, "maximum", x, low)


@rule("clamp_max clamp_max.Tensor _foreach_clamp_max")
def clamp_max(call: Call, x: Value, high: Operand) -> Value:
    return _clamp_one_side(call, "minimum", x, high)


@rule("clamp clamp.Tensor")
def clamp(call: Call, x: Value, low: Operand | None, high: Operand | None) -> Value:
    if low is None:
        return x if high is None else clamp_max(call, x, high)
    if high is None:
        return clamp_min(call, x, low)
    has_tensor_bounds = isinstance(low, Value)
    x, low, high = call.promote(x, low, high)
    result = clamped(x, low, high)
    if not has_tensor_bounds or not x.dtype.is_floating_point:
        return result.with_gate(x, _passes(low, x) & _passes(x, high))
    if conventions.CLAMP_SHARES_TIES:
        at_low, at_high = x.eq(low) & (low < high), x.eq(high) & (low < high)
        return result.differentiated_as(
            _share(x, ~((x < low) | (x > high)), at_low | at_high)
            + _share(low, (x < low) & (low <= high), at_low)
            + _share(high, (high < low) | ((x > high) & (low <= high)), at_high)
        )
    bounds = ((x < low) & (low < high)).where(low, 0) + ((x > high) | (high < low)).where(high, 0)
    return result.differentiated_as(((x >= low) & (x <= high)).where(x, bounds))


def clamped(x: Value, low: Value | float, high: Value | float) -> Value:
    return x.apply("maximum", low).apply("minimum", high)


@rule("nan_to_num")
def nan_to_num(call: Call, x: Value, nan: Scalar | None, high: Scalar | None, low: Scalar | None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    (x,) = call.promote(x)
    result = x.is_nan().where(0 if nan is None else x.scalar(nan), x)
    result = x.eq(math.inf).where(limits.max if high is None else x.scalar(high), result)
    result = x.eq(-math.inf).where(limits.min if low is None else x.scalar(low), result)
    return result.with_slope(x, (abs(x) < math.inf).cast(x.dtype))


# Rounding


def _rounding(op: str) -> None:
    @rule(f"{op} _foreach_{op}")
    def to_whole(call: Call, x: Value) -> Value:
        return call.promote(x)[0].apply(op) if x.dtype.is_floating_point else x


for _name in ("floor", "trunc", "round"):
    _rounding(_name)


@rule("ceil _foreach_ceil")
def ceil(call: Call, x: Value) -> Value:
    return -(-call.promote(x)[0]).apply("floor") if x.dtype.is_floating_point else x


@rule("frac _foreach_frac")
def frac(call: Call, x: Value) -> Value:
    (x,) = call.promote(x)
    return x - x.apply("trunc").detach()
