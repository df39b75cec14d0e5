"""A fork, between steps or in the middle of one, as when it iterates over a DataLoader that has workers."""

import contextlib
import ctypes
import os

from wholestep import _core
from wholestep.capture import reports, threads
from wholestep.capture.reasons import Reason
from wholestep.torch_internals import plain_torch

_OMP_PAUSE_SOFT = 1


def _give_the_child_real_values() -> None:
    if _core.is_recording():
        with plain_torch():
            _core.break_graph(Reason.FORK)
    _core.await_graph(None)


def _end_worker_threads() -> None:
    """A child of GNU OpenMP would wait for them for ever, and a program may have started them where eager
    would not. The next parallel region starts them again.
    """
    with contextlib.suppress(OSError, AttributeError):  # another OpenMP, which survives a fork
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _leave_the_step() -> None:
    """A worker never returns from the step, and its other threads read what it computes."""
    threads.forget_others()
    if _core.is_recording():
        _core.stop_recording(reports.locate(Reason.FORK))


def install() -> None:
    os.register_at_fork(before=_end_worker_threads)  # the one that is registered first runs last
    os.register_at_fork(before=_give_the_child_real_values, after_in_child=_leave_the_step)
