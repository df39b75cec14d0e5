"""What the watcher in src/replay asks of Python. None of it runs once a step is replayed."""

import functools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.api_types import Break
from wholestep.capture import modes, sparse
from wholestep.capture.reports import TORCH, place_of
from wholestep.replay import allowed, bytecode
from wholestep.replay.recording import Recording
from wholestep.replay.rules import Probe, Refusal


def parts_of(tensor: torch.Tensor) -> list[tuple[Callable[[torch.Tensor], object], object]]:
    """What there is to guard of a sparse or meta tensor, with the function that gives each. Else nothing."""
    parts = sparse.parts_of(tensor)
    if parts is None or tensor.grad_fn or (parts and tensor.requires_grad):
        return []
    return [(part, part(tensor)) for part in (sparse.form_of, *parts)]


def ambient_probes() -> tuple[Probe, ...]:
    if internals.function_mode_count() and not modes.are_all_ours():
        raise Refusal("it is called under another of PyTorch's modes")
    if internals.is_any_autocast_enabled():
        raise Refusal("the step is called under autocast, whose cache of weights outlives it")
    if internals.is_functorch_active():
        raise Refusal("it is called under torch.func")
    if internals.top_saved_tensor_hooks(True):
        raise Refusal("the step is called under saved-tensor hooks")
    return internals.AMBIENT


def locate_refusal(function: Any, reason: str, place: tuple[types.CodeType, int] | None) -> Break:
    if place:
        return Break(reason, place[0].co_filename, place[1])
    code = function.__code__ if isinstance(function, types.FunctionType) else None
    return Break(reason, code.co_filename, code.co_firstlineno) if code else Break(reason, "<unknown>", 0)


def locate_region(function: types.FunctionType, first_argument: object) -> Break:
    """Its name, at the user's line. A module goes by its class."""
    is_module = isinstance(first_argument, torch.nn.Module) and function.__code__.co_filename.startswith(
        TORCH
    )
    name = type(first_argument).__name__ if is_module else function.__qualname__.rpartition("<locals>.")[2]
    return Break(name, *place_of(sys._getframe(1)))


def install() -> None:
    getters = vars(torch.Tensor.__base__)
    _core.bind_replay(
        **internals.REPLAY_TABLE,
        Recording=Recording,
        kind_of=allowed.kind_of,
        rule_of=allowed.rule_of,
        trusted=allowed.TRUSTED,
        size_readers=allowed.SIZE_READERS,
        placeholder=getattr(functools, "Placeholder", object()),
        members=allowed.MEMBERS,
        class_attributes=allowed.CLASS_ATTRIBUTES,
        context_attributes=allowed.CONTEXT_ATTRIBUTES,
        read_variable=allowed.read_variable,
        StopRecomputation=internals.StopRecomputation,
        weak_callbacks=allowed.WEAK_CALLBACKS,
        ThreadLocal=threading.local,
        vars=vars,
        locate_region=locate_region,
        handle_torch_function=torch.overrides.handle_torch_function.__code__,
        decode=bytecode.decode,
        ambient_probes=ambient_probes,
        parts_of=parts_of,
        locate_refusal=locate_refusal,
        # Any other comes from a signal's handler, and is raised once the call has taken effect.
        watch_errors=(Refusal, TypeError, AttributeError, LookupError, ValueError, RuntimeError, MemoryError),
        **{f"{name}_getter": getters[name] for name in ("grad", "requires_grad", "is_leaf")},
    )
