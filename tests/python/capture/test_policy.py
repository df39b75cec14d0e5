"""Which calls are recorded, and which graphs compiled.

The policy reads no clock under deterministic algorithms, so these tests can say exactly what it does.
"""

import time

import pytest
import torch
import torch.nn.functional as F
from support.eager import run_both_ways
from support.steps import descend

import wholestep

pytestmark = pytest.mark.usefixtures("deterministic")


def graphs_of(step, arguments):
    return [(step(*args), wholestep.stats(step).graphs)[1] for args in arguments]


def by_rows(x):
    """Its graph has other nodes for each length."""
    return torch.stack([row.tanh() for row in x])


def test_a_step_whose_graphs_never_repeat_settles_on_eager():
    step = wholestep.compile(by_rows)
    for size in [*range(1, 40)] * 3:
        x = torch.randn(size)
        torch.testing.assert_close(step(x), x.tanh())
    stats = wholestep.stats(step)
    assert (stats.compiles, stats.graphs) == (0, 0)
    assert "eagerly" in stats.breaks[0].reason


def test_one_of_many_graphs_is_compiled_once_it_has_come_often_enough():
    step = wholestep.compile(by_rows)
    graphs_of(step, [(torch.ones(size),) for size in range(1, 40)])
    assert not any(graphs_of(step, [(torch.ones(20),)] * 200))
    graphs_of(step, [(torch.ones(20),)] * 2000)
    assert (wholestep.stats(step).compiles, wholestep.stats(step).graphs) == (1, 1)


@pytest.mark.parametrize(("function", "sizes"), [(torch.tanh, [2, 3, 4]), (by_rows, [2, 3, 4, 5, 6])])
def test_a_handful_of_shapes_are_all_compiled(function, sizes):
    step = wholestep.compile(lambda x: function(x))
    for size in sizes * 6:
        step(torch.randn(size))
    assert wholestep.stats(step).compiles == len(sizes)


def test_more_shapes_than_that_share_one_program():
    step = wholestep.compile(lambda x: x * 2)
    for size in [*range(2, 7)] * 3:
        step(torch.randn(size))
    assert (wholestep.stats(step).compiles, step._programs[0].runs) == (1, 11)


def test_a_step_that_learns_a_new_call_each_time_settles_on_eager():
    step = wholestep.compile(lambda x, rate: F.dropout(x, rate))
    graphs = graphs_of(step, [(torch.ones(3), call / 101) for call in range(1, 100)])
    assert all(graphs[:12]) and not any(graphs[40:])
    assert "faster than recording" in wholestep.stats(step).breaks[0].reason


def broken(x):
    for _ in range(3):
        x = x * x.sin().sum().item()
    return x


def test_a_step_that_settled_on_eager_is_tried_again_less_and_less_often():
    graphs = graphs_of(wholestep.compile(broken), [(torch.ones(3),)] * 4000)
    trials = [call for call in range(1, len(graphs)) if graphs[call] and not graphs[call - 1]]
    assert len(trials) >= 3 and trials[-1] - trials[-2] > trials[-2] - trials[-3]
    assert sum(map(bool, graphs)) < 0.03 * len(graphs)


def test_choices_do_not_depend_on_the_clock():
    def run(pause):
        def step(x):
            time.sleep(pause if wholestep._core.is_recording() else 0.002 - pause)
            return broken(x)

        return graphs_of(wholestep.compile(step), [(torch.ones(3),)] * 100)

    assert run(0) == run(0.002)


def test_the_faster_way_stays():
    """Only this test times anything, and one way sleeps ten times as long as the other."""
    torch.use_deterministic_algorithms(False)

    def settles_on_eager(slow_when_recorded):
        def function(x):
            time.sleep(0.05 if wholestep._core.is_recording() == slow_when_recorded else 0.005)
            return x * 2

        step = wholestep.compile(function)
        graphs = graphs_of(step, [(torch.ones(3),)] * 110)
        assert not all(graphs)
        return not any(graphs[-10:]), wholestep.explain(step)

    is_eager, text = settles_on_eager(True)
    assert is_eager and "run eagerly; recorded, it took" in text
    is_eager, text = settles_on_eager(False)
    assert not is_eager and "times as long" in text


def test_a_call_that_breaks_all_the_time_finishes_eagerly():
    def body(jit):
        weight = torch.linspace(-1, 2, 6, dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.LBFGS([weight], lr=0.1, max_iter=100)

        def closure():
            optimizer.zero_grad()
            (loss := (weight.sin() + weight.square()).sum()).backward()
            return loss

        jit(lambda: optimizer.step(closure))()
        return weight

    runs = run_both_ways(body)
    torch.testing.assert_close(runs.compiled, runs.eager)
    assert wholestep.stats(runs.step).graphs < 64
    assert "breaks too often" in wholestep.stats(runs.step).breaks[-1].reason


@pytest.mark.parametrize(("small_weights", "compiles"), [(0, [1, 2, 2, 2]), (60, [0, 1, 1, 1])])
def test_a_large_first_step_is_compiled_only_if_that_is_quick(small_weights, compiles):
    weights = [torch.ones(size, requires_grad=True) for size in [3 << 20] + [4] * small_weights]
    optimizer = torch.optim.Adam(weights)
    step = wholestep.compile(lambda: descend(optimizer, sum(x.square().sum() for x in weights)))
    assert [(step(), wholestep.stats(step).compiles)[1] for _ in range(4)] == compiles
