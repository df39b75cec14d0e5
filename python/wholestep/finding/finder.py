"""Decides which loops are worth a step. src/module/finding/finder.h says when the core calls a `Finder`."""

from __future__ import annotations

import dataclasses
import functools
import sys
import time
from types import CodeType, FrameType

from torch import nn

from wholestep import _core, compiled
from wholestep import torch_internals as internals
from wholestep.capture import reports
from wholestep.finding.bounds import Shape
from wholestep.finding.events import Place, frames_from, place_of
from wholestep.finding.steps import ForwardStep, Step, TrainingStep
from wholestep.finding.survey import Survey

# The first few steps are taken on trust. Others must have run for about as long as compiling takes.
TURNS_ON_TRUST, FORWARDS_ON_TRUST = 5, 24
_TRUSTED_STEPS, _SMALL_MODULE = 4, 48
_EARNING_SECONDS, _SECONDS_A_SUBMODULE = 0.5, 0.03
_EARNING_TURNS = 64  # where no choice may depend on a clock
_MOST_MISSES = 3
_MOST_STEPS, _MOST_PLACES = 64, 4096


@dataclasses.dataclass
class _Loop:
    """What is known of a place that calls backward, or a module."""

    turns: int = 0
    seconds: float = 0
    latest: float = 0  # the time of a backward pass, or the training iterations before a module's call
    shortest: float = float("inf")  # of the times between backward passes
    streak: int = 0
    submodules: int = 0
    next_survey: int = 0
    step: TrainingStep | None = None


class Finder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.forwards: dict[int, compiled.CompiledFunction | None] = {}  # None for those that stay eager
        self._loops: dict[Place | int, _Loop] = {}
        self._beginnings: dict[object, TrainingStep] = {}
        self._leads: dict[int, CodeType] = {}  # by address
        self._backwards = 0

    def _loop_at(self, place: Place | int) -> _Loop:
        if place not in self._loops and len(self._loops) == _MOST_PLACES:
            self._loops.clear()
        return self._loops.get(place) or self._loops.setdefault(place, _Loop())

    def _has_earned(self, loop: _Loop, seconds: float) -> bool:
        return loop.turns >= _EARNING_TURNS if compiled.must_be_reproducible() else loop.seconds >= seconds

    def note_backward(self) -> None:
        """After an eager one that is no part of an iteration."""
        frame, now = sys._getframe(1), time.perf_counter()
        loop = self._loop_at(place_of(frame))
        self._backwards += 1
        loop.shortest = min(loop.shortest, now - loop.latest)
        loop.turns, loop.latest = loop.turns + 1, now
        loop.seconds = loop.shortest * (loop.turns - 1)
        if loop.step and loop.step.bounds.misses < _MOST_MISSES:
            self._await(loop.step, frame)
        elif loop.turns >= max(loop.next_survey, TURNS_ON_TRUST) and self._may_survey(loop):
            loop.next_survey = 2 * loop.turns
            Survey(frame, loop.shortest, functools.partial(self._adopt, loop))

    def _may_survey(self, loop: _Loop) -> bool:
        is_due = len(self.steps) < _TRUSTED_STEPS or loop.step or self._has_earned(loop, _EARNING_SECONDS)
        return bool(is_due) and len(self.steps) < _MOST_STEPS and not compiled.has_obstacle()

    def _adopt(self, loop: _Loop, shape: Shape) -> None:
        caller = shape.callers[-1]
        beginning = id(caller.code), caller.line, shape.begin_callee
        if not (step := self._beginnings.get(beginning)):
            step = self._beginnings[beginning] = TrainingStep(shape)
            step.bounds.is_trusted = len(self.steps) < _TRUSTED_STEPS
            if not (compiled.must_be_reproducible() or step.compiled._interpret_only):
                step.bounds.earning_seconds = 2 * _EARNING_SECONDS
            self.steps.append(step)
        step.reshape(shape)
        for place in shape.places:
            self._loop_at(place).step = step
        loop.next_survey = 4 * loop.turns
        self._lead_to(step, [frame.code for frame in shape.callers])

    def _await(self, step: TrainingStep, frame: FrameType) -> None:
        """Its loop may have new callers."""
        codes = [outer.f_code for outer in frames_from(frame)]
        own = [at for at, code in enumerate(codes) if code is step.bounds.begin_caller]
        self._lead_to(step, codes[min(own, default=0) :])

    def _lead_to(self, step: TrainingStep, codes: list[CodeType]) -> None:
        codes = codes if len(self._leads) < _MOST_PLACES else []
        self._leads.update((id(code), code) for code in codes)
        _core.await_beginning(step.bounds, codes)

    def forget_tensors(self) -> None:
        for step in self._beginnings.values():
            step.bounds.parameter = None

    def note_forward(
        self, key: int, module: nn.Module, seconds: float, ran_backward: bool, iterations: int
    ) -> None:
        """After a call of a module without gradients, from outside any other."""
        loop, training = self._loop_at(key), iterations + self._backwards
        if len(self.forwards) == _MOST_PLACES:
            return
        if ran_backward or len(self.steps) == _MOST_STEPS or not (loop.turns or _is_model(module)):
            self.forwards[key] = None
            return
        loop.streak = loop.streak + 1 if loop.latest == training else 1
        loop.turns, loop.latest = loop.turns + 1, training
        loop.seconds += seconds * (loop.turns > 1)
        is_trusted = training and loop.streak >= FORWARDS_ON_TRUST and len(self.steps) < _TRUSTED_STEPS
        is_due = is_trusted or (loop.turns >= FORWARDS_ON_TRUST and self._has_earned(loop, _EARNING_SECONDS))
        if not is_due:
            return
        size = loop.submodules = loop.submodules or sum(1 for _ in nn.Module.modules(module))
        if (is_trusted and size <= _SMALL_MODULE) or self._has_earned(
            loop, _EARNING_SECONDS + size * _SECONDS_A_SUBMODULE
        ):
            step = ForwardStep(*reports.place_of(sys._getframe(1)), loop.seconds / max(loop.turns - 1, 1))
            self.steps.append(step)
            self.forwards[key] = step.compiled


def _is_model(module: object) -> bool:
    """A transform or a metric has no parameters."""
    is_plain = isinstance(module, nn.Module) and not internals.is_compiled_by_torch(module)
    return is_plain and next(nn.Module.parameters(module), None) is not None  # type: ignore[arg-type]
