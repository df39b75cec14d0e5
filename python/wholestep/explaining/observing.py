"""Follows what a step records and runs, for `explain` and `WHOLESTEP_VERIFY`.

src/module/observer.h says when the core calls an `Observer`.
"""

import bisect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from wholestep import _core, ir
from wholestep.api_types import Break
from wholestep.backends.running import Bytes, Delegate
from wholestep.capture import optimizers, reports
from wholestep.capture.calls import name_of
from wholestep.explaining import progress

FORWARD, BACKWARD, UPDATE = PHASES = "forward", "backward", "update"

_MOST_POSITIONS = 16
_MOST_KEPT_NODES = 20_000
_CALLS_TO_WAIT_FOR_ORIGINS = 256
_CLIPPING = torch.nn.utils.clip_grad.__file__
_BACKWARD_CODE = {function.__code__ for function in (torch.Tensor.backward, torch.autograd.grad)}
_BACKWARD_CODE.add(torch.autograd.backward.__code__)


class Origin(NamedTuple):
    """Where some nodes came from. A derivative has the operator and line of the call it differentiates."""

    phase: str
    operator: str
    filename: str
    lineno: int
    optimizer: str = ""  # the class whose `step` was running
    is_fused: bool = False  # the optimizer was recorded as one update, not operator by operator

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}: {self.what}"

    @property
    def what(self) -> str:
        if self.phase != BACKWARD:
            return self.operator
        return f"the gradient of {self.operator}" if self.operator else "backward"

    @property
    def label(self) -> str:
        """`what`, for where there is little room."""
        if self.phase == BACKWARD and self.operator:
            return f"{self.operator} backward"
        return f"{self.optimizer}.step" if self.optimizer else self.what


_UNTRACED_DERIVATIVE = Origin(BACKWARD, "", "<unknown>", 0)


class Origins:
    """The origin of each node of one graph."""

    def __init__(self) -> None:
        self.ends: list[int] = []  # the graph's length after each call
        self.calls: list[Origin] = []

    def of(self, node: int) -> Origin | None:
        at = bisect.bisect_right(self.ends, node)
        return self.calls[at] if at < len(self.calls) else None


class Run(NamedTuple):
    """A program about to run for the first time. Its memory is valid until the reply has returned."""

    nodes: list[ir.Node]
    memories: Mapping[int, Bytes]  # by INPUT and OUTPUT slot
    scalars: Mapping[int, float]
    delegates: Mapping[int, Delegate]
    storages: Sequence[tuple[torch.UntypedStorage, int]]  # by slot, each with the slot's address
    origins: Origins
    position: int  # among the graphs of its call, from 0
    program: _core.Program


# A verifier is called with every mode hidden. It may reply with a function, which is then called once the
# graph has run, with whether it ran to its end. What either raises is raised after the graph takes effect.
Reply = Callable[[bool], None]
Verifier = Callable[[Run], Reply | None]


class Notes(NamedTuple):
    """What is kept of a graph's circumstances: a program's `notes`, or one of `Observer.interpreted`."""

    origins: Origins
    position: int
    call: int
    nodes: list[ir.Node] | None  # only of a graph that has no code, and is not huge
    kernel_names: list[str]  # filled in when the profiler first asks


class Observer:
    def __init__(self) -> None:
        self.verifier: Verifier | None = None  # hears only of programs that have never run
        # The last two graphs that ran without code at each position, unless a program has come since.
        self.interpreted: dict[int, list[Notes]] = {}
        self.failed_build: Break | None = None  # the latest
        self._recent: dict[int, Origins] = {}  # by epoch, since backward may follow a break

    def origin(self, function: Any) -> Origin:
        frame = sys._getframe(1)
        if frame.f_code.co_filename == optimizers.__file__ and frame.f_code.co_name == "step":
            name = type(frame.f_locals["self"]).__name__
            return Origin(UPDATE, f"{name}.step", *reports.place_of(frame), name, is_fused=True)
        frames = list(reports.library_frames(frame))
        callers, place = [outer.f_code for outer in frames], reports.place_of(frames[-1])
        if function is None or not _BACKWARD_CODE.isdisjoint(callers):
            return Origin(BACKWARD, "", *place)
        if clipping := [x.co_name for x in callers if x.co_filename == _CLIPPING and "clip" in x.co_name]:
            return Origin(UPDATE, clipping[-1], *place)
        optimizer = "" if torch.is_grad_enabled() else _stepping_optimizer(frame)
        return Origin(UPDATE if optimizer else FORWARD, name_of(function), *place, optimizer)

    def _read(self, epoch: int, notes: Sequence[tuple[int, Origin | tuple[int, int]]]) -> Origins:
        """A derivative's note has the epoch of the call that it differentiates, and the length after it."""
        origins = self._recent[epoch] = Origins()
        for end, note in notes:
            if not isinstance(note, Origin):
                forward = self._recent[note[0]].of(note[1] - 1) if note[0] in self._recent else None
                note = forward._replace(phase=BACKWARD) if forward else _UNTRACED_DERIVATIVE
            origins.ends.append(end)
            origins.calls.append(note)
        if len(self._recent) > _MOST_POSITIONS:
            del self._recent[next(iter(self._recent))]
        return origins

    def running(
        self,
        step: _core.Step,
        program: _core.Program | None,
        is_new: bool,
        position: int,
        epoch: int,
        notes: Any,
        contents: Any,
    ) -> Reply | None:
        origins = self._read(epoch, notes)
        if contents is None:
            assert program
            if program.notes and not program.notes.origins.ends:
                program.notes = program.notes._replace(origins=origins)
                if all(other.notes.origins.ends for other in step._programs if other.notes):
                    step._calls_to_observe = 0
            return None
        (nodes, memories, scalars, delegates), storages = contents
        noted = Notes(origins, position, step._calls, None, [])
        if is_new and program:
            program.notes = noted
            self.interpreted.pop(position, None)
            if not notes:  # a warm step took another path, and may take it again
                step._calls_to_observe = _CALLS_TO_WAIT_FOR_ORIGINS
            progress.log_program(step, program)
        elif not program and position < _MOST_POSITIONS:
            noted = noted._replace(nodes=nodes if len(nodes) <= _MOST_KEPT_NODES else None)
            self.interpreted[position] = [*self.interpreted.get(position, [])[-1:], noted]
        if not (self.verifier and program and is_new):
            return None
        return self.verifier(Run(nodes, memories, scalars, delegates, storages, origins, position, program))


def _stepping_optimizer(frame: FrameType | None) -> str:
    """A closure also runs beneath `step`, but is written elsewhere."""
    files: set[str] = set()
    while frame:
        if frame.f_code.co_name == "step" and isinstance(owner := frame.f_locals.get("self"), Optimizer):
            return type(owner).__name__ if files <= {frame.f_code.co_filename} else ""
        if not frame.f_code.co_filename.startswith(reports.LIBRARIES):
            files.add(frame.f_code.co_filename)
        frame = frame.f_back
    return ""


def check_new_programs(step: _core.Step, verifier: Verifier) -> None:
    step._observer.verifier = verifier
    step._calls_to_observe = 2**31 - 1  # a fault must come with its line
