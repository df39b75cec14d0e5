"""`explain`: what became of a compiled step, as text and as a page."""

from __future__ import annotations

import os
from pathlib import Path

from wholestep import startup
from wholestep.explaining.page import write_page
from wholestep.explaining.report import Report
from wholestep.explaining.text import write_text


class Explanation(str):
    """The text of an explanation. It describes the step as it was when `explain` was called."""

    _report: Report

    @classmethod
    def of(cls, report: Report) -> Explanation:
        explanation = cls(write_text(report))
        explanation._report = report
        return explanation

    def __repr__(self) -> str:
        return str(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained HTML page, with a picture of each graph's kernels and its code."""
        Path(path).expanduser().write_text(write_page(self._report), encoding="utf-8")


def explain(compiled: object) -> Explanation:
    """Describes a compiled step's graphs, breaks, delegated operators, recompiles, optimizers and memory.

    Given a block of `auto`, it does so for each step that was found.
    It runs nothing, so call the step a few times first.
    """
    if startup.problem:
        return Explanation.of(Report("every step runs eagerly", [("Cause", startup.problem)], {}, []))
    from wholestep.explaining.gathering import gather  # which an unsupported torch cannot import

    return Explanation.of(gather(compiled))
