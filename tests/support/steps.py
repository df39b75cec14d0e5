"""Tests of training steps as users write them. Each gives its step, then the things that it changes.

Their graphs are interpreted, since these probe capture. WHOLESTEP_FUZZ=1 compiles them too.
"""

import itertools
import os

import torch
from conformance.harness import difference, state
from torch import nn, optim

import wholestep

CALLS = 7 if os.environ.get("WHOLESTEP_FUZZ") else 4


def run(build, jit):
    torch.manual_seed(0)
    step, *things = build()
    step = jit(step)
    return [(step(), state(*things), torch.rand(1)) for _ in range(CALLS)], step


def program(build=None, *, breaks=False, delegates="", tolerance=None):
    """Makes a test: the step matches eager, and has no break or delegated operator but those named."""
    if build is None:
        return lambda build: program(build, breaks=breaks, delegates=delegates, tolerance=tolerance)

    def test(monkeypatch):
        if not os.environ.get("WHOLESTEP_FUZZ"):
            monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
        (want, _), (got, step) = run(build, lambda step: step), run(build, wholestep.compile)
        assert difference(want, got, tolerance) is None
        stats = wholestep.stats(step)
        assert stats.graphs > 1 if breaks else (stats.graphs, stats.breaks) == (1, ())
        assert {name.split(".")[1] for name in stats.delegated} <= set(delegates.split())

    return test


def mlp(*widths, activation=nn.Tanh):
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def adam(*modules):
    """A large eps keeps rounding in a gradient of zero from becoming a whole step."""
    return optim.Adam(nn.ModuleList(modules).parameters(), 0.01, eps=0.01)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def minimising(loss, *modules):
    optimizer = adam(*modules)
    return lambda: descend(optimizer, loss()), optimizer, *modules


def labels(classes, *shape):
    return torch.randint(classes, shape)
