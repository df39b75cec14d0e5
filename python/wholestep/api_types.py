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
    """The last three are attributes, but not items of the tuple. A `Break` serves for a name at a line."""

    regions: tuple[Break, ...] = ()  # the calls inside the latest call whose Python was skipped
    refusals: tuple[Break, ...] = ()  # why the step, or a call inside it, does not replay; each cause once
    steps: tuple["FoundStep", ...] = ()  # for a block of `auto`, whose other figures are the sums of theirs

    def __repr__(self) -> str:
        steps = f", steps={self.steps}" * bool(self.steps)
        return f"{super().__repr__()[:-1]}, regions={self.regions}, refusals={self.refusals}{steps})"


class FoundStep(NamedTuple):
    """A step that `auto` found, at the line where it begins."""

    kind: str  # "training step", "gradient step" if it has no optimizer, or "forward pass"
    filename: str
    lineno: int
    gain: (
        float | None
    )  # eager's time over a warm call's. None if it has not been timed, or has gone back to eager
    stats: Stats

    @property
    def verdict(self) -> str:
        return f"{self.gain:.1f}x eager's speed" if self.gain else "no gain measured"

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}: {self.kind}, {self.stats.calls:,} calls, {self.verdict}"


class GraphBreakError(RuntimeError):
    """A step compiled with `fullgraph=True` cannot be one graph."""


class VerifyError(AssertionError):
    """With `WHOLESTEP_VERIFY=1`, compiled code gave other values than PyTorch."""
