"""Checks that includes point down the layers of src, and that no circle of them is large.

A module is a .c file with its header. docs/architecture.md draws the layers.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom. A folder may include itself and those on earlier rows. The longest matching name counts.
LAYERS = (
    "support",
    "ir",
    "autograd optim sizes",
    "passes/graph",
    "passes/schedule",
    "passes",
    "kernels",
    "runtime",
    "export",
    "capture/torch",
    "capture/session",
    "capture/execute capture/tape",
    "capture/flush",
    "capture/record",
    "replay/host replay/cpython",
    "replay/plan",
    "replay/watch",
    "replay",
    "replay/regions",
    "module",
)
HEIGHTS = {name: height for height, row in enumerate(LAYERS) for name in row.split()}
FIRST_WITH_PYTHON = "capture/torch"
LARGEST_CIRCLE = 4


def layer_of(module: str) -> str | None:
    return max((name for name in HEIGHTS if f"{module}/".startswith(f"{name}/")), key=len, default=None)


def reachable(start: str, edges: dict[str, set[str]]) -> set[str]:
    found, waiting = {start}, [start]
    while waiting:
        new = edges.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found


def faults(root: Path) -> Iterator[str]:
    edges: dict[str, set[str]] = {}
    for path in sorted(root.rglob("*.[ch]")):
        module, text = path.relative_to(root).with_suffix("").as_posix(), path.read_text()
        if (layer := layer_of(module)) is None:
            yield f"{path}: is in no layer"
            continue
        if "#include <Python.h>" in text and HEIGHTS[layer] < HEIGHTS[FIRST_WITH_PYTHON]:
            yield f"{path}: includes Python.h beneath {FIRST_WITH_PYTHON}"
        for included in re.findall(r'^#include "(.+)\.h"', text, re.MULTILINE):
            edges.setdefault(module, set()).add(included)
            if (other := layer_of(included)) and other != layer and HEIGHTS[other] >= HEIGHTS[layer]:
                yield f"{path}: includes {included}.h, but {other} is not beneath {layer}"
    reach = {module: reachable(module, edges) for module in edges}
    circles = {tuple(sorted(x for x in reach[module] if module in reach.get(x, ()))) for module in edges}
    for circle in sorted(circles):
        if len(circle) > LARGEST_CIRCLE:
            yield f"{len(circle)} modules include each other: {', '.join(circle)}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)
