"""Tests of masks and counts are computed on the side, by the core itself, with eager's results."""

import pytest
import torch
from support.eager import assert_agrees

import wholestep

VALUES = [
    "(a != 0).all()",
    "(a > 2).any(1)",
    "~(a < b)",
    "(a <= b) ^ (a == 1) | (b == 2) & (a != b)",
    "(a * 2**62 + b).sum()",
    "(a.int() * 2**30 - b.int()).sum(0, dtype=torch.int32)",
    "a.t().cumsum(0)[1:, ::2]",
    "a.flip(1).amax(1, keepdim=True) - a.amin()",
    "torch.cat([a, b.expand(2, -1), a[:1]], 0).cumsum(1)",
    "torch.cat([a, torch.arange(3)[:, None]], 1)",
    "torch.where(a > 1, a, b)",
    "(a != 0).sum() == a.numel()",
    "a.sum().float() * 0.1 - 2",
    "a.sum().double().bool()",
    "a[:0].sum()",
    "a.gather(1, (a > 1).long())",
    "a.t().index_select(0, (b > 1).long())",
    "a.scatter(0, (a[:1] > 1).long(), a * 2)",
]


@pytest.mark.parametrize("value", VALUES)
def test_a_value_is_read_without_a_break(value, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
    compute = eval(f"lambda a, b: {value}")

    def body(jit):
        step = jit(lambda a, b: (compute(a, b).tolist(), a + 1))
        return [step(torch.randint(-1, 4, (4, 3)).t(), torch.randint(4, (4,))) for _ in range(6)]

    assert wholestep.stats(assert_agrees(body).step).breaks == ()
