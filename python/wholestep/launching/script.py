"""The block of `auto` around a script, from its import of torch to its exit."""

import os
import sys
import threading

from wholestep import startup
from wholestep.explaining import explain
from wholestep.explaining.report import counted, printable
from wholestep.finding.block import Steps

_STEPS_NAMED = 3


def summary(steps: Steps) -> str:
    if not (found := sorted(steps, key=lambda step: -step.stats.calls)):
        return "found no step that repeats"
    graphs = sum(step.stats.compiles for step in found)
    seconds = sum(step.compiled._compile_seconds for step in steps._steps())
    named = [
        f"{step.kind} at {os.path.basename(step.filename)}:{step.lineno}, {step.verdict}" for step in found
    ]
    more = [f"and {len(named) - _STEPS_NAMED} more"] * (len(named) > _STEPS_NAMED)
    return f"compiled {counted(graphs, 'graph')} in {seconds:.1f} s: {'; '.join(named[:_STEPS_NAMED] + more)}"


class Script:
    def __init__(self, page: str | None) -> None:
        self._page, self._steps = page, Steps()
        startup.start()  # which `import wholestep` has yet to do, if that is what imported torch
        if threading.current_thread() is threading.main_thread():
            self._steps.__enter__()

    def finish(self) -> None:
        self._steps.__exit__()
        if os.environ.get("RANK", "0") != "0":
            return
        if self._page:
            explain(self._steps).save(self._page)
        if sys.stderr and not sys.stderr.closed and sys.stderr.isatty():
            print(f"wholestep: {printable(summary(self._steps))}", file=sys.stderr)
