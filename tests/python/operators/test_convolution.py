"""What the fast forms of convolution must not change."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.schedules import built, fusions_of, loops_of
from torch import nn

import wholestep


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
    assert "winograd" in fusions_of(step)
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


@pytest.mark.parametrize(("size", "padding"), [(16, 1), (15, 0), (13, 2)])
def test_winograd_gives_infinities_where_plain_sums_do(size, padding):
    def convolve(x, weight, incoming):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        y = F.conv2d(x, weight, padding=padding)
        return y.detach(), *torch.autograd.grad(y, (x, weight), incoming)

    side = size + 2 * padding - 2
    x, incoming = (
        torch.randn(4, channels, n, n).contiguous(memory_format=torch.channels_last)
        for channels, n in ((16, size), (32, side))
    )
    weight, step = torch.randn(32, 16, 3, 3), wholestep.compile(convolve)
    for _ in range(2):
        step(x, weight, incoming)
    assert "winograd" in fusions_of(step)
    x[1, 3, 5, 6], x[3, 0, -1, 0], incoming[2, 7, 4, 4] = math.inf, -math.inf, math.inf
    expected = [y.float() for y in convolve(x.double(), weight.double(), incoming.double())]
    assert all(y.isinf().any() for y in expected)
    torch.testing.assert_close(
        list(step(x, weight, incoming)), expected, rtol=1e-4, atol=1e-3, equal_nan=True
    )
