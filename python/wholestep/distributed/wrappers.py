"""Records the forward of DistributedDataParallel, and falls back to eager for other wrappers.

Outside a compiled step, the patched methods only call through.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.capture import reports
from wholestep.capture.reasons import Reason
from wholestep.distributed.collectives import record_in_place
from wholestep.distributed.reduction import Reduction, Reductions, Replica

_replicas: weakref.WeakKeyDictionary[DistributedDataParallel, Replica] = weakref.WeakKeyDictionary()
_models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()  # all that have run eagerly

# A replay cannot guard a reducer or its buckets. It guards this attribute, which changes whenever they do.
_SERIAL = "_wholestep_replica"
_serials = itertools.count()

_LEARNING = "DistributedDataParallel is still learning the order of its gradients"


def _step_aside(reason: str) -> None:
    found = reports.locate(Reason.REST_IS_EAGER, cause=reason)
    if reason != _LEARNING:
        reports.note_fallback(_core.active_step(), found)
    _core.forbid_replay(None if reason == _LEARNING else reason)
    _core.stop_recording(found)


def _forget(model: DistributedDataParallel) -> None:
    _replicas.pop(model, None)
    vars(model).pop(_SERIAL, None)


def _obstacle_in(model: DistributedDataParallel, has_final_buckets: bool) -> str | None:
    if (replica := _replicas.get(model)) is None or replica.group is not model.process_group:
        _core.forbid_replay(None)
        with internals.plain_torch():
            if feature := internals.ddp_lasting_feature(model):
                return f"DistributedDataParallel has {feature}"
            if not all(map(_core.is_plain, (*model.parameters(), *model.buffers()))):
                return "DistributedDataParallel has a tensor that cannot be recorded"
            replica = _replicas[model] = Replica(model)
        vars(model)[_SERIAL] = next(_serials)
    if not torch.is_grad_enabled():
        return None
    if replica.reducer_knows_used:
        return "DistributedDataParallel began accumulating these gradients outside the graph"
    return None if replica.finds_unused or has_final_buckets else _LEARNING


def _begin(model: DistributedDataParallel, feature: str | None, has_final_buckets: bool, _: object) -> bool:
    """Whether this forward is recorded."""
    reason = f"DistributedDataParallel has {feature}" if feature else _obstacle_in(model, has_final_buckets)
    if reason:
        _step_aside(reason)
    elif torch.is_grad_enabled():
        internals.check_reducer_is_idle(_replicas[model].reducer)
    return not reason


def _broadcast(model: DistributedDataParallel, buffers: list[torch.Tensor]) -> None:
    with internals.plain_torch():
        record_in_place("broadcast_buffers", buffers, internals.ddp_broadcaster(model))


def _await_backward(model: DistributedDataParallel, reduces: bool, output: object) -> None:
    replica, reductions = _replicas[model], _core.reductions(Reductions)
    reduction = Reduction(replica)
    if reductions is not None:
        reduction = reductions.setdefault(replica, reduction)
    reduction.awaits_backward = True
    reduction.reduces |= reduces
    if replica.finds_unused:
        _core.forbid_replay("DistributedDataParallel looks for unused parameters")
        with internals.hidden_from_function_modes():
            reduction.output_nodes = [t.grad_fn for t in internals.tensors_in(output) if t.grad_fn]
    if reductions is None:  # something inside the model stepped aside
        reduction.hand_over()


# Replay does not watch inside these. So `forward` reads all that can change, and passes it to them.
UNFOLLOWED = _begin, _broadcast, _await_backward


def _recording(eager: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(eager)
    def forward(self: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or not _core.is_recording()
            or not _begin(
                self,
                internals.ddp_feature(self),
                internals.ddp_has_final_buckets(self),
                vars(self).get(_SERIAL),
            )
        ):
            return eager(self, *args, **kwargs)
        if self.will_sync_module_buffers():
            _broadcast(self, internals.ddp_buffers(self))
        output = internals.ddp_run_module(self, args, kwargs)
        self.require_forward_param_sync = torch.is_grad_enabled() and self.require_backward_grad_sync
        if torch.is_grad_enabled():
            _await_backward(self, self.require_backward_grad_sync, output)
        return output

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
                    _forget(self)
        return eager(self, *args, **kwargs)

    return pre_forward


def _starting_afresh(eager: Callable[..., None]) -> Callable[..., None]:
    """A copy gets a new reducer, with its first buckets, and all the other attributes of the original."""

    @functools.wraps(eager)
    def set_state(self: DistributedDataParallel, state: dict[str, Any]) -> None:
        eager(self, state)
        _forget(self)
        internals.note_first_buckets(self)

    return set_state


def prepare_for_engine() -> bool:
    """Comes before a backward that PyTorch's engine runs. Whether that will average a recorded forward."""
    reductions = _core.reductions(None)
    if reductions or _models:
        _core.leave_backward_to_engine()  # a checkpoint nests another backward, which the reducer must see
    return bool(reductions and reductions.hand_over())


@functools.cache
def _step_aside_for(wrapper: Any) -> None:
    eager = wrapper.forward

    @functools.wraps(eager)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and _core.is_recording():
            _step_aside("FSDP is in use")
        return eager(*args, **kwargs)

    wrapper.forward = forward


def is_sharding() -> bool:
    """A graph would keep every gathered weight until it ran, which is what sharding is there to avoid."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:  # it is slow to import
        return False
    _step_aside_for(fsdp.FullyShardedDataParallel)
    return any(isinstance(module, fsdp.FSDPModule) for module in internals.composed_modules or ())


def install() -> None:
    model: Any = DistributedDataParallel
    model.forward, model.__setstate__ = _recording(model.forward), _starting_afresh(model.__setstate__)
    internals.wrap_ddp_pre_forward(_briefing_reducer)
