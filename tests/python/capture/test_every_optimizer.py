"""Every torch.optim optimizer, over the option sets that PyTorch tests it with, against eager."""

import copy

import pytest
import torch
from conformance.harness import state
from support.eager import assert_agrees
from torch import nn
from torch.testing._internal.common_optimizers import optim_db

import wholestep

CALLS = 6
# These read gradients' values, or cannot be captured at all.
MAY_BREAK = {"LBFGS", "SparseAdam", "Adafactor"}


def option_sets(info):
    """Each set as given, and the last one in each other implementation too."""
    sets = [sample.kwargs for sample in info.optim_inputs_func(device="cpu", dtype=torch.float64)]
    sets = [options for options in sets if not options.get("capturable")]
    return sets + [
        sets[-1] | {implementation: True}
        for implementation in info.supported_impls
        if implementation != "differentiable"
    ]


def train(kind, options, jit):
    table = nn.Embedding(7, 5, sparse=kind is torch.optim.SparseAdam, dtype=torch.float64)
    head = nn.Linear(5, 3, bias=kind is not torch.optim.Muon, dtype=torch.float64)
    model = nn.Sequential(table, nn.Tanh(), head)
    trained = table if table.sparse else model
    if kind is torch.optim.LBFGS:
        options = {"max_iter": 2} | options  # its usual twenty iterations make rounding grow without bound
    optimizer = kind(trained.parameters(), **copy.deepcopy(options))

    def step(tokens, target):
        def closure():
            model.zero_grad()
            loss = (model(tokens) - target).square().mean()
            loss.backward()
            return loss

        return optimizer.step(closure).detach()

    step, seen = jit(step), []
    for call in range(CALLS):
        loss = step(torch.randint(7, (16,)), torch.randn(16, 3, dtype=torch.float64))
        seen.append([loss, *state(model, optimizer)])
        if call == 3:
            optimizer.param_groups[0]["lr"] *= 0.5
    return seen


def check(kind, options):
    # Muon iterates in bfloat16, and several keep their counters and step sizes in float32.
    tolerance = 2e-2 if kind is torch.optim.Muon else 1e-6
    return wholestep.stats(assert_agrees(lambda jit: train(kind, options, jit), tolerance).step)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param(info.optim_cls, options, id=f"{info.name}-{'-'.join(options)}")
        for info in optim_db
        for options in option_sets(info)
    ],
)
def test_interpreted(kind, options, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
    stats = check(kind, options)
    assert kind.__name__ in MAY_BREAK or (stats.graphs, list(stats.breaks)) == (1, [])


@pytest.mark.parametrize("info", optim_db, ids=lambda info: info.name)
def test_compiled(info):
    sets = [options for options in option_sets(info) if not options.get("fused")]
    stats = check(info.optim_cls, max(sets, key=len))
    assert info.name in MAY_BREAK or stats.compiles >= 1
