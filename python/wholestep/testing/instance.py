"""What one call of `build` gave, with random streams of its own."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from wholestep import _core, compiled
from wholestep.checking import rounding
from wholestep.testing import Build
from wholestep.testing.reachable import Variable, find_variables

GENERATOR = "torch's random generator"
_SEED = 0


class Sample(NamedTuple):
    values: Tensor  # `rounding.comparable`
    form: str  # its type and shape in words, which must match exactly
    source: object  # the tensor, generator or number


Samples = dict[str, Sample]


def _sample_of(value: Any) -> Sample:
    if isinstance(value, torch.Generator):
        return Sample(value.get_state(), "a generator", value)
    if isinstance(value, float):  # it may well be a float32's `item()`
        fits = not 0 < abs(value) < 1e-37 and abs(value) < 1e38
        return Sample(torch.tensor(value, dtype=torch.float32 if fits else torch.float64), "a float", value)
    if not isinstance(value, Tensor):
        return Sample(torch.tensor(value % 2**63), f"of type {type(value).__name__}", value)
    form = f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    if torch.nn.parameter.is_lazy(value) or value.is_meta:
        return Sample(torch.empty(0), "a tensor with no values", value)
    return Sample(
        rounding.comparable(value).clone(), form + " that requires grad" * value.requires_grad, value
    )


def _streams() -> list[tuple[Callable[[], Any], Callable[[Any], Any], Callable[[int], Any]]]:
    """How to get, set and seed each global generator."""
    streams: list[Any] = [
        (torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed),
        (random.getstate, random.setstate, random.seed),
        (numpy.random.get_state, numpy.random.set_state, numpy.random.seed),
    ]
    if torch.cuda.is_available():
        streams.append(
            (torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all, torch.cuda.manual_seed_all)
        )
    return streams


class Instance:
    def __init__(self, build: Build, compile: Callable[..., Any] | None = None) -> None:
        """Without `compile` it runs eagerly, even the parts that `build` compiles itself."""
        self._streams = _streams()
        self._states: list[Any] | None = None
        self._is_eager = compile is None
        with self._running():
            built = build()
        if not (isinstance(built, tuple | list) and len(built) == 2 and all(map(callable, built))):
            raise TypeError("build() must return (step, batch), where step(*batch()) runs one iteration")
        self._plain_step, self._batch = built
        self.step = compile(self._plain_step) if compile else self._plain_step
        self._arguments: Sequence[Any] = ()
        self._result: object = None

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        outer = [get() for get, _, _ in self._streams]
        was_paused = _core.set_paused(self._is_eager)
        try:
            for at, (_, put, seed) in enumerate(self._streams):
                put(self._states[at]) if self._states else seed(_SEED)
            yield
            self._states = [get() for get, _, _ in self._streams]
        finally:
            _core.set_paused(was_paused)
            for (_, put, _), state in zip(self._streams, outer, strict=True):
                put(state)

    def force_compile(self) -> None:
        """A short test would otherwise end before any graph had repeated, and so try no generated code."""
        step = compiled.find_step(self.step)
        step._compiles_at_once = not step._compiles

    def why_not_compiled(self) -> str | None:
        stats = compiled.stats(self.step)
        return stats.breaks[0].reason if stats.breaks and not stats.graphs and not stats.compiles else None

    def draw_batch(self) -> None:
        with self._running():
            self._arguments, self._result = self._batch(), None
        if not isinstance(self._arguments, tuple | list):
            raise TypeError(f"batch() must return a tuple of arguments, not {type(self._arguments).__name__}")

    def advance(self, mode: contextlib.AbstractContextManager[Any] | None = None) -> None:
        with self._running(), mode or contextlib.nullcontext():
            self._result = self.step(*self._arguments)

    def _variables(self) -> dict[str, Variable]:
        return find_variables(self._plain_step, self._arguments, self._result)

    def sample(self) -> Samples:
        assert self._states
        values = {name: variable.value for name, variable in self._variables().items()}
        distinct = {id(value): value for value in values.values()}
        samples = {key: _sample_of(value) for key, value in distinct.items()}
        named = {name: samples[id(value)] for name, value in values.items()}
        return named | {GENERATOR: Sample(self._states[0], "a generator", None)}

    def follow(self, leader: Instance) -> bool:
        """Takes the leader's values, so that rounding cannot build up. False if that is impossible."""
        variables, wanted = self._variables(), leader._variables()
        self._states = leader._states
        for name in variables.keys() & wanted.keys():
            (own, owner, key), value = variables[name], wanted[name].value
            if isinstance(own, Tensor) and isinstance(value, Tensor):
                if own.shape != value.shape:
                    return False
                # Some cannot be written, such as an expanded one. They keep their rounding errors.
                with torch.inference_mode(), contextlib.suppress(RuntimeError):
                    if not torch.equal(own, value):
                        own.data.copy_(value)
            elif isinstance(own, torch.Generator) and isinstance(value, torch.Generator):
                own.set_state(value.get_state())
            elif type(own) is not type(value):
                return False
            elif isinstance(owner, MutableMapping) and own != value:
                owner[key] = value
        return variables.keys() == wanted.keys()
