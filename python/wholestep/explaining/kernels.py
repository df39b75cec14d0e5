"""A program's kernels, named for the user's operators, as `explain` and torch.profiler show them."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from wholestep import _core, ir
from wholestep.explaining.observing import FORWARD, Origin, Origins
from wholestep.torch_internals import profiler_range

_NAMED_OPERATORS = 3
# Loops share these, so they say nothing about what one is for.
_INCIDENTAL = frozenset({"input", "scalar", "const", "output"})


class Loop(NamedTuple):
    """One loop nest of src/passes/schedule/schedule.h."""

    kind: str
    engine: str  # generated code, a library, or PyTorch
    sizes: tuple[int, ...]
    fusions: list[str]
    origins: list[Origin]  # in program order
    phase: str  # of most of its nodes
    seconds: float  # its share of the kernel's

    @property
    def name(self) -> str:
        return summarise(self.origins) or self.kind

    @property
    def multiplies(self) -> bool:
        return self.kind in ("product", "library", "sliding", "recurrent", "routine")


class Kernel(NamedTuple):
    loops: list[Loop]
    tiles: int
    is_parallel: bool
    seconds: float  # the least that a timed run took

    @property
    def name(self) -> str:
        largest_first = sorted(self.loops, key=lambda loop: -math.prod(loop.sizes))
        return summarise(origin for loop in largest_first for origin in loop.origins) or self.loops[0].kind

    def seconds_in(self, phase: str) -> float:
        return sum(loop.seconds for loop in self.loops if loop.phase == phase)


class Schedule(NamedTuple):
    kernels: list[Kernel]
    work_bytes: int
    source: str

    @property
    def loops(self) -> list[Loop]:
        return [loop for kernel in self.kernels for loop in kernel.loops]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def seconds_in(self, phase: str) -> float:
        return sum(kernel.seconds_in(phase) for kernel in self.kernels)


def summarise(origins: Iterable[Origin]) -> str:
    names = list(dict.fromkeys(origin.label for origin in origins))
    rest = len(names) - _NAMED_OPERATORS
    return ", ".join(names[:_NAMED_OPERATORS]) + (f" and {rest} more" if rest > 0 else "")


def schedule_of(program: _core.Program) -> Schedule | None:
    """None if the program could not be built."""
    if (described := _core.describe_schedule(program, torch.get_num_threads())) is None:
        return None
    kernels, nodes, renamed, work_bytes, source = described
    origins = _simplified_origins(program.notes.origins if program.notes else Origins(), nodes, renamed)

    def loop(
        scale: float,
        kind: str,
        engine: str,
        sizes: tuple[int, ...],
        fusions: list[str],
        ids: list[int],
        seconds: float,
    ) -> Loop:
        telling = [id for id in sorted(ids) if nodes[id][0] not in _INCIDENTAL] or ids
        found = [origin for id in telling if (origin := origins[id])]
        phases = collections.Counter(origin.phase for origin in found).most_common(1)
        phase = phases[0][0] if phases else FORWARD
        return Loop(kind, engine, sizes, fusions, list(dict.fromkeys(found)), phase, seconds * scale)

    def kernel(nests: list[Any], tiles: int, is_parallel: bool, seconds: float) -> Kernel:
        timed = sum(nest[-1] for nest in nests)
        scale = timed and seconds / timed  # only the first thread times its loops
        loops = [loop(scale, *nest) for nest in nests]
        return Kernel(loops, tiles, is_parallel, seconds)

    return Schedule([kernel(*fields) for fields in kernels], work_bytes, source)


def _simplified_origins(origins: Origins, nodes: list[ir.Node], renamed: list[int]) -> list[Origin | None]:
    """A node that simplifying made, or that stores a result, takes the origin of a neighbour."""
    found: list[Origin | None] = [None] * len(nodes)
    for original, id in enumerate(renamed):
        if id >= 0 and found[id] is None:
            found[id] = origins.of(original)
    for id in reversed(range(len(nodes))):
        for operand in nodes[id][3]:
            found[operand] = found[operand] or found[id]
    for id, node in enumerate(nodes):
        if found[id] is None and node[3]:
            found[id] = found[node[3][0]]
    return found


def profiler_ranges(program: _core.Program) -> Callable[[int], None]:
    """A function that ends the open range, and begins that of a kernel unless its number is negative."""
    assert program.notes
    names = program.notes.kernel_names
    if not names and (schedule := schedule_of(program)):
        names += (f"wholestep::kernel {n}: {kernel.name}" for n, kernel in enumerate(schedule.kernels, 1))
    open_range = contextlib.ExitStack()

    def enter(kernel: int) -> None:
        open_range.close()
        if kernel >= 0:
            open_range.enter_context(profiler_range(names[kernel]))

    return enter
