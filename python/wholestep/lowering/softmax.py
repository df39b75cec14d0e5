"""Softmax, its logarithm, and attention."""

import math

import torch

from wholestep.ir import Unsupported, Value
from wholestep.lowering.table import Call, Scalar, axes_of, rule, widened, widened_float

_SHORTEST_BLOCK = 64
_MOST_BLOCKS = 8  # each takes time to compile
_SCORES_IN_CACHE = 1 << 16
_LONG_SCORES = 1 << 21  # of one head; from here on, blocks of whole rows would be large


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


def _block_starts(queries: int, keys: int, is_causal: bool) -> list[int]:
    """Blocks of queries keep a head's scores in cache, and causal ones skip the keys that come after them.

    Their count is a power of two, so that lengths that vary need few programs.
    """
    wanted = queries // _SHORTEST_BLOCK if is_causal else queries * keys // _SCORES_IN_CACHE
    blocks = 1 << (max(min(wanted, queries // _SHORTEST_BLOCK, _MOST_BLOCKS), 1).bit_length() - 1)
    length = round(queries / blocks / 16) * 16
    return [block * length for block in range(blocks)]


def _part_of_mask(mask: Value, start: int, rows: int, columns: int) -> Value:
    if mask.shape[-2] > 1:
        mask = mask.narrow(mask.rank - 2, start, rows)
    return mask.narrow(mask.rank - 1, 0, columns) if mask.shape[-1] > 1 else mask


def _long_attention(
    query: Value, key: Value, value: Value, mask: Value | None, is_causal: bool
) -> tuple[Value, Value]:
    """The primitive of src/ir/attention.h."""
    operands, width = [query, key, value], query.shape[3]
    if mask is not None:
        operands.append(mask.cast(query.dtype).detach().reshape((1,) * (4 - mask.rank) + mask.shape))
    both = query.graph.append(
        "attend", query.dtype, (*query.shape[:3], width + 1), operands, (int(is_causal),)
    )
    return both.narrow(3, 0, width), both.narrow(3, width, 1).detach()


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
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    factor = 1 / math.sqrt(width) if scale is None else query.scalar(scale)
    if queries * keys >= _LONG_SCORES and query.dtype == torch.float32 and value.shape[3] == width:
        return _long_attention(query * factor, key, value, mask, is_causal)
    results, logs, starts = [], [], _block_starts(queries, keys, is_causal)
    if len(starts) > 1:  # tiles cut one axis, so all the heads go on it
        query, key, value = (x.reshape((1, batch * heads, *x.shape[2:])) for x in (query, key, value))
    for start, end in zip(starts, [*starts[1:], queries], strict=True):
        rows = end - start
        seen = min(end, keys) if is_causal else keys
        scores = query.narrow(2, start, rows) @ key.narrow(2, 0, seen).transposed() * factor
        if is_causal:
            scores = (scores.positions(3) <= scores.positions(2) + start).where(scores, -math.inf)
        if mask is not None:
            part = _part_of_mask(mask.cast(scores.dtype).detach(), start, rows, seen)
            scores = (scores.reshape((batch, heads, rows, seen)) + part).reshape(scores.shape)
        results.append(_softmax(scores, [3], zero_if_masked=mask is not None) @ value.narrow(2, 0, seen))
        greatest = scores.max([3])
        logs.append(greatest.eq(-math.inf).where(0, (scores - greatest).exp().sum([3]).log() + greatest))
    result, log = (call.graph.concat(parts, 2) for parts in (results, logs))
    return result.reshape((batch, heads, queries, value.shape[3])), log.reshape(
        (batch, heads, queries, 1)
    ).detach()
