"""Flash, efficient and cuDNN attention for the simulated GPU.

They have the results, layouts, devices and refusals of PyTorch's CUDA source. What that leaves unwritten is
NaN here.
"""

import math

import torch

_LIBRARY = torch.library.Library("aten", "IMPL", "CUDA")


def _kernel(function):
    def without_autocast(*args, **kwargs):
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)

    _LIBRARY.impl(function.__name__, without_autocast)


def _require(holds, message):
    if not holds:
        raise RuntimeError(message)


def _check(query, key, value, bias=None):
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    _require(all(x.stride(-1) == 1 for x in (query, key, value)), "last dimension must be contiguous")
    _require(bias is None or bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")


def _check_alignment(**tensors):
    for name, x in tensors.items():
        strides = (
            () if x is None else [s for s, size in zip(x.stride()[:3], x.shape, strict=False) if size > 1]
        )
        _require(all(s * x.itemsize % 16 == 0 for s in strides), f"{name} is not correctly aligned")
        _require(x is None or x.data_ptr() % 16 == 0, f"{name} is not correctly aligned")


def _scores(query, key, bias, is_causal, scale):
    scale = scale or 1 / math.sqrt(query.shape[-1])
    scores = query.float() @ key.float().mT * scale + (0 if bias is None else bias.float())
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    return scores, scale


def _kept(like, dropout, seed, offset):
    """Dropout's factors, which follow from the seed and the offset alone."""
    if not dropout:
        return 1
    bits = torch.arange(like.numel(), device=like.device).view(like.shape) + offset * 7919 + seed
    for _ in range(2):
        bits = (bits ^ bits >> 15) * 0x2C1B3C6D & 0xFFFFFFFF
    return (bits >= dropout * 2**32) / (1 - dropout)


def _attend(query, key, value, bias, dropout, is_causal, scale, draws):
    """The result, the logarithms of the sums, and the generator's state."""
    state = (
        torch.ops.simulated.philox_state(query, draws) if dropout else query.new_empty(2, dtype=torch.int64)
    )
    scores, _ = _scores(query, key, bias, is_causal, scale)
    logs = scores.logsumexp(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0)
    return (scores - logs).exp() * _kept(scores, dropout, *state) @ value.float(), logs, state


def _gradients(grad, query, key, value, bias, logs, dropout, is_causal, scale, state):
    scores, scale = _scores(query, key, bias, is_causal, scale)
    weights, kept, grad = (scores - logs).exp(), _kept(scores, dropout, *state), grad.float()
    to_weights = grad @ value.float().mT * kept
    to_scores = weights * (to_weights - (weights * to_weights).sum(-1, keepdim=True))
    return (
        to_scores @ key.float() * scale,
        to_scores.mT @ query.float() * scale,
        (weights * kept).mT @ grad,
        to_scores,
    )


def _like(model, values):
    return (
        torch.empty_like(model).copy_(values) if model.shape == values.shape else _by_position(model, values)
    )


def _by_position(model, values):
    return torch.empty_permuted(values.shape, (0, 2, 1, 3), dtype=model.dtype, device=model.device).copy_(
        values
    )


def _count_scores(query, key):
    return math.prod(query.shape[:3]) * key.shape[2]


@_kernel
def _scaled_dot_product_flash_attention(
    query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None
):
    _check(query, key, value)
    _require(query.itemsize == 2, "FlashAttention only support fp16 and bf16 data type")
    result, logs, state = _attend(
        query, key, value, None, dropout, is_causal, scale, math.prod(query.shape[:2]) * 32
    )
    states = state.view(torch.uint64), query.new_empty((), dtype=torch.uint64)
    return (
        _like(query, result),
        logs[..., 0],
        None,
        None,
        query.shape[2],
        key.shape[2],
        *states,
        query.new_empty(0),
    )


@_kernel
def _scaled_dot_product_flash_attention_backward(
    grad, query, key, value, out, logs, _q, _k, queries, keys, dropout, is_causal, state, _, *, scale=None
):
    _require((queries, keys) == (query.shape[2], key.shape[2]), "the lengths are not the forward's")
    _require(state.dtype == torch.uint64 and state.is_cuda, "expected scalar type UInt64 on the GPU")
    found = _gradients(
        grad, query, key, value, None, logs[..., None], dropout, is_causal, scale, state.view(torch.int64)
    )
    return tuple(map(_like, (query, key, value), found))


@_kernel
def _scaled_dot_product_efficient_attention(
    query, key, value, bias, keeps_logs, dropout=0.0, is_causal=False, *, scale=None
):
    _check(query, key, value, bias)
    _check_alignment(query=query, key=key, value=value, attn_bias=bias)
    result, logs, state = _attend(
        query, key, value, bias, dropout, is_causal, scale, _count_scores(query, key)
    )
    padded = torch.nn.functional.pad(logs[..., 0], (0, -query.shape[2] % 32), value=math.inf)
    if not torch.cuda.is_current_stream_capturing():
        generator = torch.cuda.default_generators[query.get_device()]
        state = generator.get_state().view(torch.int64)
        state[1] -= -(-_count_scores(query, key) // 4) * 4
    return (
        _by_position(query, result),
        padded if keeps_logs else padded[..., :0].clone(),
        *(x.clone() for x in state),
    )


@_kernel
def _scaled_dot_product_efficient_attention_backward(
    grad, query, key, value, bias, out, logs, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    _check_alignment(query=query, key=key, value=value, attn_bias=bias)
    _require(logs.shape[2] % 32 == 0 and logs.shape[2], "LSE is not correctly aligned")
    is_capturing = torch.cuda.is_current_stream_capturing()
    _require(
        not dropout or seed.is_cuda == offset.is_cuda == is_capturing, "a real one would read a bad address"
    )
    logs = logs[..., : query.shape[2], None]
    *found, to_bias = _gradients(
        grad, query, key, value, bias, logs, dropout, is_causal, scale, (seed, offset)
    )
    keys = key.shape[2]
    to_bias = torch.nn.functional.pad(to_bias, (0, -keys % 16)).to(query.dtype)[..., :keys]
    return *(_by_position(query, x) for x in found), to_bias if bias is not None and wanted[3] else None


@_kernel
def _scaled_dot_product_cudnn_attention(
    query, key, value, bias, keeps_logs, dropout=0.0, is_causal=False, debug=False, *, scale=None
):
    _check(query, key, value, bias)
    _require(query.itemsize == 2, "cuDNN attention only supports float16 and bfloat16")
    result, logs, state = _attend(
        query, key, value, bias, dropout, is_causal, scale, _count_scores(query, key)
    )
    sizes = query.shape[2], key.shape[2]
    return (
        _like(query, result),
        logs if keeps_logs else None,
        None,
        None,
        *sizes,
        *(x.clone() for x in state),
        None,
    )


@_kernel
def _scaled_dot_product_cudnn_attention_backward(
    grad,
    query,
    key,
    value,
    out,
    logs,
    seed,
    offset,
    bias,
    _q,
    _k,
    queries,
    keys,
    dropout,
    is_causal,
    *,
    scale=None,
):
    _require((queries, keys) == (query.shape[2], key.shape[2]), "the lengths are not the forward's")
    _require(seed.is_cuda and offset.is_cuda, "a real one would read a bad address")
    found = _gradients(grad, query, key, value, bias, logs, dropout, is_causal, scale, (seed, offset))
    return tuple(map(_like, (query, key, value), found))
