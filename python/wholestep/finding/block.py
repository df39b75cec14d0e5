"""`auto`, and what it gives."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from wholestep import _core, startup
from wholestep.api_types import FoundStep

if TYPE_CHECKING:
    from wholestep.finding.finder import Finder
    from wholestep.finding.steps import Step

_local = threading.local()  # has this thread's `finder`, and its open `blocks`


class Steps:
    """The steps that have run in a block of `auto`. Iterating gives a `FoundStep` for each, as it is now."""

    def __init__(self) -> None:
        self._finder: Finder | None = None  # while it is open
        self._calls_before: dict[Step, int] = {}
        self._closed: list[Step] = []

    def __enter__(self) -> Steps:
        if self._finder:
            raise RuntimeError("this block is open already: call wholestep.auto() again")
        if startup.problem or os.environ.get("WHOLESTEP_DISABLE") == "1":
            return self
        from wholestep.finding import finder, sensors  # which an unsupported torch cannot import

        _core.end_iteration()
        if not getattr(_local, "blocks", 0):
            _local.finder, _local.blocks = finder.Finder(), 0
            sensors.add_thread()
            _core.set_finder(_local.finder)
        _local.blocks += 1
        self._finder = _local.finder
        self._calls_before = {step: step.compiled._calls for step in _local.finder.steps}
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._finder:
            return
        if getattr(_local, "finder", None) is not self._finder:
            raise RuntimeError("a block of wholestep.auto() must end on the thread that began it")
        from wholestep.finding import sensors

        try:
            _core.end_iteration()
        finally:
            self._closed, self._finder, self._calls_before = self._steps(), None, {}
            _local.blocks -= 1
            if not _local.blocks:
                _local.finder.forget_tensors()
                del _local.finder
                sensors.remove_thread()
                _core.set_finder(None)

    def _steps(self) -> list[Step]:
        found = self._finder.steps if self._finder else ()
        new = [step for step in found if step.compiled._calls > self._calls_before.get(step, 0)]
        return list(dict.fromkeys(self._closed + new))

    def __iter__(self) -> Iterator[FoundStep]:
        return (step.summary() for step in self._steps())

    def __len__(self) -> int:
        return len(self._steps())

    def __repr__(self) -> str:
        return f"<wholestep.auto: {'; '.join(map(str, self)) or 'no step found'}>"


def auto() -> Steps:
    """A context manager that finds the steps that repeat in its block, on this thread, and compiles them.

    `stats` and `explain` take what it gives.
    """
    return Steps()
