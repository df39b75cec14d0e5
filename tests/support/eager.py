"""Compares with eager. A *body* takes `jit`, wraps its steps in it, runs them and returns what it saw."""

import dataclasses
import functools
import os
import random

import torch
from conformance.harness import difference, state

import wholestep

EXHAUSTIVE = bool(os.environ.get("WHOLESTEP_FUZZ"))


@dataclasses.dataclass
class Runs:
    eager: object  # what the body returned
    compiled: object
    steps: list  # all that the compiled run's `jit` returned
    aftermaths: list  # what each run left of torch's generator and grad mode

    @property
    def step(self):
        (only,) = self.steps
        return only

    def difference(self, tolerance=None, at="result"):
        """The first place where the compiled run differs from the eager one, or None."""
        problem = difference(self.eager, self.compiled, tolerance, at)
        return problem or difference(*self.aftermaths, at=f"the aftermath of {at}")


def run_both_ways(body, compiler=wholestep.compile):
    """Runs the body eagerly and then compiled, from the same seeds."""
    steps, results, aftermaths = [], [], []

    def compiling(function):
        steps.append(compiler(function))
        return steps[-1]

    for jit in (lambda function: function, compiling):
        torch.manual_seed(0)
        random.seed(0)
        results.append(body(jit))
        aftermaths.append({"next draw": torch.rand(2), "grad mode": torch.is_grad_enabled()})
    assert results[0] is not None, "the body returns nothing to compare"
    return Runs(*results, steps, aftermaths)


def assert_agrees(body, tolerance=None):
    runs = run_both_ways(body)
    problem = runs.difference(tolerance)
    assert problem is None, problem
    return runs


def _as_test(test, original):
    """Copies the name and marks, but not the parameters, which pytest would take for fixtures."""
    functools.update_wrapper(test, original)
    del test.__wrapped__
    return test


def agrees(breaks=None):
    """Makes a body a test of capture, so its graphs are interpreted.

    `breaks` is how many the last call of each step must report, if that is to be checked.
    """

    def decorate(body):
        def test(monkeypatch):
            monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
            for stats in map(wholestep.stats, assert_agrees(body).steps):
                assert stats.graphs
                assert breaks is None or len(stats.breaks) == breaks, stats.breaks

        return _as_test(test, body)

    return decorate


def program(build=None, *, breaks=False, delegates="", tolerance=None):
    """Makes a test of a training program: `build()` gives a step, then the things that the step changes.

    They must match eager's after each call, with no break or delegated operator but those named. Graphs are
    interpreted, and with WHOLESTEP_FUZZ=1 compiled too.
    """
    if build is None:
        return functools.partial(program, breaks=breaks, delegates=delegates, tolerance=tolerance)

    def body(jit):
        step, *things = build()
        step = jit(step)
        return [(step(), state(*things), torch.rand(1)) for _ in range(7 if EXHAUSTIVE else 4)]

    def test(monkeypatch):
        if not EXHAUSTIVE:
            monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
        stats = wholestep.stats(assert_agrees(body, tolerance).step)
        assert stats.graphs > 1 if breaks else (stats.graphs, stats.breaks) == (1, ())
        assert {name.split(".")[1] for name in stats.delegated} <= set(delegates.split())

    return _as_test(test, build)


def assert_replays(build, batch, delegates=""):
    """As `program`, for a step that takes what `batch()` draws, and must end up compiled and replayed."""

    def body(jit):
        step, *things = build()
        step = jit(step)
        return [(step(*batch()), state(*things)) for _ in range(7)]

    stats = wholestep.stats(assert_agrees(body).step)
    assert (stats.graphs, stats.breaks) == (1, ()), stats.breaks
    assert stats.replays, stats.refusals
    assert {name.split(".")[1] for name in stats.delegated} <= set(delegates.split()), stats.delegated


def replayed(batch, delegates=""):
    return lambda build: _as_test(lambda: assert_replays(build, batch, delegates), build)
