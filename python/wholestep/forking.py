"""A fork in the middle of a step, as when the step iterates over a DataLoader that has workers."""

from __future__ import annotations

import os

from wholestep import _core, reports
from wholestep.torch_internals import plain_torch

_REASON = "the process forks"


def _give_the_child_real_values() -> None:
    if _core.is_recording():
        with plain_torch():
            _core.break_graph(_REASON)


def _leave_the_step() -> None:
    """A worker never returns from the step, and its other threads read what it computes."""
    if _core.is_recording():
        _core.stop_recording(reports.locate(_REASON))


def install() -> None:
    os.register_at_fork(before=_give_the_child_real_values, after_in_child=_leave_the_step)
