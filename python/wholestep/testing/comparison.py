"""Runs an eager and a compiled instance of a step side by side, and judges their differences."""

import textwrap
from collections.abc import Iterator

import torch

from wholestep import compiled
from wholestep.checking import rounding
from wholestep.testing import Build
from wholestep.testing.instance import Instance, Sample, Samples

_OTHERS_NAMED = 5


class Comparison:
    def __init__(self, build: Build, rtol: float | None, atol: float | None) -> None:
        self.build, self.tolerance = build, rounding.Tolerance(rtol, atol)
        self.eager, self.compiled = Instance(build), Instance(build, compiled.compile)
        self.jittered: list[Instance] = []  # made only when a difference needs explaining
        self.steps_taken = 0
        self.is_repeatable = False  # as far as is known

    def take_step(self, is_last: bool) -> str | None:
        """Describes the differences that rounding does not explain, if there are any."""
        if is_last:
            self.compiled.force_compile()
        for instance in (self.eager, self.compiled, *self.jittered):
            instance.draw_batch()
        before = self.eager.sample()
        self.eager.advance()
        want = self.eager.sample()
        self.compiled.advance()
        got = self.compiled.sample()
        _refuse_shared_state(before, want, got)
        jittered = [_jitter(instance, run, want) for run, instance in enumerate(self.jittered)]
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
        self.jittered = [instance for instance in self.jittered if instance.follow(self.eager)]
        return self.compiled.follow(self.eager)

    def _catch_up(self) -> Instance:
        """Another eager instance, about to take the current step."""
        instance = Instance(self.build)
        for _ in range(self.steps_taken):
            instance.draw_batch()
            instance.advance()
        instance.draw_batch()
        return instance

    def _why_not_repeatable(self, before: Samples, want: Samples) -> str | None:
        """Exaggerated rounding explains a difference only if two plain eager runs agree."""
        try:
            control = self._catch_up()
        except Exception as error:
            return f"Rounding could not be ruled out, since another call of build() raised {error!r}."
        control.advance()
        for name, _ in _differences(before, want, control.sample(), [], rounding.Tolerance()):
            return (
                f"Two eager runs also differ, in {name}: build() must give the same step under the same seed."
            )
        return None


def _jitter(instance: Instance, run: int, unmoved: Samples) -> Samples:
    try:
        instance.advance(rounding.Jitter(run))
    except Exception:  # a value was pushed out of its domain, so this run excuses nothing
        return unmoved
    return instance.sample()


def _refuse_shared_state(before: Samples, want: Samples, got: Samples) -> None:
    for name, sample in want.items():
        if name in got and isinstance(sample.source, torch.Tensor) and sample.source is got[name].source:
            earlier = before.get(name, sample).values
            if not torch.equal(earlier.nan_to_num(), sample.values.nan_to_num()):
                raise ValueError(f"the step changes {name}, so each call of build() must make its own")


def _form(sample: Sample | None) -> str:
    return sample.form if sample else "absent"


def _differences(
    before: Samples, want: Samples, got: Samples, jittered: list[Samples], tolerance: rounding.Tolerance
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
