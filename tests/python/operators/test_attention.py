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
