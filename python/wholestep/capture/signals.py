"""Keeps a signal's handler from meeting pending tensors where our modes cannot see it.

Python runs a handler between any two instructions, ours and torch's included. So for as long as a call is
recorded, each of the user's handlers is wrapped. In the middle of our work it is put off until that is done.
"""

import _signal  # type: ignore[import-not-found]
import functools
import itertools
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from wholestep import _core
from wholestep.capture import modes
from wholestep.capture.reasons import Reason

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = sorted(_signal.valid_signals())
_wrapped: list[int] = []  # the signals


class _Wrapped:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _core.put_off_signal(functools.partial(self, number, frame)):
            return
        if _core.is_recording() and not modes.are_visible():
            _core.call_outside_graph(Reason.SIGNAL, self.handler, (number, frame), {})
        else:
            self.handler(number, frame)


def _needs_wrapping(handler: object) -> bool:
    """Ctrl-C's own reads nothing, and src/capture/torch/interrupts.h sees to it."""
    return (
        callable(handler) and handler is not _signal.default_int_handler and not isinstance(handler, _Wrapped)
    )


def _swap(number: int, handler: Handler) -> None:
    _core.keep_signal_action(number, functools.partial(_signal.signal, number, handler))


def _can_run_handlers() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def wrap_handlers() -> bool:
    """Whether the process has none to wrap."""
    if not _can_run_handlers():
        return False
    for number in itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
        if _needs_wrapping(handler := _signal.getsignal(number)):
            _wrapped.append(number)
            _swap(number, _Wrapped(handler))
    return not _wrapped


def unwrap_handlers() -> None:
    while _wrapped and _can_run_handlers():
        if isinstance(wrapper := _signal.getsignal(_wrapped[-1]), _Wrapped):
            _swap(_wrapped[-1], wrapper.handler)
        _wrapped.pop()


def _set_handler(set_handler: Callable[..., Any], number: int, handler: Any, /) -> Any:
    """Stands for `signal.signal` during a recorded call."""
    wraps = _core.is_recording() and _needs_wrapping(handler)
    previous = set_handler(number, _Wrapped(handler) if wraps else handler)
    if wraps:
        _wrapped.append(number)
    return previous.handler if isinstance(previous, _Wrapped) else previous


def install() -> None:
    _core.intercept(_signal.signal, _set_handler, None)
