"""Reports compiles: each to the log, with its cause, and a slow one to whoever waits at a terminal."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable

from wholestep import _core
from wholestep.explaining import changes

_log = logging.getLogger("wholestep")

PATIENCE_SECONDS = 2.0


def name_of_step(step: object) -> str:
    function = getattr(step, "_function", step)
    return str(getattr(step, "__qualname__", type(function).__qualname__))


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the terminal has gone
        print(f"wholestep: {text}", file=sys.stderr, flush=True)


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


def announce_build(step: object) -> Callable[[bool], None]:
    """Call the result when the build is over, with whether it succeeded."""
    name, began = name_of_step(step), time.monotonic()
    timer = None
    if _is_terminal():
        timer = threading.Timer(PATIENCE_SECONDS, _say, [f"compiling {name}; later runs will find it cached"])
        try:
            timer.start()
        except RuntimeError:  # no thread can start, as at interpreter exit
            timer = None

    def finish(succeeded: bool) -> None:
        seconds = time.monotonic() - began
        if timer:
            timer.cancel()
            timer.join()  # a thread left behind would make a later fork unsafe
        if succeeded:
            _log.info("compiled a graph of %s in %.2f s", name, seconds)
            if timer and seconds > PATIENCE_SECONDS:
                _say(f"compiled {name} in {seconds:.1f} s")

    return finish


def log_program(step: _core.Step, program: _core.Program) -> None:
    """Why it was needed, and what the step's previous call left to PyTorch."""
    if not _log.isEnabledFor(logging.INFO):
        return
    name = name_of_step(step)
    versions = [version for version in changes.versions_of(step) if version.program]
    for version in versions:
        if version.program is program and (change := changes.change_in(version, versions)):
            _log.info("%s was recompiled: %s", name, change)
    if program.notes and program.notes.position == 0:
        for found in dict.fromkeys(step._breaks or ()):
            _log.info("%s has a graph break: %s", name, found)
        for found in dict.fromkeys(step._delegated or ()):
            _log.info("%s delegates to PyTorch: %s", name, found)
