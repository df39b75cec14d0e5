"""Lets torch's transformer layers take their inference fast path where eager would, and it matters.

They avoid it under any function mode. Without a mask it only rounds differently, and the slow path fuses
better. With one, it zeroes padded rows, and treats additive masks and fully masked rows in its own way.
"""

import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.capture import modes

_MASKS = {
    nn.TransformerEncoder.forward.__code__: ("src_key_padding_mask",),
    nn.TransformerEncoderLayer.forward.__code__: ("src_mask", "src_key_padding_mask"),
    nn.MultiheadAttention.forward.__code__: ("attn_mask", "key_padding_mask"),
}


def _has_torch_function(ask: Callable[..., bool], tensors: Sequence[Tensor | None], /) -> bool:
    layer = sys._getframe(1)
    has_mask = any(layer.f_locals.get(name) is not None for name in _MASKS[layer.f_code])
    with internals.hidden_from_function_modes():
        is_nested = any(tensor is not None and tensor.is_nested for tensor in tensors)
    if (_core.is_recording() and not (has_mask or is_nested)) or not modes.are_all_ours():
        return ask(tensors)
    return any(x is not None and type(x) not in (Tensor, nn.Parameter) for x in tensors)


def install() -> None:
    _core.intercept(torch.overrides.has_torch_function, _has_torch_function, tuple(_MASKS))
