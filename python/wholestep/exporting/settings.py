"""Finds which of a graph's numbers are *settings*, an optimizer's hyperparameters, by trying other values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from wholestep.backends.interpreter import needed_by
from wholestep.exporting import trees
from wholestep.exporting.dry_run import DryRun
from wholestep.exporting.regions import bytes_of
from wholestep.torch_internals import storage_id

_LARGEST_LITERAL = 1024

Uses = dict[int, tuple[str, int]]  # for a SCALAR slot, a hyperparameter's name and a sign


class Setting(NamedTuple):
    optimizer: str
    group_number: int
    group: dict[str, Any]
    key: str
    position: int | None  # in a tuple, such as `betas`
    value: Any

    def put(self, value: object) -> None:
        if self.position is not None:
            old = self.group[self.key]
            value = type(old)([*old[: self.position], value, *old[self.position + 1 :]])
        self.group[self.key] = value


def settings_of(name: str, optimizer: Optimizer) -> Iterator[tuple[str, Setting]]:
    for number, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            is_several = type(value) in (tuple, list) and key != "params"
            for position, item in enumerate(value) if is_several else [(None, value)]:
                if type(trees.plain(item)) in (int, float) or (
                    isinstance(item, Tensor) and item.numel() == 1
                ):
                    ending = "" if position is None else f".{position}"
                    yield (
                        f"{name}.param_groups.{number}.{key}{ending}",
                        Setting(name, number, group, key, position, item),
                    )


def find_uses(
    settings: Mapping[str, Setting],
    calls: Sequence[DryRun],
    dry_runs_after: Callable[[Callable[[], None]], Sequence[DryRun]],
) -> tuple[set[str], list[Uses]]:
    """The settings that reach the graphs only as themselves or negated, and where they do in each call.

    `dry_runs_after(change)` makes the same calls again, after `change()`.
    """
    # A zero decay or momentum leaves its arithmetic out of the graph.
    names = [
        name for name, x in settings.items() if not isinstance(x.value, Tensor) and (x.value or x.key == "lr")
    ]
    probes = {name: (settings[name].value or 1e-3) * (1 - at / 1048573) for at, name in enumerate(names, 1)}
    found: set[str] = set()
    uses: list[Uses] = [{} for _ in calls]

    def attempt(tried: list[str]) -> bool:
        def change() -> None:
            for name in tried:
                settings[name].put(probes[name])

        try:
            probed = dry_runs_after(change)
        except Exception:  # the step accepts no other value, or only an int
            return False
        meanings = {sign * probes[name]: (name, sign) for name in tried for sign in (1, -1)}
        if any(
            not _differs_only_by(meanings, call, other) for call, other in zip(calls, probed, strict=True)
        ):
            return False
        for call, other in zip(uses, probed, strict=True):
            call |= {slot: meanings[number] for slot, number in other.scalars.items() if number in meanings}
        found.update(tried)
        return True

    if names and not attempt(names):
        for key in dict.fromkeys(settings[name].key for name in names):
            attempt([name for name in names if settings[name].key == key])
    return found, uses


def _differs_only_by(probes: Mapping[float, object], call: DryRun, other: DryRun) -> bool:
    return (
        call.nodes == other.nodes
        and all(x in probes or repr(x) == repr(call.scalars[slot]) for slot, x in other.scalars.items())
        and _literals(call) == _literals(other)
    )


def _literals(call: DryRun) -> list[memoryview]:
    """The bytes of the small inputs. They show a setting that is built in by `torch.tensor(lr)`."""
    roots = (id for id, node in enumerate(call.nodes) if node[0] in ("check", "output"))
    read = (call.nodes[id] for id in needed_by(call.nodes, roots))
    inputs = (call.windows[attrs[0]] for op, *_, attrs in read if op == "input")
    return [bytes_of(x) for x in inputs if x.numel() <= _LARGEST_LITERAL and storage_id(x) not in call.stale]
