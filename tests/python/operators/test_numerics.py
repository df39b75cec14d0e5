"""Where generated code could part from eager by more than rounding: ties, long sums and extreme numbers."""

import math

import pytest
import torch
import torch.nn.functional as F
from conformance.harness import raised
from support.eager import agrees, run_both_ways
from support.schedules import built, fusions_of

import wholestep


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def each_way(function, *args):
    """What the step gives when it is first seen, and once it is compiled."""
    step = wholestep.compile(function, fullgraph=True)
    results = [step(*args) for _ in range(3)]
    stats = wholestep.stats(step)
    assert stats.compiles
    assert not stats.delegated
    return results[0], results[-1]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_reader_of_a_product_sees_it_rounded(dtype):
    def gaps(x, same):
        scaled = [x * 255, x.square(), F.silu(x), x.exp(), x.addcmul(x, x, value=0.3)]
        return [(z - z.amin(1, keepdim=True)).amin(1) for z in scaled], x * 0.3 - same * 0.3

    x = torch.randn(16, 37, dtype=dtype)
    for least, difference in each_way(gaps, x, x.clone()):
        assert not torch.cat([*least, difference.flatten()]).any()


@pytest.mark.parametrize(("rows", "columns", "depth"), [(3300, 3300, 40), (513, 21001, 32)])
def test_a_product_that_is_made_again_has_the_same_maximum(rows, columns, depth):
    def gradient(x, y, head):
        x = x.detach().requires_grad_()
        nearest = (x @ y).amax(1, keepdim=True).expand(-1, 4)
        return torch.autograd.grad(((nearest @ head).tanh() @ head.T).square().sum(), x)[0]

    arguments = torch.randn(rows, depth), torch.randn(depth, columns), torch.randn(4, 4) / 100
    step = wholestep.compile(gradient)
    found, expected = [step(*arguments) for _ in range(2)][-1], gradient(*arguments)
    assert "rebuild" in fusions_of(step)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-8)


LONG_SUMS = {
    "everything": ((6_000_001,), lambda x: x.sum()),
    "short rows": ((700_000, 9), lambda x: x[:, :8].sum()),
    "narrow columns": ((2_000_003, 3), lambda x: x.sum(0)),
    "wide columns": ((70_001, 130), lambda x: x.mean(0)),
    "channels": ((300, 3, 90, 90), lambda x: x.sum((0, 2, 3))),
    "two rows": ((2, 3_000_000), lambda x: x.sum(1)),
    "running": ((2_000_000,), lambda x: x.cumsum(0)[-1]),
    "dot": ((3_000_000,), lambda x: x @ x),
    "product": ((3, 1_000_003), lambda x: x @ x.T),
    "transposed product": ((2, 500_001, 3), lambda x: x.mT @ x),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_of_equal_terms_does_not_drift(name):
    shape, total = LONG_SUMS[name]
    x = torch.full(shape, 0.1)
    torch.testing.assert_close(each_way(total, x)[1].double(), total(x.double()), rtol=3e-5, atol=0)


def test_norms_of_equal_elements_are_exactly_zero():
    def norms(x):
        by_channel = x.transpose(0, 1)
        return [
            F.layer_norm(x, x.shape[1:], eps=1e-12),
            F.group_norm(x, 2, eps=1e-12),
            F.instance_norm(x, eps=1e-12),
            F.batch_norm(by_channel, None, None, training=True, eps=1e-12),
            x.var((1, 2)),
        ]

    for results in each_way(norms, (torch.rand(9, 1, 1) * 1000).expand(9, 6, 47).contiguous()):
        assert not any(result.any() for result in results)


def test_a_zero_outlasts_factors_that_would_overflow():
    x = torch.full((3, 900), 3.0)
    x[:, 0], x[1, 500], x[2, 1] = 0, math.inf, -1
    for running, whole in each_way(lambda x: (x.cumprod(1), x.prod(1)), x):
        assert_identical(running, x.cumprod(1))
        assert_identical(whole, running[:, -1])


WITH_A_NUMBER = [
    lambda x, n: x - n,
    lambda x, n: n - x,
    lambda x, n: x * n,
    lambda x, n: torch.mul(n, x),
    lambda x, n: x / n,
    lambda x, n: x.sub(x.flip(0), alpha=n),
    lambda x, n: x.clamp(-n, n),
    lambda x, n: x.maximum(torch.as_tensor(n)),
    lambda x, n: F.hardshrink(x, float(n)),
    lambda x, n: F.softshrink(x, float(n)),
    lambda x, n: F.threshold(x, float(n), 0),
    lambda x, n: (y := x.detach().clone(), torch._foreach_mul_([y], float(n)))[0] + x * 0,
]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("number", [0.3, 0.7])
def test_a_number_is_rounded_to_a_half_type_where_eager_rounds_it(dtype, number, monkeypatch):
    def apply_all(x, single):
        x = x.detach().requires_grad_()
        results = [function(x, number) for function in WITH_A_NUMBER] + [x + single, single * x, x * single]
        slopes = [torch.autograd.grad(y.sum(), x)[0] != 0 for y in results]
        return [y.detach() for y in results], slopes

    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
    x = torch.arange(1 << 16).short().view(dtype)
    x = x[(x.abs() >= 0.25) & (x.abs() < 4)]
    single = torch.tensor(number)
    assert_identical(wholestep.compile(apply_all)(x, single), apply_all(x, single))


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [
        (torch.float16, [1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 1e6, math.inf, -7e4, 1.5]),
        (torch.bfloat16, [1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 1e6, 3.4e38, 1.5]),
        (torch.int8, [2] * 6 + [3, 300, -300, 2]),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.clamp(max=n),
        lambda x, n: x.add(x, alpha=n),
        lambda x, n: x.masked_fill(x > 2, n),
        lambda x, n: x.masked_fill(x > 2, torch.scalar_tensor(n, dtype=torch.float64)),
        lambda x, n: x * n,
    ],
)
def test_a_warm_call_refuses_the_numbers_that_eager_refuses(function, dtype, numbers):
    step, x = wholestep.compile(lambda x, n: function(x, n)), torch.arange(5).to(dtype)
    assert [raised(step, x, n) for n in numbers] == [raised(function, x, n) for n in numbers]


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.Adam(weights, eps=1e-15),
        lambda weights: torch.optim.Adam(weights, eps=0, betas=(0.8, 0.9)),
        lambda weights: torch.optim.AdamW(weights, lr=0.9, amsgrad=True),
        lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
        lambda weights: torch.optim.SGD(weights, 1e6, momentum=0.9, nesterov=True),
    ],
)
def test_moments_decay_through_the_subnormal_numbers_as_eagers_do(make):
    def body(jit):
        weight = torch.zeros(48, requires_grad=True)
        weight.grad = torch.ones(48)
        optimizer = make([weight])
        optimizer.step()
        weight.detach().zero_(), weight.grad.zero_()
        moments = [x for x in optimizer.state[weight].values() if x.dim()]
        for moment in moments:
            moment.copy_(torch.cat([torch.arange(1, 13) * 2.0**-149, torch.logspace(-44, -30, 36)]))
        step = jit(optimizer.step)
        for _ in range(6):
            step()
        return weight.detach(), moments

    runs = run_both_ways(body)
    (weight, moments), (eager_weight, eager_moments) = runs.compiled, runs.eager
    torch.testing.assert_close(moments, eager_moments, rtol=1e-5, atol=2.0**-148)
    assert_identical([x[:3] for x in moments], [x[:3] for x in eager_moments])
    torch.testing.assert_close(weight[24:], eager_weight[24:], rtol=1e-3, atol=2.0**-146)
    assert_identical(weight.isnan(), eager_weight.isnan())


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


@agrees(breaks=0)
def test_alpha_counts_only_as_true_or_false_when_booleans_are_added(jit):
    @jit
    def step(x, alpha):
        return torch.add(x > 0, x > -0.5, alpha=alpha)

    return [step(torch.linspace(-1, 1, 6), alpha) for alpha in (-1, 0, 2, 256, True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_nearest_resampling_rounds_its_positions_as_eager_does(rank, dtype, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
    for old, new in (9, 14), (52, 88), (14, 46), (62, 14), (60, 20):
        x, size = torch.randn(2, 3, *[2] * (rank - 1), old, dtype=dtype), [*[2] * (rank - 1), new]
        assert_identical(
            wholestep.compile(lambda *args: F.interpolate(*args))(x, size), F.interpolate(x, size)
        )
