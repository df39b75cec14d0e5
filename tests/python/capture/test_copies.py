"""Long runs, huge graphs, copies, forks and the end of the process. benchmarks/soak.py has the full sizes."""

import copy
import gc
import io
import runpy
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.processes import run_python
from torch import nn

import wholestep

SOAK = Path(__file__).parents[3] / "benchmarks" / "soak.py"
soak = runpy.run_path(str(SOAK))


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


def test_a_loop_of_100000_operators_runs_in_pieces_on_a_small_stack():
    run_python("""
        import concurrent.futures, threading, torch, wholestep
        weight = torch.linspace(0.5, 1, 4, dtype=torch.float64, requires_grad=True)
        def step():
            x = weight
            for _ in range(50_000):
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


def test_eight_processes_survive_kills_and_damaged_files():
    printed = run_python(f"import runpy; print(runpy.run_path({str(SOAK)!r})['faults'](2)['right'])").stdout
    assert int(printed) >= 10


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def forward(self, x):
        self.optimizer.zero_grad()
        loss = F.mse_loss(self.layer(x), x)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class DecoratedLearner(Learner):
    @wholestep.compile
    def forward(self, x):
        return super().forward(x)


def with_compiled_forward():
    learner = Learner()
    learner.forward = wholestep.compile(learner.forward)
    return learner


def with_compiled_part():
    learner = Learner()
    learner.layer = wholestep.compile(learner.layer)
    return learner


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize(
    ("make", "step_of"),
    [
        (lambda: wholestep.compile(Learner()), lambda model: model),
        (DecoratedLearner, lambda model: model.forward),
        (with_compiled_forward, None),  # pickle saves a bound method by name, so it loads as the plain one
        (with_compiled_part, lambda model: model.layer),
    ],
    ids=["module", "decorated", "forward", "part"],
)
def test_a_copy_of_a_compiled_model_is_compiled_and_trains_on_its_own(make, step_of, duplicate):
    x, eager, model = torch.randn(8, 4), Learner(), make()
    eager.load_state_dict(model.state_dict())
    for _ in range(6):
        eager(x), model(x)
    twin, weight = duplicate(model), model.layer.weight.detach().clone()
    for _ in range(6):
        torch.testing.assert_close(twin(x), eager(x))
    assert torch.equal(model.layer.weight, weight)
    assert not step_of or wholestep.stats(step_of(twin)).compiles


def test_forked_workers_run_compiled_steps_and_the_process_ends_cleanly():
    result = run_python(
        """
        import atexit, threading, torch, wholestep
        from torch.utils.data import DataLoader
        model = torch.nn.Linear(512, 512)
        optimizer = torch.optim.Adam(model.parameters())
        augment = wholestep.compile(lambda x: (x * 2).tanh())

        @wholestep.compile
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        data = torch.randn(8, 256, 512)
        for _ in range(4):  # so that OpenMP's threads exist at the fork
            step(augment(data[0]))
        def collate(batch):
            assert torch.allclose(augment(batch[0][:7]), (batch[0][:7] * 2).tanh(), atol=1e-6)
            return augment(batch[0])
        loader = DataLoader(data, num_workers=2, collate_fn=collate, multiprocessing_context="fork")
        for got, x in zip(loader, data, strict=True):
            torch.testing.assert_close(got, (x * 2).tanh())
            step(got)

        @wholestep.compile
        def epoch():  # it forks while a write to the data is pending
            data.neg_()
            return [(step(x), x + 0)[1] for x in loader]
        torch.testing.assert_close(torch.stack(epoch()), (data * 2).tanh())

        unfinished = wholestep.compile(model)(data[0])  # its autograd graph is alive at exit
        def at_exit():
            for _ in range(3):
                step(data[0, :3])
            print(int(optimizer.state[model.weight]["step"]))
        atexit.register(at_exit)
        """,
        OMP_NUM_THREADS="2",
    )
    assert result.stdout == "23\n"
    assert not [line for line in result.stderr.splitlines() if "Error" in line or "wholestep" in line]
