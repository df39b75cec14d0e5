"""A compiler for whole PyTorch training steps."""

from typing import TYPE_CHECKING

import torch  # noqa: F401  (first, so that our code shares its OpenMP threads)

from wholestep import startup, testing
from wholestep.api_types import Break, GraphBreakError, Stats, VerifyError
from wholestep.explaining import Explanation, explain

__all__ = [
    "Break",
    "Explanation",
    "GraphBreakError",
    "Stats",
    "VerifyError",
    "compile",
    "explain",
    "export",
    "load",
    "stats",
    "testing",
]

if TYPE_CHECKING or startup.start():
    from wholestep.compiled import compile, stats
    from wholestep.exporting import export, load
else:
    from wholestep.startup import compile, stats

    export = load = startup.refuse
