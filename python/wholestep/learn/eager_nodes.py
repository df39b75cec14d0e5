"""Asks a scratch call's own autograd nodes what depends only on how eager's formulas are written.

The nodes outlive the call, but what they saved does not: they are run on zeros in its place.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from wholestep.learn.effects import Layout
from wholestep.torch_internals import storage_id, without_autocast


def _zeros_for(number: int, shape: torch.Size, **options: Any) -> Tensor:
    zeros = torch.zeros(shape, **options)
    vars(zeros.untyped_storage())["saved_as"] = number
    return zeros


@contextlib.contextmanager
def noting_saved() -> Iterator[list[Tensor]]:
    """Autograd keeps the hook, so one that kept the tensors would close a cycle that is never collected."""
    saved: list[Tensor] = []
    reachable = [saved]

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        reachable[0].append(tensor)
        number = len(reachable[0]) - 1
        return functools.partial(_zeros_for, number, tensor.shape, dtype=tensor.dtype, device=tensor.device)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, operator.call):
            yield saved
    finally:
        reachable.clear()


class EagerNodes:
    def __init__(
        self, sources: Sequence[Any], outputs: Sequence[Tensor], origins: Sequence[int | None]
    ) -> None:
        """An edge or None for each source, the outputs with a history, and each saved tensor's source."""
        self._sources, self._origins = sources, origins
        self._outputs = list(map(get_gradient_edge, outputs))
        self._layouts = list(map(Layout.of, outputs))

    def passed_through(self, source: int, cotangents: Sequence[Tensor | None]) -> Tensor | None:
        """The source's gradient if it is a cotangent or a view of one, and so keeps that one's history."""
        pairs = [pair for pair in zip(self._outputs, cotangents, strict=True) if pair[1] is not None]
        edges, given = zip(*pairs, strict=True)
        (found,) = torch.autograd.grad(
            edges, self._sources[source], given, retain_graph=True, allow_unused=True
        )
        return found if found is not None and storage_id(found) in map(storage_id, given) else None

    def saves_again(self, wanted: int, source: int) -> bool:
        """Whether the graph of one source's gradient saves this source."""
        cotangents = [layout.empty().zero_() for layout in self._layouts]
        with without_autocast(), noting_saved() as saved:
            torch.autograd.grad(
                self._outputs, self._sources[wanted], cotangents, create_graph=True, allow_unused=True
            )
        numbers = [vars(tensor.untyped_storage()).get("saved_as") for tensor in saved]
        return any(self._origins[number] == source for number in numbers if number is not None)
