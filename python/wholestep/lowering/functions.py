"""Exponentials, logarithms, and trigonometric and hyperbolic functions."""

from __future__ import annotations

import math

import torch

from wholestep.ir import POINTWISE, Value
from wholestep.lowering.arithmetic import clamped
from wholestep.lowering.table import Call, Operand, Scalar, known, rounded, rule

_HUGE = 1e9  # from here on, x * x + 1 is x * x even in float64


def _primitive(name: str) -> None:
    @rule(f"{name} _foreach_{name}" if hasattr(torch.ops.aten, f"_foreach_{name}") else name)
    def primitive(call: Call, x: Value) -> Value:
        return call.floats(x)[0].apply(name)


for _name, _row in POINTWISE.items():
    if _row.operands == 1 and _row.rounds:
        _primitive(_name)


def _times_log(x: Value, y: Value, logarithm: Value, vanishes: Value, argument: Value) -> Value:
    result = (x.eq(0) & y.eq(y)).where(0, x * logarithm)
    return result.with_slopes((x, (x.eq(0) & vanishes).where(0, logarithm)), (y, x / argument))


@rule("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other")
def xlogy(call: Call, x: Operand, y: Operand) -> Value:
    x, y = call.floats(x, y)
    return _times_log(x, y, y.log(), y <= 0, y)


@rule("special_xlog1py")
def xlog1py(call: Call, x: Operand, y: Operand) -> Value:
    x, y = call.floats(x, y)
    return _times_log(x, y, y.apply("log1p"), y <= -1, y + 1)


@rule("logaddexp")
def logaddexp(call: Call, x: Value, y: Value) -> Value:
    x, y = call.floats(x, y)
    gap = x - y
    result = x.apply("maximum", y) + (-abs(gap)).exp().apply("log1p")
    result = (x.eq(y) & abs(x).eq(math.inf)).where(x, result)
    return result.with_slopes((x, gap.sigmoid()), (y, (-gap).sigmoid()))


@rule("logit")
def logit(call: Call, x: Value, eps: Scalar | None) -> Value:
    (x,) = call.floats(x)
    slope = 1 / (x * (1 - x))
    if eps is None or known(eps) < 0:
        return (x / (1 - x)).log().with_slope(x, ((x >= 0) & (x <= 1)).where(slope, math.nan))
    margin = x.scalar(eps)
    held_in = x.dtype if call.on_gpu else call.dtype  # where a half type may round 1 - eps to 1
    low = rounded(margin, held_in)
    bounded = (x < low).where(low, clamped(x, low, rounded(1 - low, held_in)))
    follows = (x >= margin) & (x <= 1 - margin)
    return (bounded / (1 - bounded)).log().with_slope(x.with_gate(x, follows), slope)


@rule("tan _foreach_tan")
def tan(call: Call, x: Value) -> Value:
    (x,) = call.floats(x)
    return x.apply("sin") / x.apply("cos")


@rule("atan2")
def atan2(call: Call, y: Value, x: Value) -> Value:
    y, x = call.floats(y, x)
    square = x * x + y * y
    square = square.eq(0).where(math.inf, square)  # the origin has no gradient
    return y.apply("atan2", x).with_slopes((y, x / square), (x, -y / square))


@rule("atan _foreach_atan")
def atan(call: Call, x: Value) -> Value:
    return call.floats(x)[0].apply("atan2", 1)


@rule("asin _foreach_asin")
def asin(call: Call, x: Value) -> Value:
    (x,) = call.floats(x)
    rest = (1 - x) * (1 + x)
    return x.apply("atan2", rest.sqrt()).with_slope(x, rest.apply("rsqrt"))


@rule("acos _foreach_acos")
def acos(call: Call, x: Value) -> Value:
    (x,) = call.floats(x)
    rest = (1 - x) * (1 + x)
    return rest.sqrt().apply("atan2", x).with_slope(x, -rest.apply("rsqrt"))


def _half_exp(x: Value) -> Value:
    """exp(x) / 2, which overflows only if the result does."""
    root = (x * 0.5).exp()
    return root * 0.5 * root


@rule("cosh _foreach_cosh")
def cosh(call: Call, x: Value) -> Value:
    (x,) = call.floats(x)
    return (_half_exp(x) + _half_exp(-x)).with_slope(x, sinh(call, x))


@rule("sinh _foreach_sinh")
def sinh(call: Call, x: Value) -> Value:
    (x,) = call.floats(x)
    grown = (abs(x) * 0.5).apply("expm1")  # twice sinh(x / 2) cosh(x / 2) overflows only if the result does
    inverse = 1 / (grown + 1)
    size = (grown + inverse.eq(0).where(0, grown * inverse)) * 0.5 * (grown + 1 + inverse)
    return x.eq(0).where(x, (x < 0).where(-size, size)).with_slope(x, _half_exp(x) + _half_exp(-x))


@rule("atanh")
def atanh(call: Call, x: Value) -> Value:
    (x,) = call.floats(x)
    return ((x.apply("log1p") - (-x).apply("log1p")) * 0.5).with_slope(x, 1 / (1 - x * x))


@rule("asinh")
def asinh(call: Call, x: Value) -> Value:
    (x,) = call.floats(x)
    size, square = abs(x), x * x
    moderate = (size + square / (1 + (1 + square).sqrt())).apply("log1p")
    result = (size > _HUGE).where(size.log() + math.log(2), moderate)
    return (x < 0).where(-result, result).with_slope(x, (square + 1).apply("rsqrt"))


@rule("acosh")
def acosh(call: Call, x: Value) -> Value:
    (x,) = call.floats(x)
    excess = x - 1
    moderate = (excess + excess.sqrt() * (x + 1).sqrt()).apply("log1p")
    return (x > _HUGE).where(x.log() + math.log(2), moderate).with_slope(x, (x * x - 1).apply("rsqrt"))
