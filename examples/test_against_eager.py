"""A regression test of a compiled step against eager Adam. Run it with pytest."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholestep


def build(**options):
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters(), **options)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, lambda: (torch.randn(32, 16), torch.randint(4, (32,)))


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "weight_decay": 0.01}])
def test_the_step_matches_eager(options):
    wholestep.testing.assert_matches_eager(lambda: build(**options), steps=20)


def test_the_step_stays_one_native_graph():
    step, batch = build()
    step = wholestep.compile(step)
    for _ in range(10):
        step(*batch())
    stats = wholestep.stats(step)
    assert (stats.compiles, stats.graphs, stats.delegated) == (1, 1, ()), wholestep.explain(step)
