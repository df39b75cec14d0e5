"""Records the forward of DistributedDataParallel, and steps aside for the wrappers that we cannot follow.

Outside a compiled step, the patched methods only call through.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from wholestep import _core, reports
from wholestep import torch_internals as internals
from wholestep.distributed.collectives import record_in_place
from wholestep.distributed.reduction import Reduction, Reductions, Replica

_replicas: weakref.WeakKeyDictionary[DistributedDataParallel, Replica] = weakref.WeakKeyDictionary()

_models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()  # all that have run eagerly

_LEARNING = "DistributedDataParallel is still learning the order of its gradients"


def _step_aside(reason: str) -> None:
    found = reports.locate(f"the rest of the step runs eagerly, because {reason}")
    if reason != _LEARNING:
        reports.note_fallback(_core.active_step(), found)
    _core.stop_recording(found)


def _replica_or_obstacle(model: DistributedDataParallel) -> Replica | str:
    if feature := internals.ddp_feature(model):
        return f"DistributedDataParallel has {feature}"
    if (replica := _replicas.get(model)) is None or replica.group is not model.process_group:
        with internals.plain_torch():
            tensors = *model.parameters(), *model.buffers()
            if feature := internals.ddp_lasting_feature(model):
                return f"DistributedDataParallel has {feature}"
            if not all(map(_core.is_plain, tensors)):
                return "DistributedDataParallel has a tensor that cannot be recorded"
            replica = _replicas[model] = Replica(model)
    if torch.is_grad_enabled() and not (replica.finds_unused or internals.ddp_has_final_buckets(model)):
        return _LEARNING
    if replica.reducer_knows_used and torch.is_grad_enabled():
        return "DistributedDataParallel began accumulating these gradients outside the graph"
    return replica


def _forward(model: DistributedDataParallel, replica: Replica, args: Any, kwargs: Any) -> Any:
    tracks, reductions = torch.is_grad_enabled(), _core.reductions(Reductions)
    if tracks:
        internals.check_reducer_is_idle(replica.reducer)
    if model.will_sync_module_buffers():
        buffers, broadcast = internals.ddp_buffers(model)
        with internals.plain_torch():
            record_in_place("broadcast_buffers", buffers, broadcast)
    output = internals.ddp_run_module(model, args, kwargs)
    model.require_forward_param_sync = reduces = tracks and model.require_backward_grad_sync
    if tracks:
        reduction = reductions.setdefault(replica, Reduction(replica))
        reduction.awaits_backward = True
        reduction.reduces |= reduces
        if reduces and replica.finds_unused:
            with internals.hidden_from_function_modes():
                reduction.output_nodes = [t.grad_fn for t in internals.tensors_in(output) if t.grad_fn]
        if not _core.is_recording():  # something inside the model stepped aside
            reductions.hand_over()
    return output


def _recording(eager: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(eager)
    def forward(self: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and _core.is_recording():
            if isinstance(found := _replica_or_obstacle(self), Replica):
                return _forward(self, found, args, kwargs)
            _step_aside(found)
        return eager(self, *args, **kwargs)

    return forward


def _briefing_reducer(eager: Callable[..., Any]) -> Callable[..., Any]:
    """Every eager forward passes here, even one that a composable API assembles from its parts."""

    @functools.wraps(eager)
    def pre_forward(self: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            _models.add(self)
            if _core.is_recording():
                _step_aside("DistributedDataParallel is not called through its own forward")
            if (replica := _replicas.get(self)) and torch.is_grad_enabled():
                replica.tell_reducer_what_was_used(self.require_backward_grad_sync)
                if not (replica.finds_unused or internals.ddp_has_final_buckets(self)):
                    del _replicas[self]
        return eager(self, *args, **kwargs)

    return pre_forward


def prepare_for_engine() -> bool:
    """Comes before a backward that PyTorch's engine runs. Whether that will average a recorded forward."""
    reductions = _core.reductions(None)
    if reductions or _models:
        _core.leave_backward_to_engine()  # a checkpoint nests another backward, which the reducer must see
    return bool(reductions and reductions.hand_over())


_SHARDED = "FSDP is in use"


@functools.cache
def _step_aside_for(wrapper: Any) -> None:
    eager = wrapper.forward

    @functools.wraps(eager)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and _core.is_recording():
            _step_aside(_SHARDED)
        return eager(*args, **kwargs)

    wrapper.forward = forward


def obstacle() -> str | None:
    """A graph would keep every gathered weight until it ran, which is what sharding is there to avoid."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:  # it is slow to import
        return None
    _step_aside_for(fsdp.FullyShardedDataParallel)
    composed = internals.composed_modules
    return _SHARDED if composed and any(isinstance(module, fsdp.FSDPModule) for module in composed) else None


def install() -> None:
    DistributedDataParallel.forward = _recording(DistributedDataParallel.forward)  # type: ignore[method-assign]
    internals.wrap_ddp_pre_forward(_briefing_reducer)
