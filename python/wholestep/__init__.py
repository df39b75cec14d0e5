"""A compiler for whole PyTorch training steps."""

import torch  # noqa: F401  (first, so that our code shares its OpenMP threads)

from wholestep import host
from wholestep.compiled import compile, stats
from wholestep.records import Break, GraphBreakError, Stats, VerifyError

__all__ = ["Break", "GraphBreakError", "Stats", "VerifyError", "compile", "stats"]

host.install()
