"""The logarithm of the gamma function and its derivative, which many distributions need.

Both use an asymptotic series in float64, after a reflection and a shift have made the argument large.
"""

import math
from collections.abc import Sequence

import torch

from wholestep.ir import Value
from wholestep.lowering.table import Call, rule

_SHIFT = 10
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.graph.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _enlarged(x: Value) -> tuple[Value, Value, list[Value]]:
    """A large argument, where a shift made it so, and the arguments that the shift passed."""
    positive = (x < 0).where(1 - x, x)
    is_small = positive < _SHIFT
    small = is_small.where(positive, 1)
    return is_small.where(positive + _SHIFT, positive), is_small, [small + step for step in range(_SHIFT)]


def _reflection_angle(x: Value) -> Value:
    return (x < 0).where(x - x.apply("round").detach(), 0.5) * math.pi


def _digamma(x: Value) -> Value:
    large, is_shifted, passed = _enlarged(x)
    inverse = 1 / large
    square = inverse * inverse
    series = square * _polynomial(square, [number / order for order, number in _BERNOULLI.items()])
    first, *rest = (1 / argument for argument in passed)
    result = large.log() - inverse * 0.5 - series - is_shifted.where(sum(rest, first), 0)
    angle = _reflection_angle(x)
    reflected = angle.eq(0).where(math.nan, result - math.pi * angle.apply("cos") / angle.apply("sin"))
    return x.eq(0).where(-1 / x.eq(0).where(x, 1), (x < 0).where(reflected, result))


@rule("digamma")
def digamma(call: Call, x: Value) -> Value:
    return _digamma(call.floats(x)[0].cast(torch.float64))


@rule("lgamma _foreach_lgamma")
def lgamma(call: Call, x: Value) -> Value:
    x = call.floats(x)[0].cast(torch.float64)
    large, is_shifted, (first, *rest) = _enlarged(x)
    inverse = 1 / large
    coefficients = [number / (order * (order - 1)) for order, number in _BERNOULLI.items()]
    series = inverse * _polynomial(inverse * inverse, coefficients) + math.log(2 * math.pi) / 2
    result = (
        (large - 0.5) * large.log() - large + series - is_shifted.where(math.prod(rest, start=first).log(), 0)
    )
    reflected = (math.pi / abs(_reflection_angle(x).apply("sin"))).log() - result
    result = (x.eq(1) | x.eq(2)).where(0, (x < 0).where(reflected, result))
    return abs(x).eq(math.inf).where(math.inf, result).with_slope(x, _digamma(x))
