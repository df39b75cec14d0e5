"""The Python side of making a template or a plan again at other sizes. See src/capture/tape/resizing.h."""

import struct
import types

import torch
from torch import Tensor

from wholestep.torch_internals import plain_torch

_METHODS = types.MethodType, types.MethodWrapperType, types.BuiltinFunctionType
_VALUES = str, bytes, int, complex, range, frozenset, torch.device, *_METHODS


class Resizable:
    """The integers among a direct subclass's attributes may follow sizes. It keeps no other trace of them."""


def _is_same(first: object, second: object) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, float):
        return struct.pack("d", first) == struct.pack("d", second)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return same_leaves([*tuple.__iter__(first)], [*tuple.__iter__(second)])
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        with plain_torch():
            layouts = {(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in (first, second)}
            return len(layouts) == 1 and torch.equal(first, second)
    return type(first) in _VALUES and first == second


def same_leaves(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(_is_same, first, second))
