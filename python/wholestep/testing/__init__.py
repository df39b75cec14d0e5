"""Regression tests of a compiled step against eager PyTorch."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from wholestep import startup

__all__ = ["Build", "assert_matches_eager"]

Build = Callable[[], tuple[Callable[..., Any], Callable[[], Sequence[Any]]]]


def assert_matches_eager(
    build: Build, *, steps: int = 10, rtol: float | None = None, atol: float | None = None
) -> None:
    """Runs a step eagerly and compiled, and raises AssertionError at the first step where they differ.

    `build()` makes the model and optimizer afresh and returns `(step, batch)`, where `step(*batch())` runs
    one iteration. It is called several times, each under the same seed. Results, parameters, gradients,
    buffers, optimizer state and generators are compared after each step.

    By default a float32 tensor may differ by 1e-4 of how much the step changed it. Giving `rtol` or `atol`
    allows `atol + rtol * abs(eager)` instead. Either way, an element that PyTorch's own rounding could move
    by more than the default, such as Adam's update from a zero gradient, may differ by that much.
    """
    __tracebackhide__ = True  # for pytest
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    if not all(given is None or given >= 0 for given in (rtol, atol)):
        raise ValueError("rtol and atol must not be negative")
    if startup.problem:
        return _warn(f"nothing was compared, because {startup.problem}")
    from wholestep.testing.comparison import Comparison  # which an unsupported torch cannot import

    comparison = Comparison(build, rtol, atol)
    for number in range(1, steps + 1):
        if message := comparison.take_step(is_last=number == steps):
            raise AssertionError(f"compiled and eager differ at step {number} of {steps}, in {message}")
        if number < steps and not comparison.realign():
            return _warn(
                f"only {number} of {steps} steps were compared, since rounding alone changes the step's path"
            )
    if reason := comparison.compiled.why_not_compiled():
        _warn(f"only eager was compared with itself: {reason}")


def _warn(doubt: str) -> None:
    warnings.warn(f"wholestep: {doubt}", RuntimeWarning, stacklevel=3)
