"""A compiler for whole PyTorch training steps."""

import torch  # noqa: F401  (first, so that our code shares its OpenMP threads)

from wholestep import host
from wholestep.compiled import compile, stats
from wholestep.reports import Break, GraphBreakError, Stats

__all__ = ["Break", "GraphBreakError", "Stats", "compile", "stats"]

host.install()
