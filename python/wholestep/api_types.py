"""The records and errors of the public API. They need nothing of torch."""

from typing import NamedTuple


class Break(NamedTuple):
    """Why the graph had to run before the step was over, and the user's line that caused it."""

    reason: str
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}: {self.reason}"


class _Figures(NamedTuple):
    calls: int
    replays: int  # calls that skipped the step's Python
    compiles: int  # graphs given native code, from the compiler or from the cache
    graphs: int  # run by the latest call, as for the rest
    breaks: tuple[Break, ...]
    delegated: tuple[str, ...]  # operators that have no native form


class Stats(_Figures):
    """The last two are attributes, but not items of the tuple. A `Break` serves for a name at a line."""

    regions: tuple[Break, ...] = ()  # the calls inside the latest call whose Python was skipped
    refusals: tuple[Break, ...] = ()  # why the step, or a call inside it, does not replay; each cause once

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, regions={self.regions}, refusals={self.refusals})"


class GraphBreakError(RuntimeError):
    """A step compiled with `fullgraph=True` cannot be one graph."""


class VerifyError(AssertionError):
    """With `WHOLESTEP_VERIFY=1`, compiled code gave other values than PyTorch."""
