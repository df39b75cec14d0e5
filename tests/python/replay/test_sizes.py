"""Steps whose sizes change: one program and one plan serve them, and results stay eager's."""

import copy
import gc
import os
import random
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from fuzz import sizes
from torch import nn

import wholestep
from wholestep import _core
from wholestep.capture import learn

pytestmark = pytest.mark.usefixtures("deterministic")


def lengths(low, high, count, seed=0):
    chooser = random.Random(seed)
    return [chooser.randint(low, high) for _ in range(count)]


def outcome(function, args):
    torch.manual_seed(1)
    try:
        return function(*args), torch.rand(())
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
        return type(error)


def follows_eager(function, calls, fullgraph=False):
    step = wholestep.compile(function, fullgraph=fullgraph)
    for args in calls:
        want, got = outcome(function, args), outcome(step, args)
        assert want is got or not isinstance(want, type), (want, got)
        if not isinstance(want, type):
            torch.testing.assert_close(got, want, equal_nan=True, check_stride=True)
    return step


def rows(counts):
    return [(torch.randn(count, 3),) for count in counts]


def train(model, loss_of, batches):
    """The compiled step, once it has trained the model as eager trains a copy."""

    def step_for(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)

        def step(*batch):
            optimizer.zero_grad()
            loss = loss_of(model, *batch)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    twin = copy.deepcopy(model.double())
    eager, step = step_for(twin), wholestep.compile(step_for(model))
    for batch in batches:
        torch.testing.assert_close(outcome(step, batch), outcome(eager, batch), equal_nan=True)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    return step


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.fixture
def learned(monkeypatch):
    """The functions that have been learned."""
    functions, recipe = [], learn._recipe
    monkeypatch.setattr(
        learn, "_recipe", lambda function, *rest: functions.append(function) or recipe(function, *rest)
    )
    return functions


def test_one_program_and_one_plan_serve_every_batch_size():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 4))
    batches = [(doubles(n, 3), torch.randint(4, (n,))) for n in lengths(5, 300, 60)]
    stats = wholestep.stats(train(model, lambda model, x, y: F.cross_entropy(model(x), y), batches))
    assert stats.compiles == 1
    assert stats.replays > 35


def test_three_axes_vary_at_once_in_attention():
    def loss_of(model, x, memory):
        scale = x.size(1) ** -0.5
        return (
            model(
                x, memory, tgt_mask=nn.Transformer.generate_square_subsequent_mask(x.size(1), dtype=x.dtype)
            )
            .sin()
            .mean()
            * scale
        )

    shapes = zip(lengths(2, 9, 70, 1), lengths(3, 30, 70, 2), lengths(3, 30, 70, 3), strict=True)
    batches = [(doubles(count, a, 8), doubles(count, b, 8)) for count, a, b in shapes]
    stats = wholestep.stats(train(nn.TransformerDecoderLayer(8, 2, 16, batch_first=True), loss_of, batches))
    assert stats.compiles == 1
    assert stats.replays > 20


def test_lengths_that_strides_round_need_no_learning_once_they_are_known(learned):
    model = nn.Sequential(
        nn.Conv1d(2, 4, 5, stride=3), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(4, 2, 3, padding=1)
    )
    batches = [(doubles(3, 2, n),) for n in [*lengths(40, 900, 40), *lengths(200, 700, 30, seed=1)]]

    def watched():
        for call, batch in enumerate(batches):
            if call == 40:
                learned.clear()
            yield batch

    stats = wholestep.stats(train(model, lambda model, x: model(x).square().mean(), watched()))
    assert (stats.compiles, learned) == (1, [])
    assert stats.replays > 35


def test_sizes_that_depend_on_values_share_their_code():
    def loss_of(model, x):
        scores = model[0](x)[:, 0]
        (chosen,) = torch.where(scores > scores.median().detach() - x[0, 0] / 16)
        return (model[1](x[chosen]) * scores[chosen, None]).sin().mean()

    model = nn.ModuleList([nn.Linear(3, 1), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))])
    step = train(model, loss_of, [(doubles(200, 3),) for _ in range(150)])
    assert wholestep.stats(step).compiles <= 3
    assert "n0" in str(wholestep.explain(step))


def test_an_index_that_changes_is_served_by_one_program():
    x = torch.randn(4, 50)
    step = follows_eager(
        lambda x, k: x.softmax(1)[:, k].sum() + x[0, k], [(x, k) for k in [*lengths(2, 49, 60), 0, 50, -1]]
    )
    assert wholestep.stats(step).compiles <= 2
    assert wholestep.stats(step).replays > 30


# Each is linear, or constant, over the first lengths, and then is not.
TRAPS = {
    "a slice that clamps": lambda x: x[:45].tanh().sum(0) + x[:45].size(0),
    "an index that falls outside": lambda x: x.tanh() + x[9],
    "a branch on a size": lambda x: x.tanh() * (2 if len(x) == 23 or len(x) > 60 else 3),
    "a remainder": lambda x: x.tanh().view(-1, 2, 3).sum(1),
    "a share of the rows": lambda x: x[: int(len(x) * 0.3)].exp().sum(0) / len(x),
    "a size as text": lambda x: x.tanh() * len(f"{x.size(0)}") * int(str(len(x))[0]),
    "a squeeze": lambda x: x.tanh().squeeze().sum(0),
    "a size that is equal by chance": lambda x: x.tanh() + (x.shape == (22, 3)) + (len(x) == x.size(1)),
    "a count of pieces": lambda x: x.tanh() * len(x.split(44)),
    "a constant that Python reads": lambda x: x.tanh() * (torch.arange(len(x)) > 44).sum().item(),
    "a returned view": lambda x: (x.tanh()[:45].t(), x.shape, len(x) // 2),
}


@pytest.mark.parametrize("function", TRAPS.values(), ids=TRAPS)
def test_what_held_for_the_first_sizes_is_not_taken_for_granted(function):
    even = [2 * n for n in lengths(5, 20, 24)]
    follows_eager(function, rows([*even, 23, 22, 21, 46, 44, 45, 61, 90, 9, 3, 2, 1, 0, 30, 50]))


def test_a_length_that_always_matched_a_convolutions_may_not():
    weight = torch.randn(1, 1, 3)
    calls = [
        (torch.randn(1, 1, n), torch.randn((n - 1) // 2 + (call > 30)))
        for call, n in enumerate(lengths(20, 90, 36))
    ]
    step = follows_eager(lambda x, y: (F.conv1d(x, weight, stride=2) + y).tanh(), calls)
    assert wholestep.stats(step).replays > 5


def test_two_sizes_that_were_always_equal_may_part():
    calls = [
        (torch.randn(n, 3), torch.randn(n + (call > 20), 3)) for call, n in enumerate(lengths(4, 40, 30))
    ]
    follows_eager(lambda x, y: (x @ y.t()).tanh()[:, : len(x)].sum(1), calls)
    follows_eager(lambda x, y: (x + y).tanh(), calls)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, z: x.mean() + x.var(),
        lambda x, y, z: (y[:, None] * z).mean(),
        lambda x, y, z: torch.cdist(y[:, None], z[:, None]).std(),
    ],
)
def test_two_sizes_that_always_had_one_product_may_not(function):
    shapes = [(n, 720 // n) for n in (2, 360, 3, 4, 5, 6, 8, 9, 10, 12, 15, 16, 18, 20, 24, 30, 45, 80)]
    follows_eager(
        function, [(torch.rand(n, m), torch.rand(n), torch.rand(m)) for n, m in [*shapes, (7, 11), (50, 19)]]
    )


@pytest.mark.parametrize("least", [2, 5], ids=["empty", "three rows"])
def test_a_slice_that_either_size_has_clamped_alike_may_grow(least):
    def gradient(x, y):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.exp()[2 : len(y)].sin().sum(), x)[0]

    others = 34, 7, 19, 12, 27, 9, 16, 23
    pairs = [pair for other in others for pair in ((least, other), (other + 1, least))]
    follows_eager(gradient, [(torch.randn(n, 3), torch.randn(m)) for n, m in [*pairs, (14, 8), (10, 20)]])


def test_a_diagonal_that_either_size_has_limited_alike_may_grow():
    shapes = [shape for other in (34, 7, 19, 12, 27, 9, 16, 23) for shape in ((4, other), (other + 1, 4))]
    calls = [(torch.randn(shape),) for shape in [*shapes, (14, 8), (10, 20)]]
    follows_eager(lambda x: x.exp().diagonal().mean() + x.trace(), calls)


def test_a_remainder_that_has_always_been_the_same_may_change():
    sizes = 2, 60, 3, 4, 5, 6, 10, 12, 15, 20, 30, 7, 11, 50
    follows_eager(lambda x: x.tanh().roll(121, 0), rows(sizes))
    follows_eager(lambda x: x.tanh().roll(-119, 0), rows(sizes))


def test_the_longest_window_of_an_adaptive_pooling_comes_and_goes():
    sizes = 31, 45, 32, 33, 35, 36, 40, 34, 37, 38, 44
    follows_eager(lambda x: F.adaptive_avg_pool1d(x.t(), 30) + F.adaptive_max_pool1d(x.t(), 30), rows(sizes))


def test_an_error_names_the_size_of_its_own_call():
    step = wholestep.compile(lambda x, index: x.tanh()[index])
    for n in [*lengths(10, 40, 20), 25]:
        step(torch.randn(n), torch.tensor([n - 1]))
    with pytest.raises(IndexError, match="with size 26"):
        step(torch.randn(26), torch.tensor([26]))


def test_a_size_keeps_its_identity_in_a_shape():
    """The watch follows sizes by their addresses."""
    size = int("1000")
    shape = torch.Size([size, 2])
    assert all(
        x is size
        for x in (shape[0], shape[:1][0], (shape + (1,))[0], ((1,) + shape)[1], (shape * 2)[2])  # noqa: RUF005
    )


def test_a_short_last_batch_costs_no_compile():
    step = follows_eager(lambda x: x.tanh().sum(0), rows([16, 16, 16, 16, 5] * 12))
    assert wholestep.stats(step).compiles == 1


def test_a_shape_that_keeps_coming_gets_code_of_its_own():
    step = follows_eager(lambda x: x.tanh().sum(0), rows([*lengths(5, 60, 20), *[32] * 300, 33]))
    assert [_core.describe_sizes(program) is None for program in step._programs] == [True, False]
    assert step._programs[0].runs > 20


def test_sizes_that_only_grow_are_seldom_learned(learned):
    step = follows_eager(lambda x: x.sin().cumsum(0)[-1], rows(range(5, 300)), fullgraph=True)
    assert step._watches < 20
    assert len(learned) < 50


def test_a_cotangent_with_a_history_passes_through_a_resized_template():
    def function(x, cotangent):
        (gradient,) = torch.autograd.grad(x.t() + 1, x, cotangent * 2)
        return gradient.detach(), gradient.requires_grad

    shapes = lengths(4, 40, 12)
    follows_eager(
        function, [(torch.randn(n, 3).requires_grad_(), torch.randn(3, n).requires_grad_()) for n in shapes]
    )


def test_explain_shows_which_axes_vary():
    step = follows_eager(lambda x: x.tanh().sum(0), rows([*lengths(6, 40, 20), 5, 41]))
    assert "tanh is given float32[n0, 3], with n0 from 5 to 41" in str(wholestep.explain(step))


def test_ever_new_sizes_keep_no_objects():
    step, chooser = wholestep.compile(lambda x, y: (x.tanh() @ y).sum()), random.Random(0)

    def blocks_after(calls):
        for _ in range(calls):
            step(torch.ones(chooser.randint(2, 200), 3), torch.ones(3, chooser.randint(2, 200)))
        gc.collect()
        return sys.getallocatedblocks()

    first = blocks_after(3000)
    assert blocks_after(3000) - first < 1000


def test_the_cache_serves_a_later_process_with_other_sizes(tmp_path):
    script = """
        import sys, torch, wholestep
        step = wholestep.compile(lambda x: x.tanh().softmax(0).sum(1))
        for n in sys.argv[1:]:
            step(torch.randn(int(n), 5))
        assert wholestep.stats(step).compiles == 1
    """
    entries = []
    for counts in ("30 45 50 61 38 41", "55 33 47 40 59 36"):
        command = [sys.executable, "-c", textwrap.dedent(script), *counts.split()]
        subprocess.run(command, check=True, env=os.environ | {"WHOLESTEP_CACHE_DIR": str(tmp_path)})
        entries.append(sorted(tmp_path.rglob("*.so")))
    assert len(entries[0]) == 1 and entries[0] == entries[1]


@pytest.mark.parametrize(("compiles", "count"), [(False, 10), (True, 3)], ids=["interpreted", "compiled"])
def test_random_steps_match_eager_as_their_sizes_change(compiles, count):
    outcomes = [sizes.check(seed, compiles) for seed in range(count)]
    assert [problem for problem, _ in outcomes if problem] == []
    assert sum(replayed for _, replayed in outcomes) > 3 * count
