"""Puts the core's sensors into torch while any thread has a block of `auto` open."""

import threading
from collections.abc import Callable
from typing import Any

from wholestep import _core
from wholestep import torch_internals as internals

_lock = threading.Lock()
_threads: list[Callable[..., Any]] = []  # for each, what ran the engine before the first


def add_thread() -> None:
    with _lock:
        if not _threads:
            _threads.append(internals.swap_engine(_core.sense_backward))
            _core.sense_modules(internals.call_module, True)
        else:
            _threads.append(_threads[0])


def remove_thread() -> None:
    with _lock:
        engine = _threads.pop()
        if not _threads:
            internals.swap_engine(lambda _: engine)
            _core.sense_modules(internals.call_module, False)
