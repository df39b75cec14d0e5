"""Random draws from distributions whose parameters the step computes."""

import pytest
import torch
import torch.distributions as D
from support.eager import agrees, assert_agrees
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


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.bool, torch.int32]
)
def test_large_masks_are_eagers_wherever_the_stream_stands(dtype, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")

    def body(jit):
        own = torch.Generator().manual_seed(3)

        @jit
        def step(x, chance):
            masks = [torch.empty_like(y).bernoulli_(chance) for y in (x, x.permute(2, 0, 1), x[:, ::2])]
            return [mask.double() for mask in (*masks, torch.empty_like(x).bernoulli_(chance, generator=own))]

        results = []
        for words, chance in enumerate((0.9, 0.9, 0.9, 0.0, 1.0, 1e-3, 0.5)):
            torch.rand(words * 207), torch.randn(words % 2)
            results.append(step(torch.zeros(4, 39, 8 + words // 3 * 17, dtype=dtype), chance))
        return results, torch.get_rng_state(), own.get_state()

    assert_agrees(body)
