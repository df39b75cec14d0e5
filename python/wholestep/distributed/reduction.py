"""Averages the gradients of DistributedDataParallel models in the graph.

PyTorch's reducer is driven by autograd hooks, which a recorded backward does not run. So we issue the same
collectives, bucket for bucket, and other ranks cannot tell. Any case that we cannot match is left to it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.capture.reasons import Reason
from wholestep.distributed.collectives import start_all_reduce


class Replica:
    """What lasts between the steps of one model. It must not refer to the model, which is its weak key."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self.reducer, self.group = model.reducer, model.process_group
        self.finds_unused: bool = model.find_unused_parameters
        self.buckets, self.parameters = internals.ddp_buckets(model)
        self.parameter_ids = frozenset(map(id, self.parameters))
        self.axis_orders = {id(p): p.dim_order() for p in self.parameters if not p.is_contiguous()}
        # Either we or the reducer know which parameters have had a gradient since the last reduction.
        self.used: set[int] = set()
        self.reducer_knows_used = self.finds_unused and not model.require_forward_param_sync

    def tell_reducer_what_was_used(self, will_reduce: bool) -> None:
        for number, parameter in enumerate(self.parameters if self.used else ()):
            if id(parameter) in self.used:
                internals.mark_used(self.reducer, number)
        self.used.clear()
        self.reducer_knows_used = self.finds_unused and not will_reduce

    def in_memory_order(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        order = self.axis_orders.get(id(parameter))
        return gradient if order is None else gradient.detach().permute(order)


class Reduction:
    """The state of one model's reduction, from its forward to the end of its backward."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.awaits_backward = self.reduces = False  # under no_sync(), only the first becomes true
        self.output_nodes: list[Any] = []
        self._waits: list[tuple[Callable[[list[Tensor]], None], list[Tensor]]] = []
        # Parameters without a gradient, and where theirs would go.
        self._unused: list[tuple[Tensor, Tensor]] = []

    def start_bucket(self) -> None:
        replica, gradients = self.replica, []
        for parameter in replica.buckets[len(self._waits)]:
            if (gradient := parameter.grad) is None:
                gradient = torch.zeros_like(parameter)
                self._unused.append((parameter, gradient))
            gradients.append(replica.in_memory_order(parameter, gradient))
        self._waits.append((start_all_reduce(replica.group, gradients, 1 / replica.group.size()), gradients))
        if replica.finds_unused and len(self._waits) == len(replica.buckets):
            flags = [id(p) in replica.used and p.grad is not None for p in replica.parameters]
            users = [torch.tensor(flags, dtype=torch.int32, device=gradients[0].device)]
            self._waits.append((start_all_reduce(replica.group, users, 1), users))

    def finish(self) -> None:
        replica = self.replica
        for wait, targets in self._waits:
            wait(targets)
        if self._unused and replica.finds_unused:
            _core.break_graph(Reason.UNUSED_PARAMETER)
            users = dict(zip(map(id, replica.parameters), self._waits[-1][1][0].tolist(), strict=True))
            self._unused = [pair for pair in self._unused if users[id(pair[0])]]
        for parameter, gradient in self._unused:
            parameter.grad = gradient
        replica.used.clear()

    def hand_over(self) -> None:
        replica = self.replica
        _core.forbid_replay("a forward of DistributedDataParallel is left to its own reducer")
        replica.tell_reducer_what_was_used(self.reduces)
        if not self.reduces:
            return
        replica.reducer.prepare_for_forward()
        if not replica.finds_unused:
            replica.reducer.prepare_for_backward([])
            return
        # Eager's own node behind the outputs is missing, so ask the engine, once, what it will reach.
        waiting = [replica]

        def prepare(_: object) -> None:
            while waiting:
                with internals.hidden_from_function_modes(), torch.enable_grad():
                    reached = [p.view_as(p) for p in replica.parameters if internals.engine_will_reach(p)]
                waiting.pop().reducer.prepare_for_backward(reached)

        for node in self.output_nodes:
            node.register_prehook(prepare)


class Reductions(dict[Replica, Reduction]):
    """Those of one call of a step. src/capture/record/collective.h says when the core calls these methods."""

    def prepare(self, leaves: list[Tensor]) -> Callable[[], None] | None:
        """What to call once a recorded backward has reached these leaves, or None if the engine must run it.

        A leaf is listed for each of its uses, in the order of the forward.
        """
        arrivals = list(dict.fromkeys(map(id, leaves)))[::-1]
        starts: list[tuple[int, Reduction]] = []
        reached: list[tuple[Reduction, list[int]]] = []
        for replica, reduction in self.items():
            times = {key: time for time, key in enumerate(arrivals) if key in replica.parameter_ids}
            if not times:
                continue
            reached.append((reduction, list(times)))
            if not reduction.reduces:
                continue
            if len(times) < len(replica.parameters) and not replica.finds_unused:
                return None
            ready = min(times.values())
            for bucket in replica.buckets:
                ready = max(ready, *(times.get(id(p), 0) for p in bucket))
                starts.append((ready, reduction))
        return functools.partial(self._reduce, reached, sorted(starts, key=lambda start: start[0]))

    def _reduce(
        self, reached: list[tuple[Reduction, list[int]]], starts: list[tuple[int, Reduction]]
    ) -> None:
        for reduction, keys in reached:
            self[reduction.replica] = Reduction(reduction.replica)
            if reduction.replica.finds_unused:
                reduction.replica.used.update(keys)
        for _, reduction in starts:
            reduction.start_bucket()
        for reduction, _ in reached:
            if reduction.reduces:
                reduction.finish()
        if starts:
            _core.match_other_ranks()

    def hand_over(self) -> bool:
        """Whether PyTorch's reducer will now average any gradients."""
        reduces = any(reduction.reduces for reduction in self.values())
        while self:
            if (reduction := self.popitem()[1]).awaits_backward:
                reduction.hand_over()
        return reduces
