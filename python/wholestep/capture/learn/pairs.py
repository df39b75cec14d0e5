"""The graph holds a complex tensor as *pairs*: a real one with a last axis of two, as `view_as_real` gives.

PyTorch's gradient of a complex tensor is just the gradient of its pairs. These functions leave a real tensor
as it is.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from wholestep.ir import Shape


class _Described(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> torch.dtype: ...


def shape_of(tensor: _Described) -> Shape:
    return (*tensor.shape, 2) if tensor.dtype.is_complex else tuple(tensor.shape)


def strides_of(strides: Sequence[int], dtype: torch.dtype) -> Shape:
    return (*(2 * stride for stride in strides), 1) if dtype.is_complex else tuple(strides)


def strides_behind(strides: Sequence[int], dtype: torch.dtype) -> Shape:
    """The reverse of `strides_of`."""
    return tuple(stride // 2 for stride in strides[:-1]) if dtype.is_complex else tuple(strides)


def of(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def joined(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The reverse of `of`."""
    return torch.complex(tensor[..., 0], tensor[..., 1]) if dtype.is_complex else tensor
