"""The public behaviour of wholestep.compile: reports, refusals, fallbacks and interrupts."""

import signal
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.eager import run_both_ways
from support.processes import run_python
from torch import nn

import wholestep

SPARSE, COMPLEX, DEEP = torch.eye(3).to_sparse(), torch.ones(3, dtype=torch.cfloat), torch.ones([1] * 9)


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
        (lambda x: torch.mm(SPARSE, x), "its argument 1 has the layout torch.sparse_coo"),
        (
            lambda x: x * COMPLEX,
            "its argument 2 has the dtype torch.complex64",
        ),
        (lambda x: torch.add(x, other=DEEP), "its argument other has 9 dimensions"),
        (lambda x: torch.vmap(torch.sin)(x), "it is called under torch.func"),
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


def test_a_plain_backward_does_not_need_the_engine(monkeypatch):
    monkeypatch.setattr(wholestep.capture.autograd, "run_engine", None)
    layer = nn.Linear(3, 2)

    @wholestep.compile
    def step(x):
        (slope,) = torch.autograd.grad(layer(x)[:, 0].tanh().sum(), x, create_graph=True)
        (slope @ layer.weight.t()).square().sum().backward()

    step(torch.ones(4, 3, requires_grad=True))
    assert layer.weight.grad.any()


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="callable, not int"):
        wholestep.compile(3)
    with pytest.raises(TypeError, match="not builtin_function"):
        wholestep.stats(len)


def test_a_long_list_of_indices_is_data():
    data, step = torch.randn(40, 2), wholestep.compile(lambda x, rows: x[rows] * 2)
    for _ in range(70):
        rows = torch.randperm(40)[:20].tolist()
        torch.testing.assert_close(step(data, rows), data[rows] * 2)
    assert (wholestep.stats(step).compiles, wholestep.stats(step).graphs) == (1, 1)


def test_another_mode_means_one_warning_and_eager():
    step = wholestep.compile(lambda: torch.ones(2) * 2)
    with pytest.warns(RuntimeWarning, match="runs eagerly") as caught, torch.device("meta"):
        assert step().is_meta
        assert step().is_meta
    assert len(caught) == 1


def test_without_a_compiler_there_is_one_warning_and_the_right_result(tmp_path):
    source = """
        import torch, wholestep
        weight = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.25)
        @wholestep.compile
        def step():
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()
        for _ in range(40):
            step()
        print(weight.tolist(), wholestep.stats(step).compiles)
    """
    result = run_python(
        source, PATH=str(tmp_path), CC="", WHOLESTEP_CC="", WHOLESTEP_CACHE_DIR=str(tmp_path / "cache")
    )
    assert result.stdout == "[-9.0, -9.0, -9.0] 0\n"
    assert result.stderr.count("no C compiler:") == 1


def test_a_long_loop_does_not_hold_every_batch(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")

    @wholestep.compile
    def step():
        return sum(torch.empty(64 << 20, dtype=torch.uint8)[:: 8 << 20].mul(0).sum() + 1 for _ in range(40))

    assert step().item() == 40
    assert "dropped" in wholestep.stats(step).breaks[0].reason


@pytest.fixture
def interruptible():
    """A process that was started in the background ignores Ctrl-C."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("interpret", ["0", "1"])
def test_ctrl_c_at_any_line_leaves_a_prefix_of_the_step(interpret, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", interpret)
    monkeypatch.setenv("WHOLESTEP_REPLAY", "0")
    first, second, weight = torch.zeros(()), torch.zeros(()), torch.ones(3, requires_grad=True)

    @wholestep.compile
    def step():
        first.add_(1)
        weight.grad = None
        loss = F.softmax(weight, 0).sum() + weight.sum()
        loss.backward()
        second.add_(1)
        return loss

    def interrupt_after(lines):
        def trace(*_):
            nonlocal lines
            if (lines := lines - 1) == 0:
                signal.raise_signal(signal.SIGINT)
            return trace

        return trace

    step(), step()
    interrupts = 0
    for lines in range(1, 3000, 1 if interpret == "0" else 13):
        first.zero_(), second.zero_()
        tracer = sys.gettrace()
        try:
            sys.settrace(interrupt_after(lines))
            step()
            break
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(tracer)
            assert (first.item(), second.item()) in ((0, 0), (1, 0), (1, 1))
            assert weight.grad is None or torch.allclose(weight.grad, torch.ones(3))
            assert torch.is_grad_enabled()
        step()
        assert wholestep.stats(step).graphs == 1
        assert not torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
    assert interrupts > 5


@pytest.mark.parametrize("replays", [False, True])
def test_a_large_gradient_is_refilled_only_if_nothing_else_holds_it(replays, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_REPLAY", str(int(replays)))
    layer = nn.Linear(256, 256)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)

    @wholestep.compile
    def step(x):
        optimizer.zero_grad()
        layer(x).sum().backward()
        optimizer.step()

    def address_after(value):
        step(torch.full((2, 256), value))
        assert layer.weight.grad.eq(2 * value).all()
        return layer.weight.grad.data_ptr()

    for _ in range(5 if replays else 0):  # a watch holds the old gradient
        address_after(0.0)
    assert bool(wholestep.stats(step).replays) == replays
    assert len({address_after(float(value)) for value in range(6)}) == 1
    for keep in (lambda grad: grad, lambda grad: grad[1], lambda grad: grad.detach().numpy()):
        address_after(1.0)
        kept = keep(layer.weight.grad)
        address_after(2.0)
        assert (kept == 2).all()
    storage = layer.weight.grad.untyped_storage()
    assert address_after(3.0) != storage.data_ptr()
