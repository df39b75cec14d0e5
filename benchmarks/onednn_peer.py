"""oneDNN's own primitives, called with nothing of PyTorch's or ours around them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import torch

from wholestep.backends import onednn

# From dnnl_types.h.
TYPES = {torch.bfloat16: 2, torch.float32: 3}
CPU = IN_ORDER = ANY_LAYOUT = DIRECT = 1
TRAINING, QUERY_ARGUMENT = 64, 255
SRC, DST, WEIGHTS, DIFF_SRC, DIFF_DST, DIFF_WEIGHTS = 1, 17, 33, 129, 145, 161


class Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


@cache
def library() -> Any:
    loaded = ctypes.CDLL(onednn.find())
    loaded.dnnl_primitive_desc_query_md.restype = c_void_p
    loaded.dnnl_memory_desc_get_size.restype = c_size_t
    return loaded


def create(kind: str, *arguments: Any) -> c_void_p:
    if getattr(library(), f"dnnl_{kind}")(byref(made := c_void_p()), *arguments):
        raise NotImplementedError(f"dnnl_{kind} failed")
    return made


@cache
def engine() -> c_void_p:
    return create("engine_create", CPU, c_size_t(0))


def numbers(values: Sequence[int]) -> Any:
    return (c_int64 * 12)(*values)


def layout_of(x: torch.Tensor) -> c_void_p:
    return create(
        "memory_desc_create_with_strides", x.dim(), numbers(x.shape), TYPES[x.dtype], numbers(x.stride())
    )


def runnable(description: c_void_p, roles: Sequence[int]) -> Callable[[], object]:
    """It works on tensors of zeros, in the layouts that the primitive asks for."""
    primitive, stream = create("primitive_create", description), create("stream_create", engine(), IN_ORDER)
    arguments, tensors = (Argument * len(roles))(), []
    for number, role in enumerate(roles):
        layout = c_void_p(library().dnnl_primitive_desc_query_md(description, QUERY_ARGUMENT, role))
        tensors.append(torch.zeros(library().dnnl_memory_desc_get_size(layout), dtype=torch.uint8))
        arguments[number] = Argument(
            role, create("memory_create", layout, engine(), c_void_p(tensors[-1].data_ptr()))
        )
    return lambda: (library().dnnl_primitive_execute(primitive, stream, len(roles), arguments), tensors)


def product(a: torch.Tensor, b: torch.Tensor) -> Callable[[], object]:
    result = layout_of(torch.empty(a.shape[0], b.shape[1]))
    description = create(
        "matmul_primitive_desc_create", engine(), layout_of(a), layout_of(b), None, result, None
    )
    return runnable(description, (SRC, WEIGHTS, DST))


def convolutions(
    x: torch.Tensor, weight: torch.Tensor, y: torch.Tensor, stride: int
) -> list[Callable[[], object]]:
    """Forward and both gradients. oneDNN chooses the weight's layout, and reordering it is not counted."""
    source, result = layout_of(x), layout_of(y)
    weights = create("memory_desc_create_with_tag", 4, numbers(weight.shape), TYPES[x.dtype], ANY_LAYOUT)
    window = numbers([stride] * 2), numbers([0, 0]), numbers([1, 1]), numbers([1, 1])
    name = "convolution_{}_primitive_desc_create".format
    forward = create(
        name("forward"), engine(), TRAINING, DIRECT, source, weights, None, result, *window, None
    )
    to_input = create(
        name("backward_data"), engine(), DIRECT, source, weights, result, *window, forward, None
    )
    to_weight = create(
        name("backward_weights"), engine(), DIRECT, source, weights, None, result, *window, forward, None
    )
    return [
        runnable(forward, (SRC, WEIGHTS, DST)),
        runnable(to_input, (DIFF_DST, WEIGHTS, DIFF_SRC)),
        runnable(to_weight, (SRC, DIFF_DST, DIFF_WEIGHTS)),
    ]
