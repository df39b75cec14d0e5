"""Threads, signals and forks that meet a step while its tensors are pending."""

import _thread
import collections
import queue
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from conformance.harness import state
from support.eager import agrees
from support.processes import run_python
from support.steps import descend, mlp

import wholestep


def through_a_simple_queue():
    channel = queue.SimpleQueue()
    return channel.put, channel.get


def through_a_lock():
    lock, box = threading.Semaphore(0), collections.deque()
    return lambda x: (box.append(x), lock.release()), lambda: (lock.acquire(), box.popleft())[1]


def by_polling():
    box = collections.deque()

    def take():
        while not box:
            time.sleep(1e-4)
        return box.popleft()

    return box.append, take


@pytest.mark.parametrize("channel", [through_a_simple_queue, through_a_lock, by_polling])
@pytest.mark.parametrize("read", [lambda x: x.tolist(), lambda x: (x + 0).numpy().tolist()])
def test_a_thread_that_the_step_waits_for_reads_real_values(channel, read):
    (put, take), answers = channel(), queue.SimpleQueue()
    reader = threading.Thread(target=lambda: [answers.put(read(take())) for _ in range(6)])
    reader.start()

    @wholestep.compile
    def step(x):
        put(x * 2)
        return answers.get()

    assert [step(torch.full((2,), float(i))) for i in range(6)] == [[2.0 * i] * 2 for i in range(6)]
    reader.join()


@pytest.mark.parametrize(
    "start", [lambda run: threading.Thread(target=run).start(), lambda run: _thread.start_new_thread(run, ())]
)
def test_a_thread_that_the_step_starts_reads_real_values(start):
    answers = queue.SimpleQueue()

    @wholestep.compile
    def step(x):
        y = x + 1
        start(lambda: answers.put(y.sum().item()))
        return answers.get()

    assert [step(torch.full((2,), float(i))) for i in range(4)] == [2, 4, 6, 8]


@agrees()
def test_another_thread_overwrites_a_batch_that_the_step_has_read(jit):
    batch = torch.zeros(3)

    @jit
    def step():
        result = batch.exp()
        pool.submit(batch.add_, 1).result()
        return result + batch

    with ThreadPoolExecutor(1) as pool:
        return [step() for _ in range(4)]


@agrees()
def test_a_pool_runs_backward_and_another_compiled_function(jit):
    model = mlp(3, 4, 1)
    optimizer, loss_of = (
        torch.optim.SGD(model.parameters(), lr=0.1),
        wholestep.compile(lambda y: y.square().sum()),
    )

    @jit
    def step(x):
        optimizer.zero_grad()
        loss = pool.submit(loss_of, model(x)).result()
        pool.submit(loss.backward).result()
        optimizer.step()
        return loss.detach()

    with ThreadPoolExecutor(1) as pool:
        return [step(torch.randn(5, 3)) for _ in range(6)], state(model)


def test_a_monitor_sees_only_gradients_that_were_computed(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_REPLAY", "0")
    weight, seen, done = torch.ones(64, requires_grad=True), [], threading.Event()
    optimizer = torch.optim.SGD([weight], lr=0)

    def monitor():
        while not done.is_set():
            if (grad := weight.grad) is not None:
                seen.append(grad.eq(3).all().item())

    step = wholestep.compile(lambda: (descend(optimizer, (weight * 3).sum()), time.sleep(1e-4)))
    thread = threading.Thread(target=monitor)
    thread.start()
    while len(seen) < 200 or wholestep.stats(step).calls < 50:
        step()
    done.set()
    thread.join()
    assert all(seen)


def test_threads_that_mind_their_own_tensors_break_nothing_and_keep_no_mode():
    done, stacks = threading.Event(), []

    def work():
        while not done.is_set():
            torch.ones(3).sum().item()
            time.sleep(1e-4)
        for _ in range(300):
            torch.ones(3)
        stacks.append(torch._C._len_torch_function_stack())

    threads = [threading.Thread(target=work), threading.Thread(target=done.wait)]
    step = wholestep.compile(lambda x: (x.sin(), time.sleep(0.02), x.cos())[::2], fullgraph=True)
    replayed = wholestep.compile(lambda x: x.sin())
    for thread in threads:
        thread.start()
    try:
        for _ in range(5):
            step(torch.ones(3)), replayed(torch.ones(3))
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert (stacks, wholestep.stats(step).graphs) == ([0], 1)
    assert wholestep.stats(replayed).replays


def test_a_process_ends_cleanly_with_threads_that_had_to_wait():
    result = run_python("""
        import threading, time, torch, wholestep
        def spin():
            while True:
                time.sleep(0.001)
        threading.Thread(target=spin, daemon=True).start()
        @wholestep.compile
        def step(x):
            y = x * 2
            thread = threading.Thread(target=lambda: print(y.item()))
            thread.start()
            thread.join()
        step(torch.tensor(4))
    """)
    assert (result.stdout, result.stderr) == ("8\n", "")


@pytest.mark.parametrize("set_inside", [False, True])
def test_a_signal_at_any_line_of_the_step_reads_real_values(set_inside, monkeypatch):
    """The trace function raises the signal, so it lands in wholestep's Python and torch's as well."""
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
    latest, seen = [], []

    def handler(*_):
        seen.extend(x.tolist() for x in latest)

    @wholestep.compile
    def step(x):
        if set_inside:
            signal.signal(signal.SIGUSR1, handler)
        latest[:] = [x + 1]
        return F.softmax(latest[0], 0).sum().item()

    previous = signal.signal(signal.SIGUSR1, (lambda *_: None) if set_inside else handler)
    try:
        for delay in range(1, 1500, 7):
            latest.clear()
            with_signal_after(delay, step, torch.full((2,), float(delay)))
            assert all(values == [delay + 1] * 2 for values in seen)
            seen.clear()
            assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, previous)


def with_signal_after(lines, function, *args):
    def trace(*_):
        nonlocal lines
        if (lines := lines - 1) == 0:
            signal.raise_signal(signal.SIGUSR1)
        return trace

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(tracer)


def test_a_forked_child_can_start_threads_that_eager_had_not():
    run_python(
        """
        import multiprocessing, torch, wholestep
        @wholestep.compile
        def step(x):
            for _ in range(30):
                x = x / (1 + x * x) + 0.5
            return x
        for _ in range(5):
            step(torch.randn(3, 80, 80))
        context = multiprocessing.get_context("fork")
        child = context.Process(target=lambda: torch.ones(1 << 20).sin(), daemon=True)
        child.start()
        child.join(30)
        assert child.exitcode == 0
        step(torch.randn(3, 80, 80))
        """,
        OMP_NUM_THREADS="2",
    )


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

    @wholestep.compile(fullgraph=True)  # or on a slow machine some call would be timed eagerly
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
