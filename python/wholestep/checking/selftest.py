"""Trains a tiny model both ways: for `doctor`, and before trusting a torch that is newer than wholestep."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from wholestep import compiled

_STEPS = 2


def _kinked(x: Tensor) -> Tensor:
    """Subgradients are conventions, which a new torch may change."""
    zero, functional = torch.zeros_like(x), torch.nn.functional
    parts = [x.relu(), x.abs(), x.clamp(0, 1), x.clamp(zero, zero + 1), x.maximum(zero), x.max(), x.amax()]
    parts += [functional.leaky_relu(x), functional.hardtanh(x)]
    return torch.stack([part.sum() * (number + 1) for number, part in enumerate(parts)]).sum()


def _trainer() -> Callable[[], list[Tensor]]:
    """It draws no random number, since the user's stream must not move."""
    inputs = torch.arange(32, dtype=torch.float32).sin().view(4, 8)
    weight = torch.arange(40, dtype=torch.float32).cos().view(5, 8).requires_grad_()
    kinks = torch.tensor([-1, 0, 0, 1, 1], dtype=torch.float32, requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr=0.1)

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        scores = torch.nn.functional.linear(inputs, weight).tanh()
        loss = torch.nn.functional.cross_entropy(scores[:, 1:], torch.arange(4))
        (slope,) = torch.autograd.grad(loss, scores, retain_graph=True)
        (slopes_at_kinks,) = torch.autograd.grad(_kinked(kinks), kinks)
        loss.backward()
        optimizer.step()
        assert weight.grad is not None
        state = optimizer.state[weight].values()
        return [loss.detach(), slope, slopes_at_kinks, weight.detach(), weight.grad, *state]

    return step


def run(natively: bool) -> None:
    """Raises if the step is not one graph that gives eager's results."""
    with torch.inference_mode(False), torch.enable_grad():
        eager, step = _trainer(), compiled.CompiledFunction(_trainer(), fullgraph=True)
        step._disabled = False
        for number in range(1, _STEPS + 1):
            step._compiles_at_once = natively and number == _STEPS
            torch.testing.assert_close(step(), eager(), rtol=1e-4, atol=1e-5)
    if step._graphs != 1:
        raise RuntimeError("the step was not recorded")
    if natively and not step._compiles:
        failure = step._observer.failed_build
        raise RuntimeError(failure.reason if failure else "the step was not compiled")
