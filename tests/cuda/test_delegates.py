"""PyTorch's own kernels, within a step's one CUDA graph."""

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_agrees
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from training import CONVOLUTION, DROPOUT, Training, assert_is_one_graph, attention, autocasting, compare

import wholestep


@pytest.mark.parametrize("autocasts", [False, True])
def test_convolution_is_captured(autocasts):
    options = (
        {"tolerance": 4e-2, "around": autocasting} if autocasts else {"tolerance": 2e-3}
    )  # cuDNN uses TF32
    assert_is_one_graph(training := compare(lambda x: x.run(10), **CONVOLUTION, **options))
    assert "convolution_backward" in " ".join(wholestep.stats(training.step).delegated)


def test_channels_may_come_last():
    def script(training):
        training.model.to(memory_format=torch.channels_last)
        training.run(10)

    def layers():
        return (
            nn.Unflatten(1, (4, 2, 2)),
            nn.Conv2d(4, 4, 2, padding=1),
            nn.Conv2d(4, 4, 3),
            nn.Flatten(),
        )

    assert_is_one_graph(compare(script, 2e-3, layers=layers, optimizer=torch.optim.SGD))


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ("efficient", {"is_masked": True}),
        ("efficient", {"dropout_p": 0.3}),
        ("flash", {"is_causal": True}),
        ("flash", {"dropout_p": 0.3}),
        ("cudnn", {"is_masked": True}),
        ("cudnn", {"dropout_p": 0.3}),
    ],
)
def test_attention_is_captured(kernel, options):
    precision = {"tolerance": 1e-4} if kernel == "efficient" else {"tolerance": 4e-2, "around": autocasting}
    with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")):
        assert_is_one_graph(training := compare(lambda x: x.run(10), **attention(**options), **precision))
    assert f"{kernel}_attention_backward" in " ".join(wholestep.stats(training.step).delegated)


@pytest.mark.parametrize("kernel", ["efficient", "flash"])
def test_backward_may_follow_outside_the_step(kernel):
    def body(jit):
        x = torch.randn(2, 2, 5, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        attend = jit(lambda x: F.scaled_dot_product_attention(x * 2, x, x, dropout_p=0.4))
        return [torch.autograd.grad(attend(x).sum(), x) for _ in range(6)], torch.rand(2, device="cuda")

    with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")):
        assert not wholestep.stats(assert_agrees(body, 4e-2).step).breaks


def test_a_checkpoint_draws_the_same_dropout_again():
    def around(loss):
        return lambda *batch: checkpoint(loss, *batch, use_reentrant=False)

    assert not wholestep.stats(
        compare(lambda x: x.run(6), 1e-4, **attention(dropout_p=0.3), around=around).step
    ).breaks


def test_a_graph_is_not_kept_for_other_operators_of_the_same_shapes():
    def body(jit):
        x = torch.randn(2, 2, 5, 8, device="cuda")
        attend = jit(lambda scale: F.scaled_dot_product_attention(x, x, x, scale=scale) + 1)
        return [attend(scale).cpu() for scale in [0.5] * 8 + [2.0] * 8 + [0.5, 2.0]]

    assert wholestep.stats(assert_agrees(body, 1e-4).step).compiles == 1


def test_a_graph_is_captured_again_when_cudnn_is_set_otherwise(monkeypatch):
    training = Training(wholestep.compile, **CONVOLUTION).run(10)
    before = training.report().captures
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert training.run(3).report().captures == before + 1


def test_an_operator_that_may_wait_divides_the_graph():
    class Solve(nn.Module):
        def forward(self, x):
            return torch.linalg.inv(x[:, :4].T @ x[:, :4] + torch.eye(4, device=x.device)).sum() * x

    layers = lambda: (*CONVOLUTION["layers"](), Solve())  # noqa: E731
    assert compare(lambda x: x.run(10), 2e-3, layers=layers, optimizer=torch.optim.SGD).report().replays


@pytest.mark.parametrize(
    "look_up", [F.embedding, lambda index, table: table[index]], ids=["embedding", "index"]
)
def test_the_gradient_of_a_lookup_has_eagers_bits(look_up):
    def body(jit):
        table, index = (
            torch.randn(3, 8, device="cuda", requires_grad=True),
            torch.randint(3, (500,), device="cuda"),
        )
        step = jit(lambda weights: torch.autograd.grad((look_up(index, table) * weights).sum(), table)[0])
        return [step(torch.randn(500, 8, device="cuda")).cpu() for _ in range(8)]

    runs = assert_agrees(body)
    assert all(map(torch.equal, runs.eager, runs.compiled))
    assert not wholestep.stats(runs.step).breaks


def test_delegated_batch_norm_updates_its_statistics(monkeypatch):
    """Under autocast, cuDNN's own backward needs results that the native form lacks."""
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
    training = compare(lambda x: x.run(2), 4e-2, **DROPOUT, around=autocasting)
    assert "cudnn_batch_norm" in " ".join(wholestep.stats(training.step).delegated)
