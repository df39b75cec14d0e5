"""Lets the interpreter run a graph on a GPU that has little free memory, by keeping values on the host.

The interpreter holds every update until the end, and widens half types, so it would need more than eager.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from wholestep.backends import cuda
from wholestep.ir import Node, unrepeated
from wholestep.torch_internals import storage_address

_SPILLED_SHARE = 0.25  # of what could go, each time. A failed allocation is slow
_HOST = torch.device("cpu")


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A broadcast stays one."""
    if tensor.device == device:
        return tensor
    return tensor[unrepeated(tensor.stride())].to(device).expand(tensor.shape)


class Spiller:
    def __init__(
        self,
        gpu: torch.device,
        nodes: Mapping[int, Node],
        values: dict[int, Tensor],
        buffers: Iterable[Tensor],
    ) -> None:
        self._gpu, self._nodes, self._values = gpu, nodes, values
        self._borrowed = set(map(storage_address, buffers))

    def run(self, compute: Callable[[int], None], id: int) -> None:
        """Computes a node on the GPU if room can be made, and otherwise on the host."""
        op, _, _, reads, _ = self._nodes[id]
        while True:
            try:
                for operand in reads if op != "output" else ():
                    self._values[operand] = _moved(self._values[operand], self._gpu)
                return compute(id)
            except torch.OutOfMemoryError:
                pass  # its traceback holds memory
            if not cuda.release_workspaces() and not self._spill(id):
                break
        for operand in reads:
            self._values[operand] = _moved(self._values[operand], _HOST)
        return compute(id)  # a delegate takes its operands back, as it has room

    @functools.cached_property
    def _readers(self) -> dict[int, list[int]]:
        readers = defaultdict(list)
        for id, (op, _, _, reads, _) in self._nodes.items():
            for operand in reads if op != "output" else ():
                readers[operand].append(id)
        return readers

    def _next_use(self, value: int, now: int) -> float:
        readers = self._readers[value]
        at = bisect.bisect_left(readers, now)
        return readers[at] if at < len(readers) else math.inf

    def _spill(self, now: int) -> bool:
        """Moves to the host the storages that are needed last. False if this node needs all that are left."""
        groups: dict[int, list[int]] = defaultdict(list)
        for id, value in self._values.items():
            if value.is_cuda and value.numel() and storage_address(value) not in self._borrowed:
                groups[storage_address(value)].append(id)
        idle = [
            (use, self._values[ids[0]].untyped_storage().nbytes(), ids)
            for ids in groups.values()
            if (use := min(self._next_use(id, now) for id in ids)) > now
        ]
        wanted = _SPILLED_SHARE * sum(size for _, size, _ in idle)
        for _, size, ids in sorted(idle, reverse=True):
            for id in ids:
                self._values[id] = _moved(self._values[id], _HOST)
            if (wanted := wanted - size) <= 0:
                break
        return bool(idle)
