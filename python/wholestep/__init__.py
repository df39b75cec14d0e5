"""A compiler for whole PyTorch training steps."""

from typing import TYPE_CHECKING

import torch  # noqa: F401  (first, so that our code shares its OpenMP threads)

from wholestep import support, testing
from wholestep.explaining import Explanation, explain
from wholestep.records import Break, GraphBreakError, Stats, VerifyError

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

if TYPE_CHECKING or support.start():
    from wholestep.compiled import compile, stats
    from wholestep.exporting import export, load
else:
    from wholestep.support import compile, stats

    export = load = support.refuse
