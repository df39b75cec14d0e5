"""A compiler for whole PyTorch training steps."""

import sys
from typing import TYPE_CHECKING

__all__ = [
    "Break",
    "Explanation",
    "FoundStep",
    "GraphBreakError",
    "Stats",
    "VerifyError",
    "auto",
    "compile",
    "explain",
    "export",
    "load",
    "stats",
    "testing",
]

# `python -m wholestep run` only starts another Python, in which the script imports torch when it chooses.
if TYPE_CHECKING or sys.argv[:2] != ["-m", "run"] or not sys.orig_argv[-len(sys.argv)].endswith(__name__):
    import torch  # noqa: F401  (first, so that our code shares its OpenMP threads)

    from wholestep import startup, testing
    from wholestep.api_types import Break, FoundStep, GraphBreakError, Stats, VerifyError
    from wholestep.explaining import Explanation, explain
    from wholestep.finding.block import auto

    if TYPE_CHECKING or startup.start():
        from wholestep.compiled import compile, stats
        from wholestep.exporting import export, load
    else:
        from wholestep.startup import compile, stats

        export = load = startup.refuse
