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

from wholestep.capture.learn import pairs
from wholestep.capture.learn.arguments import is_dense
from wholestep.capture.learn.effects import Layout
from wholestep.torch_internals import engine_will_run, storage_id, without_autocast

_NO_COTANGENT, _DIFFERENTIABLE_COTANGENT = 0, 2  # as in src/capture/tape/derivative.h


Strides = tuple[int, ...]


def _zeros_for(number: int, layout: Layout) -> Tensor:
    zeros = layout.empty().zero_()
    vars(zeros.untyped_storage())["saved_as"] = number
    return zeros


def _without_gaps(tensor: Tensor) -> Strides:
    """Strides, as pairs, with the same order of axes, and the same axes expanded."""
    strides, step = list(tensor.stride()), 1
    for axis in () if is_dense(tensor) else sorted(range(tensor.dim()), key=lambda x: (strides[x], -x)):
        if strides[axis]:
            strides[axis], step = step, step * tensor.size(axis)
    return pairs.strides_of(strides, tensor.dtype)


@contextlib.contextmanager
def noting_saved() -> Iterator[list[Tensor]]:
    """Autograd keeps the hook, so one that kept the tensors would close a cycle that is never collected."""
    saved: list[Tensor] = []
    reachable = [saved]

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        reachable[0].append(tensor)
        number = len(reachable[0]) - 1
        return functools.partial(_zeros_for, number, Layout.of(tensor))

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, operator.call):
            yield saved
    finally:
        reachable.clear()


class EagerNodes:
    def __init__(
        self, sources: Sequence[Any], outputs: Sequence[Tensor | None], origins: Sequence[int | None]
    ) -> None:
        """Sources are edges. They and the outputs are None if they are not differentiable.

        For each saved tensor, `origins` has its number among the sources and then the outputs.
        """
        self._sources, self._origins = sources, origins
        self._outputs = [x if x is None else (get_gradient_edge(x), Layout.of(x)) for x in outputs]
        self._strides: dict[tuple[Strides | None, ...], tuple[Strides | None, ...]] = {}

    def gradient_strides(self, given: tuple[Strides | None, ...]) -> tuple[Strides | None, ...]:
        """Those of each source's gradient, when the outputs' cotangents have these strides."""
        if given not in self._strides:
            cotangents = [
                (x[0], x[1]._replace(strides=pairs.strides_behind(strides, x[1].dtype)))
                for x, strides in zip(self._outputs, given, strict=True)
                if x and strides is not None
            ]
            with without_autocast():
                found = iter(
                    torch.autograd.grad(
                        [edge for edge, _ in cotangents],
                        list(filter(None, self._sources)),
                        [layout.empty().zero_() for _, layout in cotangents],
                        retain_graph=True,
                        allow_unused=True,
                    )
                )
            gradients = [source and next(found) for source in self._sources]
            self._strides[given] = tuple(x if x is None else _without_gaps(x) for x in gradients)
        return self._strides[given]

    def passed_through(self, source: int, cotangents: Sequence[Tensor | None]) -> Tensor | None:
        """The source's gradient if it is a cotangent or a view of one, and so keeps that one's history."""
        both = zip(filter(None, self._outputs), cotangents, strict=True)
        edges, given = zip(*((output[0], x) for output, x in both if x is not None), strict=True)
        found = self._gradient(source, edges, given, retain_graph=True)
        return found if found is not None and storage_id(found) in map(storage_id, given) else None

    def checker(self, request: bytes) -> Callable[[Any, int, int], None]:
        """For the derivative that has these cotangents, one byte for each output."""
        return functools.partial(self._check_change, request)

    def _check_change(self, request: bytes, node: Any, source: int, changed: int) -> None:
        """Eager's graph of a gradient has many nodes, which are sure to run only if all inputs are wanted."""
        if not all(following is None or engine_will_run(following) for following, _ in node.next_functions):
            return
        edges, cotangents = [], []
        for output, byte in zip(self._outputs, request, strict=True):
            if output and byte != _NO_COTANGENT:
                edges.append(output[0])
                cotangents.append(output[1].empty().zero_().requires_grad_(byte == _DIFFERENTIABLE_COTANGENT))
        with without_autocast(), noting_saved() as saved:
            self._gradient(source, edges, cotangents, create_graph=True)
        numbers = [vars(tensor.untyped_storage()).get("saved_as") for tensor in saved]
        if any(self._origins[number] == changed for number in numbers if number is not None):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                "operation"
            )

    def _gradient(self, source: int, edges: Any, cotangents: Any, **options: bool) -> Tensor | None:
        return torch.autograd.grad(edges, self._sources[source], cotangents, allow_unused=True, **options)[0]
