"""Stand-ins for a call's arguments. Leaves are counted as in src/capture/session/arguments.c."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from wholestep.backends import cuda
from wholestep.capture.learn import heap
from wholestep.ir import COMPLEX, DTYPES, MAX_RANK
from wholestep.torch_internals import has_plain_bytes, version

_MOST_COMPARED = 16
_LARGEST_FLOAT16 = 65504


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list):
        return [map_leaves(change, item) for item in tree]
    if isinstance(tree, tuple):
        items = [map_leaves(change, item) for item in tree]
        return torch.Size(items) if isinstance(tree, torch.Size) and items == list(tree) else tuple(items)
    if isinstance(tree, dict):
        return {name: map_leaves(change, item) for name, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves(change, [tree.start, tree.stop, tree.step]))
    return change(tree)


def tensors_in(tree: Any) -> list[Tensor]:
    leaves: list[Any] = []
    map_leaves(lambda leaf: leaves.append(leaf) or leaf, tree)  # type: ignore[func-returns-value]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def is_representable(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and (tensor.is_cpu or (tensor.is_cuda and cuda.is_usable()))
        and tensor.layout == torch.strided
        and (tensor.dtype in DTYPES or tensor.dtype in COMPLEX)
        and tensor.dim() + tensor.is_complex() <= MAX_RANK
        and has_plain_bytes(tensor)
    )


def _steps(tensor: Tensor) -> Iterator[tuple[int, int]]:
    """Each stride, from the smallest, with the span of the axes inside it."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            yield stride, span
            span += stride * (size - 1)


def is_dense(tensor: Tensor) -> bool:
    return not tensor.numel() or all(stride == span for stride, span in _steps(tensor))


def may_overlap_itself(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and any(stride < span for stride, span in _steps(tensor))


class _History(torch.autograd.Function):
    """Gives a tensor a node of its own, so that it is neither a leaf nor a view."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0]


class Scratch:
    """Arguments laid out like a call's, with a recognisable number in place of each that is data."""

    def __init__(
        self, args: Any, kwargs: Any, data_leaves: tuple[int, ...], tracks_grad: bool, fill: int
    ) -> None:
        self.tensors: list[Tensor] = []  # with repeats
        self.numbers: dict[float, int] = {}  # to their positions among the call's data
        self._originals: list[Tensor] = []
        self._tracks_grad, self._fill = tracks_grad, fill
        leaves, data = itertools.count(), set(data_leaves)
        self.args, self.kwargs = map_leaves(
            lambda leaf: self._stand_in(leaf, next(leaves) in data), (args, kwargs)
        )
        self.nodes = [tensor.grad_fn for tensor in self.tensors]
        self.versions = [version(tensor) for tensor in self.tensors]

    def _stand_in(self, leaf: Any, is_data: bool) -> Any:
        if is_data:
            position = len(self.numbers)
            number = 0.31830988618 + position / 1048573 if isinstance(leaf, float) else 104729 + position
            if isinstance(leaf, float) and _LARGEST_FLOAT16 < abs(leaf) < math.inf:
                number *= 1e6  # so that eager refuses it wherever it would refuse the call's own
            self.numbers[number] = position
            return number
        if isinstance(leaf, torch.Generator):
            return torch.Generator(leaf.device)
        if not isinstance(leaf, Tensor):
            return leaf
        earlier = (
            zip(self._originals, self.tensors, strict=True) if len(self.tensors) < _MOST_COMPARED else ()
        )
        repeat = next((tensor for original, tensor in earlier if original is leaf), None)
        self._originals.append(leaf)
        self.tensors.append(self._tensor_like(leaf) if repeat is None else repeat)
        return self.tensors[-1]

    def _tensor_like(self, leaf: Tensor) -> Tensor:
        tensor = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=leaf.device)
        if tensor.is_cpu:
            heap.note_allocation(tensor.untyped_storage().nbytes())
        tensor.fill_(0.5 if leaf.is_floating_point() or leaf.is_complex() else self._fill)
        if leaf.is_conj():
            tensor = tensor.conj().detach()
        if self._tracks_grad and leaf.requires_grad:
            _History.apply(torch.empty((), requires_grad=True), [tensor])
        return tensor
