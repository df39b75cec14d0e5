"""What the fast forms of convolution, attention and GELU must not change."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholestep


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def built(function, *args):
    step = wholestep.compile(function, fullgraph=True)
    for _ in range(3):
        step(*args)
    stats = wholestep.stats(step)
    assert stats.compiles
    assert not stats.delegated
    return step


def loops_of(step):
    (graph,) = wholestep.explain(step)._report.graphs
    return [loop for kernel in graph.schedule.kernels for loop in kernel.loops]


def attack(model):
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(model(x).square().sum(), x)[0]

    return gradient


def wide_layer():
    return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))


def flat_images():
    """A bright square on a plain background, where every window of the pooling has ties."""
    x = torch.full((4, 16, 16, 16), 0.3)
    x[:, :, 5:10, 3:12] = torch.rand(4, 16, 1, 1)
    return x.contiguous(memory_format=torch.channels_last)


def test_winograd_keeps_the_ties_of_flat_regions():
    gradient, x = attack(wide_layer()), flat_images()
    step = built(gradient, x)
    assert any("winograd" in loop.fusions for loop in loops_of(step))
    torch.testing.assert_close(step(x), gradient(x))


def test_without_winograd_a_zero_tap_adds_exactly_nothing(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_DISABLE_FUSIONS", "winograd")
    weight = nn.init.dirac_(torch.empty(16, 16, 3, 3))
    x = torch.randn(4, 16, 16, 16).contiguous(memory_format=torch.channels_last)
    assert torch.equal(built(lambda x: F.conv2d(x, weight, padding=1), x)(x), x)


def test_an_attack_sees_unannounced_writes_and_leaves_the_weights_gradients_alone():
    model, x = wide_layer(), flat_images()
    step = built(attack(model), x)
    model[0].weight.data.normal_(std=0.1)
    torch.testing.assert_close(step(x), attack(model)(x), rtol=1e-4, atol=1e-4)
    assert model[0].weight.grad is None
    assert sum(loop.kind == "sliding" for loop in loops_of(step)) == 4  # two layers, there and back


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


def test_gelu_is_within_a_few_ulp_of_one_and_keeps_its_tail():
    def gelu(x):
        x = x.detach().requires_grad_()
        y = F.gelu(x)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    x = torch.linspace(-12, 12, 100_000)
    (y, slope), exact = built(gelu, x)(x), x.double()
    share = torch.special.erfc(-exact / math.sqrt(2)) / 2
    density = (-exact * exact / 2).exp() / math.sqrt(2 * math.pi)
    ulp = torch.finfo(torch.float32).eps
    torch.testing.assert_close(y / exact, share, rtol=0, atol=3 * ulp)
    torch.testing.assert_close(slope.double(), share + exact * density, rtol=0, atol=3 * ulp)
    torch.testing.assert_close(y.double(), exact * share, rtol=2e-5, atol=0)
