"""Steps an eager and a compiled replica side by side, and judges their differences."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

import torch

from wholestep import compiled
from wholestep.checking import rounding
from wholestep.testing import Build
from wholestep.testing.instance import Reading, Replica, Snapshot

_OTHERS_NAMED = 5


class Trial:
    def __init__(self, build: Build, rtol: float | None, atol: float | None) -> None:
        self.build, self.tolerance = build, rounding.Tolerance(rtol, atol)
        self.eager, self.compiled = Replica(build), Replica(build, compiled.compile)
        self.jittered: list[Replica] = []  # made only when a difference needs explaining
        self.steps_taken = 0
        self.is_repeatable = False  # as far as is known

    def take_step(self, is_last: bool) -> str | None:
        """Describes the differences that rounding does not explain, if there are any."""
        if is_last:
            self.compiled.insist_on_code()
        for replica in (self.eager, self.compiled, *self.jittered):
            replica.draw_batch()
        before = self.eager.snapshot()
        self.eager.advance()
        want = self.eager.snapshot()
        self.compiled.advance()
        got = self.compiled.snapshot()
        _refuse_shared_state(before, want, got)
        jittered = [_jitter(replica, run, want) for run, replica in enumerate(self.jittered)]
        while faults := dict(_differences(before, want, got, jittered, self.tolerance)):
            if not self.is_repeatable and (doubt := self._why_not_repeatable(before, want)):
                return f"{_describe(faults)}\n{doubt}"
            self.is_repeatable = True
            if len(jittered) == rounding.MOST_JITTERED_RUNS:
                return _describe(faults)
            self.jittered.append(self._catch_up())
            jittered.append(_jitter(self.jittered[-1], len(jittered), want))
        self.steps_taken += 1
        return None

    def realign(self) -> bool:
        self.jittered = [replica for replica in self.jittered if replica.follow(self.eager)]
        return self.compiled.follow(self.eager)

    def _catch_up(self) -> Replica:
        """Another eager replica, about to take the current step."""
        replica = Replica(self.build)
        for _ in range(self.steps_taken):
            replica.draw_batch()
            replica.advance()
        replica.draw_batch()
        return replica

    def _why_not_repeatable(self, before: Snapshot, want: Snapshot) -> str | None:
        """Jitter measures nothing unless eager, left alone, gives the same again."""
        try:
            control = self._catch_up()
        except Exception as error:
            return f"Rounding could not be ruled out, since another call of build() raised {error!r}."
        control.advance()
        for name, _ in _differences(before, want, control.snapshot(), [], rounding.Tolerance()):
            return (
                f"Two eager runs also differ, in {name}: build() must give the same step under the same seed."
            )
        return None


def _jitter(replica: Replica, run: int, unmoved: Snapshot) -> Snapshot:
    try:
        replica.advance(rounding.Jitter(run))
    except Exception:  # a value was pushed out of its domain, so this run excuses nothing
        return unmoved
    return replica.snapshot()


def _refuse_shared_state(before: Snapshot, want: Snapshot, got: Snapshot) -> None:
    for name, reading in want.items():
        if name in got and isinstance(reading.source, torch.Tensor) and reading.source is got[name].source:
            earlier = before.get(name, reading).values
            if not torch.equal(earlier.nan_to_num(), reading.values.nan_to_num()):
                raise ValueError(f"the step changes {name}, so each call of build() must make its own")


def _form(reading: Reading | None) -> str:
    return reading.form if reading else "absent"


def _differences(
    before: Snapshot, want: Snapshot, got: Snapshot, jittered: list[Snapshot], tolerance: rounding.Tolerance
) -> Iterator[tuple[str, str]]:
    compared = set()
    for name in want | got:
        ours, theirs = got.get(name), want.get(name)
        if any(_form(other.get(name)) != _form(theirs) for other in jittered):
            continue
        if not ours or not theirs or ours.form != theirs.form:
            yield name, f"it is {_form(ours)} when compiled, and {_form(theirs)} in eager"
            continue
        if (id(ours), id(theirs)) in compared:  # under another name
            continue
        compared.add((id(ours), id(theirs)))
        # A gradient or a result is made anew, so its earlier value says nothing of its scale.
        earlier = before.get(name) if not name.endswith(".grad") else None
        start = earlier.values if earlier and earlier.form == theirs.form else None
        others = [other[name].values.to(theirs.values.dtype) for other in jittered]
        values = ours.values.to(theirs.values.dtype)
        if found := rounding.difference(theirs.values, values, start, others, tolerance):
            yield name, "its state differs" if theirs.form == "a generator" else found


def _describe(faults: dict[str, str]) -> str:
    (name, detail), *others = faults.items()
    if others:
        rest = len(others) - _OTHERS_NAMED
        detail += f"\nalso different: {', '.join(name for name, _ in others[:_OTHERS_NAMED])}"
        detail += f" and {rest} more" if rest > 0 else ""
    return f"{name}\n{textwrap.indent(detail, '  ')}"
