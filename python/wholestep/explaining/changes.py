"""Says why a step needed another graph, by comparing it with those that came before."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from wholestep import _core, ir

if TYPE_CHECKING:
    from wholestep.explaining.observing import Notes, Origin, Origins


class Change(NamedTuple):
    cause: str
    advice: str
    origin: Origin | None

    def __str__(self) -> str:
        return f"{self.origin.filename}:{self.origin.lineno}: {self.cause}" if self.origin else self.cause


class Version(NamedTuple):
    """One of the graphs that a step has made."""

    notes: Notes
    nodes: list[ir.Node] | None  # None if they were too many to keep
    program: _core.Program | None


def versions_of(step: _core.Step) -> list[Version]:
    """Oldest first."""
    found = [Version(x.notes, _core.nodes_of(x), x) for x in step._programs if x.notes]
    found += (Version(x, x.nodes, None) for latest in step._observer.interpreted.values() for x in latest)
    return sorted(found, key=lambda version: (version.notes.call, version.notes.position))


def change_in(version: Version, versions: Iterable[Version]) -> Change | None:
    """How it differs from the most alike of the earlier graphs in its position, if there are any."""
    new, notes = version.nodes, version.notes
    earlier = [
        (_common_length(old.nodes, new), old.notes.call, old.nodes, old.notes.origins)
        for old in versions
        if new and old.nodes and old.notes.position == notes.position and old.notes.call < notes.call
    ]
    if not new or not earlier:
        return None
    at, _, old, old_origins = max(earlier, key=lambda found: found[:2])
    if old == new:
        return None
    return _describe(old, new, _first_reshaped(old, new) or at, old_origins, notes.origins)


def _first_reshaped(old: list[ir.Node], new: list[ir.Node]) -> int | None:
    """The first input whose shape or dtype changed. It explains earlier changes, as of a mean's divisor."""
    for at, (was, now) in enumerate(zip(old, new, strict=False)):
        if was[0] != now[0]:
            break
        if was[0] == "input" and was[1:3] != now[1:3]:
            return at
    return None


def _common_length(old: list[ir.Node], new: list[ir.Node]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(old), len(new)))


def _form(node: ir.Node) -> str:
    return f"{str(ir.TORCH_DTYPES[node[1]]).removeprefix('torch.')}{list(node[2])}"


def _describe(
    old: list[ir.Node], new: list[ir.Node], at: int, old_origins: Origins, origins: Origins
) -> Change:
    before, after = old_origins.of(at), origins.of(at)
    was, now = (nodes[at] if at < len(nodes) and nodes[at][0] != "output" else None for nodes in (old, new))
    origin = after or before
    if not was and not now:
        return _describe_outputs(old, new, old_origins, origins)
    if not was or not now or (before and after and before != after):
        went = f"went on to {after.what}" if now and after else "took another path" if now else "ended"
        had = f", where it had gone on to {before.what} (line {before.lineno})" if was and before else ""
        return Change(
            f"the step {went}{had if was else ', where it had ended'}",
            "Each path through the step's Python has a graph of its own. A few cost only their compile time.",
            origin,
        )
    user = origin.what if origin else "an operator"
    if was[0] == now[0] and was[1:3] != now[1:3]:
        return Change(
            f"{user} {'was given' if now[0] == 'input' else 'made'} {_form(now)}, where it had {_form(was)}",
            "Each dtype and the first shapes have their own code. On the CPU, one program serves the rest.",
            origin,
        )
    if was[0] == now[0] == "input":
        return Change(
            f"{user} was given strides {list(now[4][1:])}, where it had {list(was[4][1:])}",
            "Code is specialised on strides. Call contiguous() on the batch before the step.",
            origin,
        )
    if was[:4] == now[:4]:
        return Change(
            f"an index, dimension or constant of {user} changed",
            "On the CPU, one program soon serves every index. Any other number is part of the graph.",
            origin,
        )
    return Change(
        f"{user} did other work, because an option, a mode or the presence of a gradient or state changed",
        "This is usual for the first step, train() and eval(), and gradient accumulation.",
        origin,
    )


def _describe_outputs(
    old: list[ir.Node], new: list[ir.Node], old_origins: Origins, origins: Origins
) -> Change:
    was, now = (collections.Counter(x[3][0] for x in nodes if x[0] == "output") for nodes in (old, new))
    for value in [*(now - was), *(was - now)]:
        origin = origins.of(value) or old_origins.of(value)
        return Change(
            f"the result of {origin.what if origin else 'an operator'} "
            f"{'now outlives' if now[value] > was[value] else 'no longer outlives'} the graph",
            "What Python can still reach is stored. Keep the same tensors on every call.",
            origin,
        )
    return Change(
        "a result goes to other memory",
        "Tensors that share memory on some calls only need another graph.",
        None,
    )
