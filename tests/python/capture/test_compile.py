"""The public behaviour of wholestep.compile: its arguments, and the breaks and delegates that it reports."""

import warnings

import pytest
import torch
from support.eager import run_both_ways
from support.processes import run_python

import wholestep

SPARSE, EIGHT_BITS, DEEP = torch.eye(3).to_sparse(), torch.ones(3).to(torch.float8_e5m2), torch.ones([1] * 9)


def test_a_break_names_its_reason_and_line():
    def step(x):
        y = x.exp()
        return y * y.sum().item()

    compiled = wholestep.compile(step)
    compiled(torch.ones(3))
    stats = wholestep.stats(compiled)
    assert (stats.calls, stats.graphs) == (1, 2)
    assert stats.breaks == (
        ("item needs a value that the step computes", __file__, step.__code__.co_firstlineno + 2),
    )


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: torch.sin(SPARSE) * x, "its argument 1 has the layout torch.sparse_coo"),
        (lambda x: x.type_as(EIGHT_BITS), "its argument 2 has the dtype torch.float8_e5m2"),
        (lambda x: torch.add(x, other=DEEP), "its argument other has 9 dimensions"),
        (lambda x: x.view(torch.uint8) + 1, "a view whose dtype has another size"),
        (lambda x: x.resize_(2), "it works on a tensor's memory directly"),
    ],
)
def test_a_call_that_cannot_be_recorded_says_why(call, reason):
    step = wholestep.compile(lambda x: call(x * 2))
    step(torch.ones(3, 3))
    assert reason in wholestep.stats(step).breaks[0].reason


def test_fullgraph_refuses_a_break_but_not_a_last_read():
    with pytest.raises(wholestep.GraphBreakError, match=r"test_compile\.py:\d+: item"):
        wholestep.compile(lambda x: x * x.exp().sum().item(), fullgraph=True)(torch.ones(3))
    last_read = wholestep.compile(fullgraph=True)(lambda x: (x * 2).sum().item())
    assert last_read(torch.ones(3)) == 6


def test_a_delegated_operator_is_named_and_runs_inside_the_program():
    step = wholestep.compile(lambda x: torch.special.bessel_j0(x * 2) + 1)
    for _ in range(3):
        x = torch.randn(5)
        torch.testing.assert_close(step(x), torch.special.bessel_j0(x * 2) + 1)
    stats = wholestep.stats(step)
    assert (stats.compiles, stats.graphs, stats.breaks) == (1, 1, ())
    assert stats.delegated == ("aten.special_bessel_j0.default",)


def test_state_created_after_a_closures_write_is_a_reported_break():
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.Adam([weight])

    def closure():
        weight.detach().mul_(2)
        weight.square().sum().backward()

    step = wholestep.compile(lambda: optimizer.step(closure))
    step()
    assert ["pending mutation" in found.reason for found in wholestep.stats(step).breaks] == [True]
    step()
    assert not wholestep.stats(step).breaks


def test_a_scheduler_can_be_attached_to_a_compiled_optimizer_step():
    def body(jit):
        weight = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.AdamW([weight], lr=0.1)
        optimizer.step = jit(optimizer.step)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        with warnings.catch_warnings(action="error"):
            for _ in range(4):
                weight.sin().sum().backward()
                optimizer.step()
                schedule.step()
        return weight

    runs = run_both_ways(body)
    torch.testing.assert_close(runs.compiled, runs.eager)
    assert wholestep.stats(runs.step).compiles == 1


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="callable, not int"):
        wholestep.compile(3)
    with pytest.raises(TypeError, match="not builtin_function"):
        wholestep.stats(len)


def test_a_loop_of_100000_operators_runs_in_pieces_on_a_small_stack():
    run_python("""
        import concurrent.futures, threading, torch, wholestep
        weight = torch.linspace(0.5, 1, 4, dtype=torch.float64, requires_grad=True)
        def step():
            x = weight
            for _ in range(110_000):
                x = x.sin() + weight
            return torch.autograd.grad(x.sum(), weight)
        compiled = wholestep.compile(step)
        threading.stack_size(1 << 20)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            torch.testing.assert_close(pool.submit(compiled).result(), step())
        stats = wholestep.stats(compiled)
        assert stats.graphs > 1 and "size limit" in stats.breaks[0].reason, stats
        assert "Compile the body" in wholestep.explain(compiled)
    """)
