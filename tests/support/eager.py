"""Runs a test's body eagerly and compiled, and compares what it returns."""

import functools

import torch
from conformance.harness import difference, raised, state

import wholestep

__all__ = ["agrees", "raised", "state"]


def agrees(breaks=None):
    """For `body(jit)`. `breaks` is how many the last call of each step must report, if it is to be checked.

    Graphs are interpreted, since what these tests probe is capture.
    """

    def decorate(body):
        def test(monkeypatch):
            monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
            steps = []

            def jit(function):
                steps.append(wholestep.compile(function))
                return steps[-1]

            seen = []
            for compiler in (lambda function: function, jit):
                torch.manual_seed(0)
                seen.append((body(compiler), torch.rand(2)))
            assert seen[0][0] is not None
            problem = difference(*seen)
            assert problem is None, problem
            for stats in map(wholestep.stats, steps):
                assert stats.graphs
                assert breaks is None or len(stats.breaks) == breaks, stats.breaks

        functools.update_wrapper(test, body)
        del test.__wrapped__
        return test

    return decorate
