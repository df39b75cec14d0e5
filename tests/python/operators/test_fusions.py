"""Each fusion fires on the step it is meant for, and leaves what eager leaves."""

import pytest
import torch
import torch.nn.functional as F
from support.eager import run_both_ways
from torch import nn

import wholestep

WIDTH = 2048  # a square weight of 16 MB overflows any core's own cache
WEIGHT_BYTES = 4 * WIDTH * WIDTH


@pytest.fixture(autouse=True)
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def tensors_of(optimizers):
    parameters = [p for o in optimizers for group in o.param_groups for p in group["params"]]
    return parameters, [p.grad for p in parameters], [list(o.state.values()) for o in optimizers]


def trained(build, steps=4, **tolerances):
    """Compares with eager, and returns the schedule. `build` gives a step, a batch maker and optimizers."""

    def body(jit):
        step, batch, *optimizers = build()
        step = jit(step)
        return [step(*batch()) for _ in range(steps)], tensors_of(optimizers)

    runs = run_both_ways(body)
    torch.testing.assert_close(runs.compiled, runs.eager, **({"rtol": 1e-4, "atol": 1e-5} | tolerances))
    assert wholestep.stats(runs.step).graphs == 1
    return wholestep.explain(runs.step)._report.graphs[0].schedule


def fusions(schedule):
    return {name for kernel in schedule.kernels for loop in kernel.loops for name in loop.fusions}


def adam(parameters):
    """With the default eps, rounding decides the sign of the step from a gradient near zero."""
    return torch.optim.AdamW(parameters, eps=1e-4)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def wide_model():
    return nn.Sequential(
        nn.Linear(16, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4)
    )


def small_batch():
    return torch.randn(8, 16), torch.randint(4, (8,))


def wide_training(make_optimizer=adam, clip=None, pieces=1):
    model = wide_model()
    optimizer = make_optimizer(model.parameters())

    def step(x, y):
        for part, labels in zip(x.chunk(pieces), y.chunk(pieces), strict=True):
            loss = F.cross_entropy(model(part), labels)
            loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, small_batch, optimizer


@pytest.mark.parametrize("make_optimizer", [adam, sgd])
def test_a_weight_is_read_and_updated_in_one_sweep(make_optimizer):
    schedule = trained(lambda: wide_training(make_optimizer))
    assert {"panel_update", "shared_sweep", "epilogue", "small_steps", "loops"} <= fusions(schedule)
    assert schedule.work_bytes < WEIGHT_BYTES / 2


def test_with_every_fusion_off_the_results_are_the_same(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_DISABLE_FUSIONS", "all")
    schedule = trained(wide_training)
    assert not fusions(schedule)
    assert schedule.work_bytes > WEIGHT_BYTES


def test_a_clipped_gradient_is_never_stored():
    schedule = trained(lambda: wide_training(clip=0.1))
    assert {"running_sum", "rebuild", "panel_update"} <= fusions(schedule)
    assert schedule.work_bytes < WEIGHT_BYTES / 2


def test_micro_batches_add_up_in_the_panel():
    schedule = trained(lambda: wide_training(pieces=2))
    assert "panel_update" in fusions(schedule)
    assert schedule.work_bytes < WEIGHT_BYTES / 2


def test_a_tied_weight_two_optimizers_and_a_moving_average_stay_fused():
    def build():
        weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        bias = nn.Parameter(torch.zeros(WIDTH))
        average = weight.detach().clone()
        optimizers = adam([weight]), sgd([bias])

        def step(x):
            loss = F.mse_loss(F.linear(F.linear(x, weight).tanh(), weight.t(), bias), x)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            average.lerp_(weight.detach(), 0.1)
            return loss.detach()

        return step, lambda: (torch.randn(4, WIDTH),), *optimizers, torch.optim.SGD([average])

    schedule = trained(build)
    assert "panel_update" in fusions(schedule)
    assert schedule.work_bytes < WEIGHT_BYTES / 2


def test_an_embedding_gradient_stays_as_rows():
    def build():
        table = nn.Embedding(WEIGHT_BYTES // 256, 64)
        optimizer = adam(table.parameters())

        def step(rows):
            loss = table(rows).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step, lambda: (torch.randint(256, (100,)) ** 2,), optimizer  # some rows come twice

    schedule = trained(build)
    assert "embedding_rows" in fusions(schedule)
    assert schedule.work_bytes < WEIGHT_BYTES / 2


def test_attention_runs_head_by_head():
    def build():
        x = nn.Parameter(torch.randn(8, 8, 256, 16))
        optimizer = sgd([x])

        def step():
            optimizer.zero_grad()
            loss = F.scaled_dot_product_attention(x, x / 4, F.layer_norm(x, (16,))).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, tuple, optimizer

    schedule = trained(build)
    assert {"chain", "epilogue", "recompute", "in_place"} <= fusions(schedule)
    assert schedule.work_bytes < 4 * 8 * 8 * 256 * 256


def test_a_normalisation_runs_row_by_row():
    def build():
        return lambda x: F.layer_norm(x, x.shape[1:]).softmax(1), lambda: (torch.randn(WIDTH, WIDTH),)

    schedule = trained(build, steps=2)
    assert "rows" in fusions(schedule)
    assert schedule.work_bytes < WEIGHT_BYTES / 2


def test_a_bad_label_leaves_fused_weights_alone():
    step, batch, optimizer = wide_training()
    step = wholestep.compile(step)
    for _ in range(3):
        step(*batch())
    parameters, _, states = tensors_of([optimizer])
    held = [*parameters, *(tensor for state in states[0] for tensor in state.values())]
    before = [tensor.clone() for tensor in held]
    x, y = batch()
    y[5] = 4
    with pytest.raises(IndexError):
        step(x, y)
    assert all(map(torch.equal, held, before))


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda p: torch.optim.Adam(p, weight_decay=0.01),
        lambda p: torch.optim.AdamW(p, amsgrad=True),
        lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9, weight_decay=0.01, nesterov=True),
    ],
    ids=["Adam", "AdamW", "SGD"],
)
def test_two_thousand_steps_follow_eager_in_float64(make_optimizer):
    torch.set_num_threads(1)

    def build():
        model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1)).double()
        optimizer = make_optimizer(model.parameters())

        def step(x):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), x.sum(1, keepdim=True).sin())
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, lambda: (torch.randn(16, 5, dtype=torch.float64),), optimizer

    assert trained(build, steps=2000, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    "make_optimizer",
    [lambda p: torch.optim.Adam(p, betas=(0.6, 0.7)), lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.7)],
    ids=["Adam", "SGD"],
)
def test_moments_come_to_rest_where_eagers_do_without_a_change_of_mode(make_optimizer):
    def body(jit):
        weight = nn.Parameter(torch.ones(20))
        optimizer = make_optimizer([weight])

        @jit
        def step(gradient):
            (weight * gradient).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            return gradient * 1e-20 * 1e-20

        for number in range(320):
            step(torch.full((20,), float(number == 0)))
        moments = [moment.tolist() for moment in optimizer.state[weight].values() if moment.dim()]
        return moments, step(torch.ones(20)).tolist()

    runs = run_both_ways(body)
    assert runs.compiled == runs.eager
    moments, subnormal = runs.compiled
    assert 0 < moments[0][0] < subnormal[0] < torch.finfo().tiny
