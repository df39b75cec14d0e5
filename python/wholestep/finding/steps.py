"""The steps that have been found, each with the compiled function that keeps its programs and plans."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any

from wholestep import _core, compiled
from wholestep import torch_internals as internals
from wholestep.api_types import FoundStep
from wholestep.finding.bounds import Shape

TIMED_CALLS = 3  # run eagerly first, to tell what the step gains


def _stand_in() -> None:
    """For the function that a training step does not have."""


class Step:
    def __init__(self, function: Callable[..., Any], kind: str, filename: str, lineno: int) -> None:
        self.kind, self.filename, self.lineno = kind, filename, lineno
        self.compiled = compiled.CompiledFunction(function)
        self.compiled.__qualname__ = f"the {kind} at {filename}:{lineno}"
        self.compiled._place = filename, lineno

    def seconds(self) -> tuple[float, float]:
        """Of a call, eagerly and warm. Each is 0 if it is not known."""
        raise NotImplementedError

    def summary(self) -> FoundStep:
        eager, warm = self.seconds()
        gain = eager / warm if eager and warm else None
        return FoundStep(self.kind, self.filename, self.lineno, gain, compiled.stats_of(self.compiled))


class TrainingStep(Step):
    def __init__(self, shape: Shape) -> None:
        caller = shape.callers[-1]
        kind = "training step" if shape.has_optimizer else "gradient step"
        super().__init__(_stand_in, kind, caller.code.co_filename, caller.line)
        self.compiled._replays_whole = False
        self.bounds = _core.Bounds()
        self.bounds.step, self.bounds.calls_to_time = self.compiled, TIMED_CALLS
        self.bounds.begin_caller, self.bounds.begin_callee = caller.code, shape.begin_callee
        self.bounds.line = caller.line

    def reshape(self, shape: Shape) -> None:
        bounds = self.bounds
        bounds.end_caller, bounds.end_callee, bounds.endings = (
            shape.end_caller,
            shape.end_callee,
            shape.endings,
        )
        bounds.ends_with_call = shape.ends_with_call and isinstance(shape.begin_callee, CodeType)
        bounds.backwards, bounds.calls, bounds.late_calls = len(shape.places), shape.calls, shape.late_calls
        bounds.parameter, bounds.misses = shape.parameter, 0

    def seconds(self) -> tuple[float, float]:
        bounds = self.bounds
        if self.compiled._prefers_eager and bounds.eager_calls > bounds.compiled_calls:
            return 0, 0
        return bounds.eager_seconds / max(bounds.eager_calls, 1), bounds.compiled_seconds / max(
            bounds.compiled_calls, 1
        )


class ForwardStep(Step):
    """A module's call without gradients, which is a compiled function like any other."""

    def __init__(self, filename: str, lineno: int, eager_seconds: float) -> None:
        super().__init__(internals.call_module, "forward pass", filename, lineno)
        self._eager_seconds = eager_seconds

    def seconds(self) -> tuple[float, float]:
        step = self.compiled
        return (
            step._eager_seconds or self._eager_seconds,
            step._call_seconds if step._compiles and not step._prefers_eager else 0,
        )
