"""Attention gives eager's results when it is computed in blocks."""

import pytest
import torch
import torch.nn.functional as F
from support.eager import agrees
from support.schedules import built
from torch import nn

import wholestep


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "mask_shape", "compiled"),
    [
        (150, 150, True, None, True),
        (200, 90, True, None, False),
        (130, 260, True, None, False),
        (140, 1000, False, (2, 1, 1, 1000), False),
        (140, 1000, False, (140, 1000), False),
        (140, 1000, False, (1, 2, 140, 1), False),
    ],
)
def test_attention_in_blocks(queries, keys, causal, mask_shape, compiled):
    operands = [torch.randn(2, 2, length, 8, requires_grad=True) for length in (queries, keys, keys)]
    mask = mask_shape and torch.rand(mask_shape) < 0.8

    def attend():
        result = F.scaled_dot_product_attention(*operands, mask, is_causal=causal)
        return result, torch.autograd.grad(result.square().sum(), operands)

    step = built(attend) if compiled else wholestep.compile(attend, fullgraph=True)
    torch.testing.assert_close(step(), attend(), rtol=1e-4, atol=1e-4)
    assert not wholestep.stats(step).delegated


@agrees(breaks=0)
def test_the_choice_of_attentions_kernel_decides_its_strides(jit):
    @jit
    def step(x):
        usual = F.scaled_dot_product_attention(x, x, x)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return [(y, y.stride()) for y in (usual, F.scaled_dot_product_attention(x, x, x))]

    return step(torch.randn(2, 5, 3, 4).transpose(1, 2))


LONG = [
    (1500, 1500, True, None),
    (2100, 1100, True, None),
    (1100, 2100, False, (2, 1, 1, 2100)),
    (1100, 2100, False, (1100, 2100)),
    (1100, 2100, False, (1, 2, 1100, 1)),  # which hides every key from some queries
]


def test_long_attention_holds_no_scores():
    cases = [
        (
            [torch.randn(2, 2, length, 12, requires_grad=True) for length in (queries, keys, keys)],
            mask_shape and torch.rand(mask_shape) < 0.8,
            causal,
        )
        for queries, keys, causal, mask_shape in LONG
    ]

    def attend():
        results = [F.scaled_dot_product_attention(*x, mask, is_causal=causal) for x, mask, causal in cases]
        return results, torch.autograd.grad(
            sum(y.square().sum() for y in results), [y for x, *_ in cases for y in x]
        )

    for step in (wholestep.compile(attend, fullgraph=True), built(attend)):
        torch.testing.assert_close(step(), attend(), rtol=1e-4, atol=1e-4)
    schedule = wholestep.explain(step)._report.graphs[0].schedule
    assert [loop.kind for loop in schedule.loops].count("routine") == 2 * len(LONG)
    assert schedule.work_bytes < 4 * 4 * 1100 * 2100  # one layer's scores


def test_long_attention_takes_lengths_that_vary():
    def attend(x):
        result = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return result, torch.autograd.grad(result.square().sum(), x)

    step = wholestep.compile(attend)
    for length in range(1500, 2000, 23):
        x = torch.randn(1, 2, length, 8, requires_grad=True)
        torch.testing.assert_close(step(x), attend(x), rtol=1e-4, atol=1e-3)
    assert wholestep.stats(step).graphs == 1
