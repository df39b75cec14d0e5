"""The interpreter's kernels for convolution and pooling. src/ir/sliding.h has their shapes and attrs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from wholestep.ir import Attrs, Shape, row_major


class _Options(NamedTuple):
    taps: Attrs
    stride: Attrs
    padding: Attrs
    dilation: Attrs
    groups: int

    @classmethod
    def of(cls, attrs: Attrs) -> _Options:
        return cls(attrs[0:8:4], attrs[1:8:4], attrs[2:8:4], attrs[3:8:4], attrs[8])


def _laid_out(images: Tensor) -> Tensor:
    """With the strides of a new tensor. A view's are 0 along a size of 1, which oneDNN can misread."""
    if not images.is_contiguous() and images.is_contiguous(memory_format=torch.channels_last):
        _, channels, height, width = images.shape
        return images.as_strided(images.shape, (height * width * channels, 1, width * channels, channels))
    return images.contiguous().as_strided(images.shape, row_major(images.shape))


def _shifted(images: Tensor, shift: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """The images moved down and right by `shift`, then cropped or padded with zeros to `sizes`."""
    margins: list[int] = []
    for axis in (1, 0):
        margins += [max(shift[axis], 0), max(sizes[axis] - shift[axis] - images.shape[2 + axis], 0)]
    padded = functional.pad(images, margins) if any(margins) else images
    return padded.narrow(2, max(-shift[0], 0), sizes[0]).narrow(3, max(-shift[1], 0), sizes[1])


def _covered(x: Tensor, y_shape: Sequence[int], options: _Options) -> Tensor:
    """Exactly what the windows cover, padding included, since ATen pads both sides alike."""
    axes = zip(y_shape[2:], options.stride, options.taps, options.dilation, strict=True)
    sizes = [(size - 1) * stride + (taps - 1) * dilation + 1 for size, stride, taps, dilation in axes]
    return _laid_out(_shifted(x, options.padding, sizes))


def _conv(dtype: torch.dtype, shape: Shape, attrs: Attrs, x: Tensor, w: Tensor) -> Tensor:
    options = _Options.of(attrs)
    return torch.conv2d(
        _covered(x, shape, options), _laid_out(w), None, options.stride, 0, options.dilation, options.groups
    )


def _conv_to_input(dtype: torch.dtype, shape: Shape, attrs: Attrs, y: Tensor, w: Tensor) -> Tensor:
    options = _Options.of(attrs)
    y, w = _laid_out(y), _laid_out(w)
    covered = torch.conv_transpose2d(y, w, None, options.stride, 0, 0, options.groups, options.dilation)
    return _shifted(covered, [-padding for padding in options.padding], shape[2:])


def _conv_to_weight(dtype: torch.dtype, shape: Shape, attrs: Attrs, x: Tensor, y: Tensor) -> Tensor:
    options = _Options.of(attrs)
    gradients: Sequence[Tensor] = torch.ops.aten.convolution_backward(
        *(_laid_out(y), _covered(x, y.shape, options), x.new_empty(shape), None),
        *(options.stride, (0, 0), options.dilation, False, (0, 0), options.groups, (False, True, False)),
    )
    return gradients[1]


def _places(x: Tensor, y_shape: Sequence[int], attrs: Attrs) -> Tensor:
    """Where each window's greatest lies in its flattened plane."""
    options = _Options.of(attrs)
    axes = zip(y_shape[2:], x.shape[2:], *options[:4], strict=True)
    ceil_mode = any((y - 1) * s + (taps - 1) * d + 1 > size + 2 * p for y, size, taps, s, p, d in axes)
    places: Tensor = torch.ops.aten.max_pool2d_with_indices(_laid_out(x), *options[:4], ceil_mode)[1]
    return places[:, :, : y_shape[2], : y_shape[3]].flatten(2)


def _max_pool(dtype: torch.dtype, shape: Shape, attrs: Attrs, x: Tensor, values: Tensor) -> Tensor:
    return values.flatten(2).gather(2, _places(x, shape, attrs)).reshape(shape)


def _max_unpool(dtype: torch.dtype, shape: Shape, attrs: Attrs, x: Tensor, y: Tensor) -> Tensor:
    zeros = x.new_zeros(shape).flatten(2)
    return zeros.scatter_add_(2, _places(x, y.shape, attrs), y.flatten(2)).reshape(shape)


KERNELS: dict[str, Callable[..., Tensor]] = {
    "conv": _conv,
    "conv_to_input": _conv_to_input,
    "conv_to_weight": _conv_to_weight,
    "max_pool": _max_pool,
    "max_unpool": _max_unpool,
}
