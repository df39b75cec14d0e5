"""Makes other threads wait for a graph before they use its tensors. The core's recorder.h has the rules.

Modes belong to a thread, so each must push its own. When a call begins to be recorded, every other thread is
set to do that before its next instruction. One that sleeps through the call costs nothing.
"""

from __future__ import annotations

import _thread
import functools
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from wholestep import _core
from wholestep import torch_internals as internals
from wholestep.capture import calls, modes
from wholestep.capture.learn.arguments import tensors_in
from wholestep.capture.reasons import Reason

_IDLE_CALLS = 100  # after which a thread drops its mode, if nothing is being recorded
_TOUCH_NOTHING = _core.METADATA, _core.SET_GRAD, _core.HOOK, _core.GRAD_FN


class _WaitingMode(modes.WaitingMode):
    def __init__(self) -> None:
        self._idle_calls = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            pass
        elif _core.is_another_recording():
            self._idle_calls = 0
            _wait_to_call(function, args, kwargs)
        else:
            self._idle_calls += 1
            if self._idle_calls % _IDLE_CALLS == 0:  # torch puts the mode back when this returns
                caller: Any = sys._getframe(1)
                _interrupter.interrupt_frame(
                    caller.f_back if caller.f_code is handle_torch_function.__code__ else caller
                )
        return function(*args, **(kwargs or {}))


def _wait_to_call(function: Any, args: Any, kwargs: Any) -> None:
    handling = calls.handling_of(function, False)
    if handling in (_core.BACKWARD, _core.AUTOGRAD):
        _core.await_graph(None)
    elif handling not in _TOUCH_NOTHING:
        tensors = tensors_in((args, kwargs))
        _core.await_graph(tensors if all(map(internals.has_storage, tensors)) else None)  # as a sparse one


class _Owner:
    """Dies with its thread's Python state. A mode that outlived that would need the GIL to be freed."""

    def __init__(self) -> None:
        self.mode, self._thread = _WaitingMode(), threading.get_ident()

    def __del__(self) -> None:
        if not sys.is_finalizing() and threading.get_ident() == self._thread:
            _waiting.discard(self._thread)
            internals.remove_modes(self.mode)


_local = threading.local()
_waiting: set[int] = set()


def start_waiting() -> None:
    if not hasattr(_local, "owner"):
        _local.owner = _Owner()
        internals.put_beneath_function_modes(_local.owner.mode)
        _waiting.add(threading.get_ident())
        _core.set_thread_waits(True)


def stop_waiting() -> None:
    """Does nothing during a call of the mode's own, when torch has it off the stack."""
    if hasattr(_local, "owner") and _local.owner.mode in internals.function_modes():
        del _local.owner
        _core.set_thread_waits(False)


def _catch_up() -> None:
    if _core.is_another_recording():
        start_waiting()
    else:
        stop_waiting()


class _ByTracing:
    is_available = True

    def interrupt_threads(self) -> None:
        _core.interrupt_threads(_catch_up)

    def interrupt_frame(self, frame: FrameType) -> None:
        _core.interrupt_frame(_catch_up, frame)


class _ByMonitoring:
    """From Python 3.12, tracing one thread slows them all. So only the code that each is in gets an event."""

    _NAME = "wholestep threads"  # which src/replay/cpython.c knows

    def __init__(self, monitoring: Any) -> None:
        self._monitoring = monitoring
        self._tool: int | None = None
        self._codes: dict[int, CodeType] = {}  # by thread

    @property
    def is_available(self) -> bool:
        for tool in (3, 5) if self._tool is None and _thread._count() else ():
            if self._monitoring.get_tool(tool) is None:
                self._monitoring.use_tool_id(tool, self._NAME)
                self._monitoring.register_callback(tool, self._monitoring.events.INSTRUCTION, self._on_event)
                self._tool = tool
                break
        return self._tool is not None or not _thread._count()

    def _arm(self, thread: int, code: CodeType) -> None:
        self._disarm(thread)
        self._codes[thread] = code
        self._monitoring.set_local_events(self._tool, code, self._monitoring.events.INSTRUCTION)

    def _disarm(self, thread: int) -> None:
        if (code := self._codes.pop(thread, None)) and code not in self._codes.values():
            self._monitoring.set_local_events(self._tool, code, 0)

    def _on_event(self, code: CodeType, offset: int) -> None:
        if threading.get_ident() in self._codes:
            self._disarm(threading.get_ident())
            _catch_up()

    def interrupt_threads(self) -> None:
        """A thread may move while we are at it, so this goes on until one look finds them all in place."""
        is_settled = not self.is_available or self._tool is None
        while not is_settled:
            frames, is_settled = sys._current_frames(), True
            del frames[threading.get_ident()]
            for thread in self._codes.keys() - frames.keys():
                self._disarm(thread)
            for thread, frame in frames.items():
                if thread not in _waiting and self._codes.get(thread) is not frame.f_code:
                    self._arm(thread, frame.f_code)
                    is_settled = False

    def interrupt_frame(self, frame: FrameType) -> None:
        if self.is_available and self._tool is not None:
            self._arm(threading.get_ident(), frame.f_code)


_interrupter = _ByMonitoring(sys.monitoring) if hasattr(sys, "monitoring") else _ByTracing()
interrupt_others = _interrupter.interrupt_threads


def obstacle() -> str | None:
    return None if _interrupter.is_available else "other threads cannot be made to wait for it"


def _start_thread(
    start: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        _catch_up()
        return function(*args, **kwargs)

    return start(run, *args, **kwargs)


def _moving(move: Callable[..., Any]) -> Callable[..., Any]:
    """Sharing a storage frees its old memory. A multiprocessing queue does that on a thread of its own."""

    @functools.wraps(move)
    def share(*args: Any, **kwargs: Any) -> Any:
        if _core.is_recording():
            return _core.call_outside_graph(Reason.STORAGE_MOVES, move, args, kwargs)
        return _core.exclude_recorder(functools.partial(move, *args, **kwargs))

    return share


def forget_others() -> None:
    """For a forked child."""
    _core.forget_other_threads()
    _waiting.intersection_update([threading.get_ident()])


def install() -> None:
    for name in ("start_new_thread", "start_joinable_thread"):
        if hasattr(_thread, name):
            _core.intercept(getattr(_thread, name), _start_thread, None)
    for name in internals.SHARING_METHODS:
        setattr(torch.UntypedStorage, name, _moving(getattr(torch.UntypedStorage, name)))
