"""Softmax, its logarithm, and attention."""

from __future__ import annotations

import math

from wholestep.ir import Unsupported, Value
from wholestep.lowering.table import Call, Scalar, axes_of, rule, widened, widened_float


def _softmax(x: Value, axes: list[int], *, zero_if_masked: bool = False) -> Value:
    greatest = x.max(axes)
    if zero_if_masked:
        masked = greatest.eq(-math.inf)
        weights = (x - masked.where(0, greatest)).exp()
        total = masked.where(1, weights.sum(axes))
    else:
        weights = (x - greatest).exp()
        total = weights.sum(axes)
    return x.graph.marker("as_softmax", weights * total.apply("reciprocal"), x, axes=axes)


@rule("_softmax")
def softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    return _softmax(widened_float(x), axes_of(x, dim))


@rule("_safe_softmax")
def safe_softmax(call: Call, x: Value, dim: int) -> Value:
    return _softmax(widened_float(x.cast(call.dtype)), axes_of(x, dim), zero_if_masked=True)


@rule("_log_softmax")
def log_softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    x, axes = widened_float(x), axes_of(x, dim)
    shifted = x - x.max(axes)
    result = shifted - shifted.exp().sum(axes).log()
    return call.graph.marker("as_log_softmax", result, x, _softmax(x, axes), axes=axes)


@rule("_softmax_backward_data")
def softmax_backward(call: Call, grad: Value, result: Value, dim: int, input_dtype: object) -> Value:
    grad, result = widened(grad), widened(result)
    return result * (grad - (grad * result).sum(axes_of(result, dim)))


@rule("_log_softmax_backward_data")
def log_softmax_backward(call: Call, grad: Value, result: Value, dim: int, input_dtype: object) -> Value:
    grad, result = widened(grad), widened(result)
    return grad - result.exp() * grad.sum(axes_of(result, dim))


def _for_each_head(x: Value, heads: int) -> Value:
    """Repeats the keys or values that a group of heads shares."""
    batch, groups, *matrix = x.shape
    if groups == heads:
        return x
    return x.unsqueeze(2).expand((batch, groups, heads // groups, *matrix)).reshape((batch, heads, *matrix))


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    dropout: Scalar,
    is_causal: bool,
    mask: Value | None,
    scale: Scalar | None,
) -> tuple[Value, Value]:
    if dropout != 0 or not query.elements:
        raise Unsupported("fused attention with dropout, or of nothing")
    query = widened(query)
    key, value = (_for_each_head(widened(x), query.shape[1]) for x in (key, value))
    scores = query @ key.transposed()
    scores *= 1 / math.sqrt(query.shape[3]) if scale is None else scores.scalar(scale)
    if is_causal:
        scores = (scores.positions(3) <= scores.positions(2)).where(scores, -math.inf)
    if mask is not None:
        scores += mask.cast(scores.dtype).detach()
    greatest = scores.max([3])
    logs = greatest.eq(-math.inf).where(0, (scores - greatest).exp().sum([3]).log() + greatest)
    return _softmax(scores, [3], zero_if_masked=mask is not None) @ value, logs.detach()
