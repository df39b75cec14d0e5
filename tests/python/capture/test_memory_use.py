"""What a step keeps alive, during a call and over many. benchmarks/soak.py has the full sizes."""

import gc
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from support.steps import leaf
from torch import nn

import wholestep

soak = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "soak.py"))


@pytest.mark.parametrize("replay", ["0", "1"])
@pytest.mark.parametrize(("name", "count"), [("calls", 3000), ("optimizers", 1500)])
def test_repetition_leaks_nothing(name, count, replay, monkeypatch):
    """One leak for each repetition would exceed these bounds, and Python's own caches do not."""
    monkeypatch.setenv("WHOLESTEP_REPLAY", replay)
    growth = soak[name](count)
    assert growth["compiles"] in (1, 2)
    assert abs(growth["references"]) < 100
    assert growth["objects"] < 100
    assert growth["Python blocks"] < count / 2
    assert growth["open files"] <= 0


def test_a_dropped_step_frees_its_model_and_unloads_its_code():
    def libraries():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("\n")

    def train():
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        step = wholestep.compile(lambda: optimizer.step(lambda: model(torch.ones(4)).sum().backward()))
        for _ in range(6):
            step()
        assert wholestep.stats(step).compiles
        return weakref.ref(model.weight), weakref.ref(step)

    train()
    before = libraries()
    references = [reference for _ in range(20) for reference in train()]
    assert libraries() < before + 20
    assert not any(reference() is not None for reference in references)


def test_a_result_written_in_place_with_a_function_of_itself_is_freed():
    def step(x):
        y = x * 2
        return y.sub_(1 / y)

    storage = weakref.ref(wholestep.compile(step)(leaf(3)).untyped_storage())
    assert storage() is None


def test_learning_a_call_keeps_none_of_its_scratch_tensors():
    x = torch.randn(37, 41, requires_grad=True)
    wholestep.compile(lambda: x.exp().softmax(1).sum().backward())()
    gc.collect()
    assert (
        sum(type(y) is torch.Tensor and y.shape == x.shape for y in gc.get_objects()) == 2
    )  # x and its grad


def test_a_long_loop_does_not_hold_every_batch(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")

    @wholestep.compile
    def step():
        return sum(torch.empty(64 << 20, dtype=torch.uint8)[:: 8 << 20].mul(0).sum() + 1 for _ in range(40))

    assert step().item() == 40
    assert "dropped" in wholestep.stats(step).breaks[0].reason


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
