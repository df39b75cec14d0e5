"""`auto` finds the steps of loops that mark none, leaves the rest alone, and gives eager's results."""

import copy
import gc
import linecache
import signal
import sys
import threading
import time
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conformance.harness import difference, state
from support.processes import run_python
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import wholestep
from wholestep import _core

TURNS = 24


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """So that no choice depends on what the compiler or eager took."""
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")


@pytest.fixture
def compiling(monkeypatch, deterministic):
    monkeypatch.delenv("WHOLESTEP_INTERPRET")


def parts(kind=torch.optim.Adam, *extra):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *extra, nn.Linear(8, 3)).double()
    return model, kind(model.parameters(), lr=0.01)


def batch(rows=6):
    return torch.randn(rows, 4, dtype=torch.float64), torch.randint(3, (rows,))


def batches(count=TURNS):
    return DataLoader(TensorDataset(*batch(6 * count)), batch_size=6, shuffle=True)


def found_in(program):
    """The block, once the program has given in it what it gives eagerly."""
    torch.manual_seed(0)
    wanted = program(), torch.rand(1)
    torch.manual_seed(0)
    with wholestep.auto() as steps:
        got = program(), torch.rand(1)
    assert (problem := difference(wanted, got)) is None, problem
    assert not torch._C._len_torch_function_stack() and not torch._C._len_torch_dispatch_stack()
    return steps


def source_of(step):
    return linecache.getline(step.filename, step.lineno).strip()


def phases_of(steps):
    """Of the latest graph of the only step."""
    (step,) = steps._steps()
    notes = step.compiled._observer.interpreted[0][-1]
    return {call.phase for call in notes.origins.calls}


WHOLE = {"forward", "backward", "update"}


def plain_loop():
    (model, optimizer), losses = parts(torch.optim.Adam, nn.Dropout(0.2), nn.BatchNorm1d(8)), []
    for x, y in batches():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, state(model, optimizer)


def step_function():
    model, optimizer = parts(torch.optim.AdamW)

    def train_on(x, y):
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        model.zero_grad()

    for x, y in batches():
        train_on(x, y)
    return state(model, optimizer)


def closure():
    model, optimizer = parts(torch.optim.SGD)
    for x, y in batches():

        def evaluate(x=x, y=y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        optimizer.step(evaluate)
    return state(model)


def loading_inside_the_function():
    (model, optimizer), data = parts(torch.optim.RMSprop), iter(batches())

    def advance():
        x, y = next(data)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for _ in range(TURNS):
        advance()
    return state(model, optimizer)


def physics():
    model, optimizer = parts()
    for _ in range(TURNS):
        x = batch()[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        optimizer.zero_grad()
        (slope - 1).square().mean().backward()
        optimizer.step()
    return state(model)


def adversaries():
    (maker, maker_optimizer), judge = parts(), nn.Linear(3, 1).double()
    judge_optimizer = torch.optim.Adam(judge.parameters())
    for x, _ in batches():
        fake = maker(x)
        judge_optimizer.zero_grad()
        F.softplus(judge(x[:, :3])).mean().backward()
        F.softplus(-judge(fake.detach())).mean().backward()
        judge_optimizer.step()
        maker_optimizer.zero_grad()
        F.softplus(judge(fake)).mean().backward()
        maker_optimizer.step()
    return state(maker, judge)


def unrolled():
    cell = nn.GRUCell(4, 3).double()
    optimizer = torch.optim.Adam(cell.parameters())
    for x, _ in batches():
        hidden = None
        for row in x:
            hidden = cell(row, hidden)
        optimizer.zero_grad()
        hidden.sum().backward()
        optimizer.step()
    return state(cell)


BEGINNINGS = {
    plain_loop: "loss = F.cross_entropy(model(x), y)",
    step_function: "train_on(x, y)",
    closure: "optimizer.step(evaluate)",
    loading_inside_the_function: "loss = F.cross_entropy(model(x), y)",
    physics: "(slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)",
    adversaries: "fake = maker(x)",
    unrolled: "hidden = cell(row, hidden)",
}


@pytest.mark.parametrize("program", BEGINNINGS, ids=lambda program: program.__name__)
def test_a_training_loop_is_one_graph_from_forward_to_update(program):
    steps = found_in(program)
    (step,) = steps
    assert (step.kind, source_of(step)) == ("training step", BEGINNINGS[program])
    assert step.stats.calls >= TURNS - 8
    assert (step.stats.graphs, step.stats.breaks) == (1, ())
    assert phases_of(steps) == WHOLE


def test_a_loop_with_no_module_and_no_optimizer():
    def program():
        weight = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
        for x, y in batches():
            loss = F.cross_entropy(x @ weight, y)
            loss.backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
                weight.grad = None
        return weight

    (step,) = steps = found_in(program)
    assert (step.kind, step.stats.graphs) == ("gradient step", 1)
    assert not steps._steps()[0].bounds.misses


def test_gradients_accumulate_until_the_update():
    updates = []

    def program():
        model, optimizer = parts()
        for _ in range(3):
            for number, (x, y) in enumerate(batches(22), 1):
                F.cross_entropy(model(x), y).backward()
                if number % 4 == 0 or number == 22:
                    updates.append(_core.is_recording())
                    optimizer.step()
                    optimizer.zero_grad()
        return state(model, optimizer)

    assert len(found_in(program)) == 1
    assert all(updates[-6:-1])


def attack(model, x, y, turns):
    adversarial = x.clone()
    for _ in range(turns):
        adversarial.requires_grad = True
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(adversarial), y), adversarial)
        adversarial = (adversarial.detach() + 0.01 * gradient.sign()).clamp(x - 0.05, x + 0.05)
    return adversarial


def test_an_attack_inside_a_training_loop_is_a_step_of_its_own():
    def program():
        model, optimizer = parts()
        for x, y in batches():
            loss = F.cross_entropy(model(attack(model, x, y, 5)), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return state(model)

    inner, outer = found_in(program)
    assert (inner.kind, inner.stats.graphs, outer.kind, outer.stats.graphs) == (
        "gradient step",
        1,
        "training step",
        1,
    )
    assert inner.stats.calls > 4 * TURNS


def test_the_closure_of_lbfgs_is_the_step():
    def program():
        model, (x, y) = parts()[0], batch(40)
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.05, max_iter=10)

        def evaluate():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        return [optimizer.step(evaluate).detach().float() for _ in range(2)]

    (step,) = found_in(program)
    assert step.stats.graphs == 1 and step.stats.calls > 5


def test_evaluation_is_a_forward_pass_and_a_transform_is_not():
    def program():
        model, transform = parts()[0], nn.Softmax(1)
        model(batch()[0]).sum().backward()
        with torch.no_grad():
            return [transform(model(x)) for x, _ in batches(40)]

    (step,) = found_in(program)
    assert (step.kind, step.stats.graphs) == ("forward pass", 1)


def test_a_loop_that_serves_evaluation_too():
    def program():
        (model, optimizer), losses = parts(), []
        for trains in (True, False, True, False):
            for x, y in batches(12):
                loss = F.cross_entropy(model(x), y)
                losses.append(loss.item())
                if trains:
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
        return losses, state(model)

    assert len(found_in(program)) == 1


def test_a_search_has_one_step_and_one_program(compiling):
    (step,) = found_in(lambda: [step_function() for _ in range(3)])
    assert step.stats.calls > 2 * TURNS and 1 <= step.stats.compiles <= 2


def test_data_is_loaded_with_no_mode_and_a_pause_meets_no_unrun_step():
    seen = []

    class Rows(Dataset):
        def __len__(self):
            return 2 * TURNS

        def __getitem__(self, number):
            seen.append(torch._C._len_torch_function_stack())
            return torch.randn(4, dtype=torch.float64)

    model, optimizer = parts()
    pauses = []

    def turn(x):
        model(x).sum().backward()
        optimizer.step()
        time.sleep(0.004)
        pauses.append(_core.is_recording())
        optimizer.zero_grad()

    with wholestep.auto() as steps:
        for x in DataLoader(Rows(), batch_size=2):
            turn(x)
    assert wholestep.stats(steps).graphs == 1
    assert not any(seen[-TURNS:]) and not any(pauses[-6:])


@pytest.mark.parametrize("leave", ["break", "raise", "interrupt"])
@pytest.mark.parametrize("turn", [6, 12, TURNS - 1])
def test_a_loop_may_end_in_the_middle_of_a_step(leave, turn):
    def program():
        model, optimizer = parts()
        try:
            for number, (x, y) in enumerate(batches()):
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                if number == turn and leave == "break":
                    break
                if number == turn:
                    signal.raise_signal(signal.SIGINT) if leave == "interrupt" else model(y)
                optimizer.step()
                optimizer.zero_grad()
        except (RuntimeError, KeyboardInterrupt):
            pass
        rest = [np.asarray(x.sum()) for x, _ in batches(60)]
        assert not _core.is_recording()
        return loss, rest, state(model, optimizer)

    found_in(program)


def test_leaving_the_block_runs_the_step_that_was_under_way():
    def program(block):
        torch.manual_seed(0)
        model, optimizer = parts()
        with block:
            for number, (x, y) in enumerate(batches()):
                loss = F.cross_entropy(model(x), y)
                if number == TURNS - 1:
                    break
                loss.backward()
                optimizer.step()
        return loss.detach(), state(model)

    assert difference(program(torch.enable_grad()), program(wholestep.auto())) is None


def test_blocks_nest_and_leave_nothing_behind():
    def ambient():
        return dict(vars(torch.autograd)), sys.gettrace(), sys.getprofile(), signal.getsignal(signal.SIGINT)

    before = ambient()
    with wholestep.auto() as outer:
        plain_loop()
        with wholestep.auto() as inner:
            step_function()
        with pytest.raises(RuntimeError, match="open already"), outer:
            pass
    assert (len(outer), len(inner)) == (2, 1)
    assert wholestep.stats(outer).calls == sum(step.stats.calls for step in wholestep.stats(outer).steps)
    assert ambient() == before
    calls = wholestep.stats(outer).calls
    plain_loop()
    assert wholestep.stats(outer).calls == calls


def test_a_block_keeps_no_model_alive():
    models = []

    def train():
        model, optimizer = parts()
        models.extend(map(weakref.ref, (model, model[0].weight)))
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    with wholestep.auto() as steps:
        train()
        gc.collect()
        assert len(steps) == 1 and not any(model() is not None for model in models)


def test_a_compiled_step_keeps_working(monkeypatch):
    monkeypatch.delenv("WHOLESTEP_INTERPRET")
    model, optimizer = parts()

    @wholestep.compile(fullgraph=True)
    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    with wholestep.auto() as steps:
        for x, y in batches():
            step(x, y)
            with monkeypatch.context() as patch:
                patch.setenv("WHOLESTEP_INTERPRET", "1")
                attack(model, x, y, 4)
    assert wholestep.stats(step).replays > TURNS - 6
    assert [found.kind for found in steps] == ["gradient step"]


def test_other_threads_see_whole_steps_and_may_have_blocks_of_their_own():
    model, optimizer = parts()
    sums, blocks, stop = [], [], threading.Event()

    def read():
        while not stop.wait(0.001):
            sums.append(copy.deepcopy(model)[0].weight.sum().item())

    def train():
        with wholestep.auto() as steps:
            step_function()
        blocks.append(steps)

    threads = [threading.Thread(target=read), threading.Thread(target=train)]
    with wholestep.auto() as steps:
        for thread in threads:
            thread.start()
        for x, y in batches(3 * TURNS):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        stop.set()
        for thread in threads:
            thread.join()
    assert len(steps) == len(blocks) == 1 and np.isfinite(sums).all()


def test_another_mode_and_disabling_leave_a_loop_eager_in_silence(monkeypatch):
    with warnings.catch_warnings(action="error"), wholestep.auto() as steps:
        plain_loop()
        with torch.device("cpu"):
            plain_loop()
    assert wholestep.stats(steps).graphs == 0
    monkeypatch.setenv("WHOLESTEP_DISABLE", "1")
    assert not found_in(plain_loop)


def test_a_loop_that_uses_torch_compile_is_left_to_it():
    """That changes torch.nn.Module for the rest of its process."""
    run_python("""
        import torch, wholestep
        graphs, model = [], torch.nn.Sequential(torch.nn.Linear(4, 3))
        compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
        with wholestep.auto() as steps:
            for x in torch.randn(24, 4):
                compiled(x).sum().backward()
        assert (len(steps), len(graphs)) == (0, 1), (steps, graphs)
    """)


def test_the_fast_path_of_inference_is_taken_while_a_loop_is_surveyed():
    def program():
        (model, optimizer), results = parts(), []
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
        padding = torch.tensor([[False, False, True]])
        for x, y in batches(10):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                results.append(encoder(torch.ones(1, 3, 4), src_key_padding_mask=padding))
        return results

    found_in(program)


def test_explain_lists_each_step_with_its_line_and_gain(compiling, tmp_path):
    (step,) = steps = found_in(plain_loop)
    text = wholestep.explain(steps)
    assert step.gain and f"{step.filename}:{step.lineno}: training step" in text and step.verdict in text
    text.save(tmp_path / "page.html")
    assert BEGINNINGS[plain_loop] in (tmp_path / "page.html").read_text("utf-8")
    assert "none" in wholestep.explain(wholestep.auto())
