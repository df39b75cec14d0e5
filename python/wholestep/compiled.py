"""`compile` and `stats`, and the objects that `compile` returns."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import torch
from torch import nn

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.api_types import Break, FoundStep, Stats
from wholestep.backends import cuda
from wholestep.capture import modes, reports, threads
from wholestep.capture.reasons import Reason, text_of
from wholestep.checking import verifying
from wholestep.distributed import wrappers
from wholestep.explaining import observing
from wholestep.finding.block import Steps

_Function = TypeVar("_Function", bound=Callable[..., Any])


class CompiledFunction(_core.Step):
    """A function whose calls are recorded and run as graphs. It binds as a method, like the original."""

    __qualname__: str
    _place: tuple[str, int] | None = None  # of a step that `auto` found, for which nobody is warned

    def __new__(cls, function: Callable[..., Any], fullgraph: bool = False) -> CompiledFunction:
        return super().__new__(cls, function, fullgraph, os.environ.get("WHOLESTEP_INTERPRET") == "1")

    def __init__(self, function: Callable[..., Any], fullgraph: bool = False) -> None:
        functools.update_wrapper(
            self, function, updated=("__dict__",) if isinstance(function, types.FunctionType) else ()
        )
        self._warned: set[str] = set()
        self._observer = observing.Observer()
        self._disabled = os.environ.get("WHOLESTEP_DISABLE") == "1"
        self._replays_whole = os.environ.get("WHOLESTEP_REPLAY") not in ("0", "regions")
        self._replays_regions = os.environ.get("WHOLESTEP_REPLAY") != "0"
        if os.environ.get("WHOLESTEP_VERIFY") == "1":
            observing.check_new_programs(self, verifying.verify)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self._function, types.FunctionType | CompiledFunction)
        return types.MethodType(self, instance) if binds else self

    def __repr__(self) -> str:
        return f"<compiled {getattr(self, '__qualname__', type(self._function).__qualname__)}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        found = functools.reduce(
            lambda owner, part: getattr(owner, part, None),
            name.split("."),
            cast(Any, sys.modules.get(self.__module__)),
        )
        return name if found is self else (CompiledFunction, (self._function, self._fullgraph))


class CompiledModule:
    """Mixed into the class of a second handle on a module. Both handles share all their attributes."""

    __slots__ = ()
    _wholestep: CompiledFunction

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wholestep(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _compile_module, (self._wholestep._function, self._wholestep._fullgraph)


@functools.lru_cache(maxsize=256)
def _compiled_class(kind: type) -> type:
    return type(
        kind.__name__, (CompiledModule, kind), {"__slots__": ("_wholestep",), "__module__": kind.__module__}
    )


def _compile_module(module: nn.Module, fullgraph: bool) -> Any:
    if isinstance(module, CompiledModule):
        module = cast(nn.Module, module._wholestep._function)
    handle: Any = object.__new__(_compiled_class(cast(type, type(module))))
    object.__setattr__(handle, "__dict__", vars(module))
    object.__setattr__(handle, "_wholestep", CompiledFunction(module, fullgraph))
    return handle


@overload
def compile(function: _Function, /, *, fullgraph: bool = False) -> _Function: ...
@overload
def compile(*, fullgraph: bool = False) -> Callable[[_Function], _Function]: ...
def compile(function: Any = None, /, *, fullgraph: bool = False) -> Any:
    """Compiles a training step: a function, method, module or other callable. Also a decorator.

    With `fullgraph`, a step that cannot be one graph raises `GraphBreakError`.
    """
    if function is None:
        return functools.partial(compile, fullgraph=fullgraph)
    if not callable(function):
        raise TypeError(f"wholestep.compile takes a callable, not {type(function).__name__}")
    if isinstance(function, nn.Module):
        return _compile_module(function, fullgraph)
    if isinstance(function, types.MethodType):  # a scheduler takes `optimizer.step` apart, and binds it again
        return types.MethodType(CompiledFunction(function.__func__, fullgraph), function.__self__)
    return CompiledFunction(function, fullgraph)


def find_step(compiled: object) -> CompiledFunction:
    """The compiled function behind what `compile` returned, even if it has been bound or wrapped since."""
    found = compiled._wholestep if isinstance(compiled, CompiledModule) else compiled
    for _ in range(100):
        found = found.__func__ if isinstance(found, types.MethodType) else found
        if isinstance(found, CompiledFunction):
            return found
        found = getattr(found, "__wrapped__", None)
    raise TypeError(
        f"expected what wholestep.compile or wholestep.auto returned, not {type(compiled).__name__}"
    )


def _why_eager(step: CompiledFunction) -> Any:
    if step._disabled:
        return Reason.EAGER_DISABLED
    if step._prefers_eager and (step._is_cold or not step._recorded_seconds):
        return Reason.EAGER_UNREPEATED
    return Reason.EAGER_FASTER if step._prefers_eager else Reason.EAGER_TRIAL


def stats(compiled: object) -> Stats:
    """Totals for a compiled step or a block of `auto`, and what the latest call of each step did."""
    return _sum_of(tuple(compiled)) if isinstance(compiled, Steps) else stats_of(find_step(compiled))


def _sum_of(steps: tuple[FoundStep, ...]) -> Stats:
    def total(name: str, start: Any) -> Any:
        return sum((getattr(step.stats, name) for step in steps), start)

    counts = (total(name, 0) for name in ("calls", "replays", "compiles", "graphs"))
    found = Stats(*counts, total("breaks", ()), tuple(dict.fromkeys(total("delegated", ()))))  # type: ignore[call-arg]
    found.regions, found.refusals, found.steps = total("regions", ()), total("refusals", ()), steps
    return found


def stats_of(step: CompiledFunction) -> Stats:
    breaks = tuple(step._breaks or ())
    if step._ran_eagerly or step._disabled:
        code = getattr(step._function, "__code__", None)
        place = step._place or ((code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0))
        breaks = (Break(text_of(_why_eager(step)), *place),)
    delegated = tuple(dict.fromkeys(place.reason for place in step._delegated or ()))
    found = Stats(step._calls, step._replays, step._compiles, step._graphs, breaks, delegated)
    regions, refusals = step._list_regions()
    found.regions = tuple(regions)
    found.refusals = tuple(dict.fromkeys(filter(None, [step._replay_refusal, *refusals])))
    return found


def _why_not_recorded() -> str | None:
    if modes.others_are_active():
        return "another torch mode is active, such as a default device"
    return _why_not_traced()


def _why_not_traced() -> str | None:
    if internals.is_functorch_active() or internals.is_jit_tracing():
        return "it is called under torch.func or torch.jit.trace"
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    if cuda.is_capturing():
        return "a CUDA graph is being captured"
    return threads.obstacle()


def has_obstacle() -> bool:
    """Like the next, but it leaves our own modes where they are."""
    has_other_mode = internals.dispatch_mode_count() or not modes.are_all_ours()
    return bool(has_other_mode or _why_not_traced() or wrappers.is_sharding())


def obstacle(step: CompiledFunction) -> Break | None:
    """Why this call cannot be recorded, if so. The user is warned once."""
    if not ((cause := _why_not_recorded()) or wrappers.is_sharding()):
        return None
    found = (
        reports.locate(Reason.EAGER_CONTEXT, cause=cause) if cause else reports.locate(Reason.EAGER_SHARDED)
    )
    reports.note_fallback(step, found)
    return found


def must_be_reproducible() -> bool:
    """Whether the user, or other ranks, rely on the same bits from the same calls."""
    has_replicas = torch.distributed.is_available() and torch.distributed.is_initialized()
    return has_replicas or torch.are_deterministic_algorithms_enabled()
