"""What wholestep tells its user about a step: breaks, figures and warnings."""

import functools
import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.distributions import constraints

from wholestep import ir
from wholestep.api_types import Break, GraphBreakError
from wholestep.capture import reasons
from wholestep.capture.calls import name_of

TORCH = os.path.dirname(torch.__file__) + os.sep
LIBRARIES = (TORCH, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_DISTRIBUTIONS = TORCH + "distributions" + os.sep


with torch.inference_mode(False):
    VALID = torch.tensor(True, device="cpu")  # our answer to torch.distributions, whose check the graph makes


def locate(reason: int | str, function: Any = None, cause: str = "") -> Break:
    """At the user's line. `reason` is a `Reason`, or a text in which {} stands for the function's name."""
    return _break_at(reason, name_of(function), cause, *place_of(sys._getframe(1)))


@functools.lru_cache(maxsize=1024)  # a warm step breaks in the same places on each call
def _break_at(reason: int | str, name: str, cause: str, filename: str, lineno: int) -> Break:
    text = reason.format(name) if isinstance(reason, str) else reasons.text_of(reason, name, cause)
    return Break(text, filename, lineno)


def library_frames(frame: FrameType) -> Iterator[FrameType]:
    """This frame and its callers, up to and including the first that is the user's."""
    yield frame
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        yield (frame := frame.f_back)


def place_of(frame: FrameType) -> tuple[str, int]:
    """The user's file and line behind a frame."""
    while frame.f_code.co_filename.startswith(LIBRARIES) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def refuse(found: Break) -> NoReturn:
    raise GraphBreakError(f"{found}. With fullgraph=True, the step must be one graph.")


def warn(found: Break) -> None:
    warnings.warn_explicit(f"wholestep: {found.reason}", RuntimeWarning, found.filename, found.lineno)


def note_fallback(step: Any, found: Break) -> None:
    """A step is about to run eagerly. Its user is warned once for each reason."""
    if step._fullgraph:
        refuse(found)
    if found.reason not in step._warned and not step._place:
        step._warned.add(found.reason)
        warn(found)


_EARLY_TESTS = [
    type(x).check.__code__ for x in (constraints.positive_definite, constraints.positive_semidefinite)
]


def validation_failure(is_truth: bool) -> ir.Failure | None:
    """What torch.distributions would raise, if it is the caller and is validating its arguments.

    A matrix constraint that fails an early test, as of symmetry, only returns that test's result.
    """
    frame = sys._getframe(1)
    if frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES[1]):  # export's mode lies between
        frame = frame.f_back
    if is_truth:
        if frame.f_code not in _EARLY_TESTS:
            return None
        while frame.f_back and frame.f_code.co_filename == constraints.__file__:
            frame = frame.f_back
    if not frame.f_code.co_filename.startswith(_DISTRIBUTIONS + "distribution.py"):
        return None
    if "self" not in frame.f_locals and frame.f_back:  # newer versions ask through a helper
        frame = frame.f_back
    names = frame.f_locals
    what = f"parameter {names['param']}" if "param" in names else "value argument"
    owner = type(names.get("self")).__name__
    return ir.Failure(ValueError, f"Expected the {what} of {owner} to satisfy its constraint")


_told: set[str] = set()


def report_build(step: Any, lacks_compiler: bool, message: bytes) -> None:
    found = locate("")._replace(
        reason=f"PyTorch will run this step, because it cannot be compiled: {os.fsdecode(message)}"
    )
    step._observer.failed_build = found
    problem = "no C compiler" if lacks_compiler else "a failed build"
    if problem not in _told:
        _told.add(problem)
        warn(found)
