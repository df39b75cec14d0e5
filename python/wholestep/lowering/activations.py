"""Activations, with the backward operators that share their slopes."""

import math

import torch

from wholestep.ir import Value
from wholestep.lowering import conventions
from wholestep.lowering.arithmetic import clamped
from wholestep.lowering.table import Call, Scalar, as_float32, axis_of, known, rounded, rule, scaled

_GELU_CUBIC = 0.044715
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)

# A minimax fit, within 2e-8, of the normal tail over the bell: powers 8 to 1 of 1 / (1 + scale * |x|).
_TAIL_SCALE = 0.2265625
_TAIL_POWERS = (
    -0.0843853301,
    0.330421655,
    -0.33899625,
    0.347915636,
    -0.0510890431,
    0.120179834,
    0.0852424319,
    0.0907110751,
)


@rule("relu")
def relu(call: Call, x: Value) -> Value:
    (x,) = call.promote(x)
    return x.apply("relu") if x.dtype.is_floating_point else x.apply("maximum", 0)


@rule("threshold")
def threshold(call: Call, x: Value, limit: Scalar, filling: Scalar) -> Value:
    (x,) = call.promote(x)
    return (x <= x.scalar(limit)).where(x.scalar(filling), x)


@rule("threshold_backward")
def threshold_backward(call: Call, grad: Value, x: Value, limit: Scalar) -> Value:
    grad, x = call.promote(grad, x)
    return (x <= x.scalar(limit)).where(0, grad)


@rule("native_dropout_backward")
def dropout_backward(call: Call, grad: Value, mask: Value, scale: Scalar) -> Value:
    (grad,) = call.promote(grad)
    return grad * mask.cast(grad.dtype) * grad.scalar(scale)


@rule("leaky_relu")
def leaky_relu(call: Call, x: Value, slope: Scalar) -> Value:
    (x,) = call.promote(x)
    return x * (x > 0).where(1, x.scalar(slope))


@rule("leaky_relu_backward")
def leaky_relu_backward(call: Call, grad: Value, x: Value, slope: Scalar, is_result: bool) -> Value:
    grad, x = call.promote(grad, x)
    return grad * (x > 0).where(1, x.scalar(known(slope) if is_result else slope))


@rule("_prelu_kernel")
def prelu(call: Call, x: Value, slope: Value) -> Value:
    x, slope = call.promote(x, slope)
    return x * (x > 0).where(1, slope)


def _elu(x: Value, alpha: Value, scale: Scalar, input_scale: Value) -> Value:
    positive = x > 0
    exponent = (x >= 0).where(0, x) * input_scale
    result = scaled(positive.where(x, exponent.apply("expm1") * alpha), scale)
    return result.with_slope(x, scaled(positive.where(1, exponent.exp() * (alpha * input_scale)), scale))


@rule("elu")
def elu(call: Call, x: Value, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Value:
    (x,) = call.promote(x)
    return _elu(x, x.scalar(alpha), scale, x.scalar(input_scale))


@rule("celu")
def celu(call: Call, x: Value, alpha: Scalar) -> Value:
    (x,) = call.promote(x)
    return _elu(x, x.scalar(alpha), 1, x.scalar(1 / known(alpha)))


def _normal_share(x: Value, bell: Value, density: Value) -> Value:
    """The normal distribution's integral up to x. In float32 it reuses `bell`, which is exp(-x * x / 2)."""
    if x.dtype != torch.float32:
        return (x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5
    t = x.graph.pointwise("addcmul", 1, abs(x), _TAIL_SCALE).apply("reciprocal")
    ratio = x.graph.const(_TAIL_POWERS[0], x.dtype)
    for coefficient in _TAIL_POWERS[1:]:
        ratio = x.graph.pointwise("addcmul", coefficient, ratio, t)
    tail = ratio * t * bell
    return (x < 0).where(tail, 1 - tail).with_slope(x, density)


def _gelu(x: Value, approximate: str) -> tuple[Value, Value]:
    """The share of x that passes, and the slope."""
    square = x * x
    if approximate == "tanh":
        share = (x * (square * (_GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE)).sigmoid()  # (1 + tanh) / 2
        density = share * (1 - share) * (square * (3 * _GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE)
    else:
        bell = (square * -0.5).exp()
        density = bell * (1 / math.sqrt(2 * math.pi))
        share = _normal_share(x, bell, density)
    return share, share.plus_product(x, density)


@rule("gelu")
def gelu(call: Call, x: Value, approximate: str) -> Value:
    (x,) = call.promote(x)
    share, slope = _gelu(x, approximate)
    return (x * share).with_slope(x, slope)


@rule("gelu_backward")
def gelu_backward(call: Call, grad: Value, x: Value, approximate: str) -> Value:
    grad, x = call.promote(grad, x)
    return grad * _gelu(x, approximate)[1]


def _silu_slope(x: Value, share: Value) -> Value:
    return share * (1 + x * (1 - share))


@rule("silu")
def silu(call: Call, x: Value) -> Value:
    (x,) = call.promote(x)
    share = x.sigmoid()
    return (x * share).with_slope(x, _silu_slope(x, share))


@rule("silu_backward")
def silu_backward(call: Call, grad: Value, x: Value) -> Value:
    grad, x = call.promote(grad, x)
    return grad * _silu_slope(x, x.sigmoid())


@rule("sigmoid_backward")
def sigmoid_backward(call: Call, grad: Value, result: Value) -> Value:
    grad, result = call.promote(grad, result)
    return grad * (1 - result) * result


@rule("tanh_backward")
def tanh_backward(call: Call, grad: Value, result: Value) -> Value:
    grad, result = call.promote(grad, result)
    return grad * (1 - result * result)


def log1p_exp(x: Value) -> Value:
    return x.exp().apply("log1p").with_slope(x, x.sigmoid())


@rule("softplus")
def softplus(call: Call, x: Value, beta: Scalar, limit: Scalar) -> Value:
    (x,) = call.promote(x)
    exponent = scaled(x, beta)
    linear = exponent > x.scalar(limit)
    result = linear.where(x, log1p_exp(exponent) / x.scalar(beta))
    return result.with_slope(x, linear.where(1, exponent.sigmoid()))


@rule("mish")
def mish(call: Call, x: Value) -> Value:
    (x,) = call.promote(x)
    return x * log1p_exp(x).tanh()


def log_sigmoid(x: Value) -> Value:
    return (x.apply("minimum", 0) - log1p_exp(-abs(x))).with_slope(x, (-x).sigmoid())


@rule("log_sigmoid_forward")
def log_sigmoid_forward(call: Call, x: Value) -> tuple[Value, Value]:
    (x,) = call.promote(x)
    has_buffer = call.result(1).shape == x.shape  # a GPU's is empty
    return log_sigmoid(x), (-abs(x)).exp().detach() if has_buffer else x.scalar(0)


@rule("glu")
def glu(call: Call, x: Value, dim: int) -> Value:
    (x,) = call.promote(x)
    axis = axis_of(x, dim)
    half = x.shape[axis] // 2
    return x.narrow(axis, 0, half) * x.narrow(axis, half, half).sigmoid()


@rule("hardtanh")
def hardtanh(call: Call, x: Value, low: Scalar, high: Scalar) -> Value:
    (x,) = call.promote(x)
    floor, ceiling = x.scalar(low), x.scalar(high)
    return clamped(x, floor, ceiling).with_gate(x, (x > floor) & (x < ceiling))


@rule("hardtanh_backward")
def hardtanh_backward(call: Call, grad: Value, x: Value, low: Scalar, high: Scalar) -> Value:
    grad, x = call.promote(grad, x)
    return ((x > x.scalar(low)) & (x < x.scalar(high))).where(grad, 0)


@rule("hardsigmoid")
def hardsigmoid(call: Call, x: Value) -> Value:
    (x,) = call.promote(x)
    return (clamped(x + 3, 0, 6) / 6).differentiated_as((abs(x) < 3).where(x, 0) * as_float32(1 / 6))


@rule("hardswish")
def hardswish(call: Call, x: Value) -> Value:
    (x,) = call.promote(x)
    slope = (x <= -3).where(0, (x >= 3).where(1, x / 3 + 0.5))
    return (x * clamped(x + 3, 0, 6) / 6).with_slope(x, slope)


@rule("hardshrink")
def hardshrink(call: Call, x: Value, limit: Scalar) -> Value:
    x, bound = call.promote(x, limit)
    return (abs(x) <= bound).where(0, x).with_gate(x, abs(x) > bound)


@rule("softshrink")
def softshrink(call: Call, x: Value, limit: Scalar) -> Value:
    (x,) = call.promote(x)
    bound = x.scalar(known(limit))
    bound = rounded(bound, call.dtype) if conventions.SOFTSHRINK_ROUNDS else bound
    result = (abs(x) <= bound).where(0, x - (x < 0).where(-bound, bound))
    return result.with_gate(x, abs(x) > rounded(bound, call.dtype))
