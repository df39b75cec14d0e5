"""A check of a computed value raises at its own line, as in eager, and leaves the graph whole."""

import contextlib
import math

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from conformance.harness import raised, state
from support.eager import assert_agrees
from support.steps import descend

import wholestep

TABLE = torch.arange(8.0)
# Each fails if its argument has a NaN.
FALLIBLE = {
    "index": lambda x: TABLE[torch.where(x.isnan(), 99, 1)].sum() * x.sum(),
    "loss": lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)),
    "distribution": lambda x: D.Normal(x, 1.0).log_prob(x * 0).sum(),
    "draw": lambda x: torch.multinomial(x.softmax(0), 1).sum() * x.sum(),
    "delegate": lambda x: torch.linalg.cholesky(torch.diag(x.exp())).sum(),
}


def caught(fallible, x, memory):
    try:
        return fallible(x)
    except (RuntimeError, ValueError, IndexError):
        return x.nan_to_num().sum()


def suppressed(fallible, x, memory):
    with contextlib.suppress(Exception):
        return fallible(x)
    return x.nan_to_num().sum()


def followed_by_stores(fallible, x, memory):
    loss = fallible(x)
    memory["latest"] = loss.detach() + 1
    memory["all"].append(x.detach() * 2)
    memory["rate"] *= 0.5
    return loss


@pytest.mark.parametrize("replay", ["0", "1"])
@pytest.mark.parametrize("surround", [caught, suppressed, followed_by_stores])
@pytest.mark.parametrize("name", FALLIBLE)
def test_the_step_goes_on_from_an_error_as_eager_does(name, surround, replay, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_REPLAY", replay)

    def body(jit):
        weight, memory = torch.ones(3, requires_grad=True), {"all": [], "rate": 1.0, "latest": torch.ones(())}
        optimizer = torch.optim.SGD([weight], lr=0.01)
        step = jit(
            lambda x: descend(optimizer, surround(FALLIBLE[name], (x + weight).nan_to_num(math.nan), memory))
        )
        batches = torch.rand(11, 3)
        batches[[0, 5, 9], 1] = math.nan
        return [raised(step, x) for x in batches], memory, state(weight)

    step = assert_agrees(body).step
    assert (wholestep.stats(step).graphs, wholestep.stats(step).breaks) == (1, ())


def test_a_loop_with_a_check_in_each_turn_is_not_run_from_the_start_each_time(monkeypatch):
    sizes, run = [], wholestep.backends.interpreter.run
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
    monkeypatch.setattr(
        wholestep.backends.interpreter,
        "run",
        lambda nodes, *rest: (sizes.append(len(nodes)), run(nodes, *rest)),
    )

    def function(x):
        for _ in range(100):
            x = D.Normal(x.sin() + 1, 1.0).mean
        return x

    torch.testing.assert_close(wholestep.compile(function)(torch.ones(3)), function(torch.ones(3)))
    assert sum(sizes[:-1]) < 5 * sizes[-1]
