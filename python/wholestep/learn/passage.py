"""Finds the gradients that eager passes through a call unchanged, or as views.

Those keep the history of the `grad_outputs` that they came from, even without `create_graph`. Which they are
depends on how each of eager's formulas is written, so the nodes of the scratch call are asked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wholestep.torch_internals import storage_id


class Passage:
    def __init__(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """The scratch graph's edge for each output of the placeholder, and an edge or None for each input."""
        self._outputs, self._inputs = outputs, inputs

    def __call__(
        self, cotangents: Sequence[Tensor | None], gradients: Sequence[Tensor | None]
    ) -> tuple[Tensor | None, ...]:
        """Eager's own results are used only where they compute nothing, as a cotangent may have no bytes yet."""
        edges, given = zip(
            *(x for x in zip(self._outputs, cotangents, strict=True) if x[1] is not None), strict=True
        )
        storages, results = set(map(storage_id, given)), list(gradients)
        for place, edge in enumerate(self._inputs):
            if edge is not None and results[place] is not None:
                (found,) = torch.autograd.grad(edges, edge, given, retain_graph=True, allow_unused=True)
                if found is not None and storage_id(found) in storages:
                    results[place] = found
        return tuple(results)
