"""Whole steps with complex parameters, and with operators that PyTorch runs inside the graph."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_agrees, assert_replays, replayed
from torch import nn, optim


def descending(loss_of, parameters, kind=optim.Adam):
    optimizer = kind(parameters, lr=0.01)

    def step(*batch):
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, *parameters, optimizer


@pytest.mark.parametrize(
    "kind",
    [
        optim.Adam,
        partial(optim.AdamW, amsgrad=True, foreach=True),
        partial(optim.SGD, momentum=0.9, weight_decay=0.1),
    ],
    ids=["Adam", "AdamW", "SGD"],
)
def test_complex_parameters(kind):
    def build():
        layer, gain = nn.Linear(4, 3, dtype=torch.complex64), torch.ones(3, requires_grad=True)

        def loss(z):
            y = layer(z) * gain
            return (y * y.conj()).real.mean() + (y.exp() - 1j).abs().mean()

        return descending(loss, [*layer.parameters(), gain], kind)

    assert_replays(build, lambda: (torch.randn(5, 4, dtype=torch.complex64),))


@replayed(lambda: (torch.randn(2, 3, 16),), delegates="_fft_r2c _fft_c2r _fft_c2c")
def test_a_spectral_convolution():
    modes = torch.randn(3, 3, 4, dtype=torch.complex64, requires_grad=True)
    gain = torch.ones(16, requires_grad=True)

    def loss(x):
        spectrum = torch.zeros(2, 3, 9, dtype=torch.complex64)
        spectrum[..., :4] = torch.einsum("bix,iox->box", torch.fft.rfft(x * gain)[..., :4], modes)
        return F.mse_loss(torch.fft.irfft(spectrum, 16), x)

    return descending(loss, [modes, gain])


@replayed(
    lambda: (torch.randn(6, 1),),
    delegates="linalg_cholesky_ex _linalg_check_errors cholesky_solve linalg_solve_triangular",
)
def test_factorisations():
    root = torch.randn(6, 6, requires_grad=True)

    def loss(y):
        factor = torch.linalg.cholesky(root @ root.T + torch.eye(6))
        return (y * torch.cholesky_solve(y, factor)).sum() + factor.diagonal().log().sum()

    return descending(loss, [root])


def test_a_factorisation_that_fails_in_a_replay_raises_and_changes_nothing():
    def body(jit):
        root = torch.randn(4, 4, requires_grad=True)
        step, *_ = descending(lambda shift: torch.linalg.cholesky(root @ root.T + shift).sum(), [root])
        step = jit(step)
        for _ in range(5):
            step(torch.eye(4))
        with pytest.raises(torch.linalg.LinAlgError):
            step(-100 * torch.eye(4))
        return step(torch.eye(4)), root.detach()

    assert_agrees(body)


def utterances():
    lengths = torch.randint(7, 10, (2,)), torch.randint(1, 5, (2,))
    return torch.randn(9, 2, 4), torch.randint(1, 5, (2, 4)), *lengths


@replayed(utterances, delegates="_ctc_loss _ctc_loss_backward")
def test_ctc_loss():
    layer = nn.Linear(4, 5)

    def loss(x, targets, *lengths):
        return nn.CTCLoss(zero_infinity=True)(layer(x).log_softmax(2), targets, *(n + 0 for n in lengths))

    return descending(loss, [*layer.parameters()])


def test_ctc_loss_raises_for_a_length_beyond_its_targets():
    def body(jit):
        step = jit(lambda x, targets, *lengths: F.ctc_loss(x.log_softmax(2), targets - 1, *lengths) * 2)
        found = [step(*utterances()) for _ in range(5)]
        with pytest.raises(RuntimeError, match="size at least 5"):
            step(*utterances()[:3], torch.tensor([2, 5]))
        return found

    assert_agrees(body)
