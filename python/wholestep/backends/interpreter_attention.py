"""The operators of src/ir/attention.h, through PyTorch's fused kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from wholestep.ir import Attrs, Shape

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _mask(operands: tuple[Tensor, ...], place: int) -> Tensor | None:
    return operands[place] if len(operands) > place else None


def _attend(dtype: torch.dtype, shape: Shape, attrs: Attrs, *operands: Tensor) -> Tensor:
    query, key, value = (x.contiguous() for x in operands[:3])
    result, logs = _FORWARD(query, key, value, 0, bool(attrs[0]), attn_mask=_mask(operands, 3), scale=1)
    return torch.cat([result, logs.unsqueeze(3)], 3)


def _attend_back(dtype: torch.dtype, shape: Shape, attrs: Attrs, *operands: Tensor) -> Tensor:
    query, key, value, result, gradient = operands[:5]
    tensors = (
        x.contiguous() for x in (gradient[..., :-1], query, key, value, result[..., :-1], result[..., -1])
    )
    return torch.cat(_BACKWARD(*tensors, 0, bool(attrs[0]), attn_mask=_mask(operands, 5), scale=1), 2)


KERNELS: dict[str, Callable[..., Tensor]] = {"attend": _attend, "attend_back": _attend_back}
