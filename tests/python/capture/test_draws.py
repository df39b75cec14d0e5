"""Random draws from distributions whose parameters the step computes."""

import pytest
import torch
import torch.distributions as D
from support.eager import agrees
from support.steps import leaf
from torch.utils.checkpoint import checkpoint

import wholestep


@agrees(breaks=0)
def test_draws_from_computed_distributions_follow_eagers_stream(jit):
    @jit
    def step(x, generator):
        mean, spread = x.tanh(), x.sigmoid()
        drawn = [
            D.Normal(mean, spread).sample(),
            D.Categorical(spread).sample(),
            D.Bernoulli(spread).sample(),
        ]
        drawn += [torch.normal(mean, 0.5, generator=generator), torch.normal(2, spread), torch.normal(mean)]
        drawn += [torch.normal(mean[0], spread), torch.bernoulli(spread.t(), generator=generator)]
        drawn += [
            torch.multinomial(spread[0], 1, generator=generator),
            torch.multinomial(spread.t(), 1, True),
        ]
        return (
            drawn,
            torch.autograd.grad(sum(each.sum() for each in drawn), x),
            torch.rand(2, generator=generator),
        )

    return [
        step(leaf(*shape, dtype=dtype), generator)
        for shape in ((2, 3), (37, 70))
        for dtype in (torch.float32, torch.float64)
        for generator in (None, torch.Generator().manual_seed(1))
    ]


@pytest.mark.parametrize("draw", [torch.bernoulli, lambda x: torch.normal(0, x), lambda x: x.multinomial(1)])
@pytest.mark.parametrize("bad", [-1.0, float("nan")])
def test_a_computed_distribution_is_still_checked(draw, bad):
    with pytest.raises(RuntimeError):
        wholestep.compile(lambda x: draw(x * 1))(torch.tensor([0.5, bad]))


@agrees(breaks=0)
def test_a_checkpoint_rewinds_the_generator_inside_the_graph(jit):
    @jit
    def step(x):
        y = checkpoint(lambda x: torch.dropout(x.tanh(), 0.5, True), x * 2, use_reentrant=False)
        return torch.autograd.grad(y.square().sum(), x)

    return [step(leaf(4, 8)) for _ in range(3)]
