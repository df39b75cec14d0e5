"""Starts wholestep, or stands in for it on a torch whose internals are not those that it knows."""

import functools
import importlib
import warnings
from typing import Any, NoReturn

import torch

from wholestep.api_types import Break, Stats

_KNOWN_TORCH = (2, 11), (2, 17)  # from, and before

UNKNOWN_PYTHON = "this Python is not one of 3.11 to 3.15 with the GIL, whose frames wholestep can follow"
LOST_WITHOUT_PYTHON = "no step is replayed, which loses most of a small step's gain, and `auto` finds no step"

problem: str | None = None  # why every step runs eagerly


@functools.cache
def start() -> bool:
    global problem
    if not importlib.import_module("wholestep._core").KNOWS_PYTHON:
        warnings.warn(f"wholestep: {UNKNOWN_PYTHON}; {LOST_WITHOUT_PYTHON}", RuntimeWarning, stacklevel=3)
    is_known = _KNOWN_TORCH[0] <= tuple(map(int, torch.__version__.split(".")[:2])) < _KNOWN_TORCH[1]
    fault_is_ours = False
    try:
        importlib.import_module("wholestep.torch_internals")
        fault_is_ours = is_known
        host = importlib.import_module("wholestep.seam")
        fault_is_ours = False
        host.install()
        if not is_known:
            importlib.import_module("wholestep.checking.selftest").run(natively=False)
    except Exception as error:
        if fault_is_ours:
            raise
        problem = f"torch {torch.__version__} is not supported ({type(error).__name__}: {error})"
        warnings.warn(
            f"wholestep: every step will run eagerly, because {problem}", RuntimeWarning, stacklevel=3
        )
    return problem is None


def compile(function: Any = None, /, *, fullgraph: bool = False) -> Any:
    return compile if function is None else function


def stats(compiled: object) -> Stats:
    return Stats(0, 0, 0, 0, (Break(f"the step runs eagerly, because {problem}", "<unknown>", 0),), ())


def refuse(*args: object, **kwargs: object) -> NoReturn:
    """For what has no eager form."""
    raise RuntimeError(f"wholestep cannot do this, because {problem}")
