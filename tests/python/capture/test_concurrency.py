"""Threads, signals, processes and C code that meet a step while its tensors are pending."""

import _thread
import collections
import ctypes
import importlib.util
import queue
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conformance.harness import state
from support.eager import agrees
from support.processes import run_python
from support.steps import descend, mlp
from torch import nn
from torch.utils.dlpack import to_dlpack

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


@agrees()
def test_a_storage_from_before_the_call_is_moved_to_shared_memory(jit):
    x = torch.randn(1000)
    storage = x.untyped_storage()
    return jit(lambda: (x.mul_(2) + 1, storage.share_memory_().is_shared(), x + 1))()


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


def first_float_in(capsule):
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    managed = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_float.from_address(ctypes.c_void_p.from_address(managed).value).value


@agrees()
def test_a_capsule_and_a_generators_state_hold_real_values(jit):
    @jit
    def step(x):
        saved = torch.get_rng_state().clone()
        first = torch.rand(2)
        torch.set_rng_state(saved)
        return first, torch.rand(2), first_float_in(to_dlpack(x + 1))

    return [step(torch.randn(3)) for _ in range(3)]


EXTENSION = """
#include <Python.h>
#include <ATen/dlpack.h>

extern PyObject *THPVariableClass;
static DLPackExchangeAPI *table;

static PyObject *use(PyObject *module, PyObject *capsule)
{
    table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    return Py_NewRef(CLASS);
}

static PyObject *first(PyObject *module, PyObject *tensor)
{
    DLTensor seen;
    if (table->dltensor_from_py_object_no_sync(tensor, &seen)) return NULL;
    return PyFloat_FromDouble(*(float *)seen.data);
}

static PyMethodDef functions[] = {{"use", use, METH_O}, {"first", first, METH_O}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "reader", NULL, -1, functions};
PyMODINIT_FUNC PyInit_reader(void) { return PyModule_Create(&module); }
"""


@pytest.mark.parametrize("is_linked", [True, False])
def test_an_extension_reads_real_values(is_linked, tmp_path):
    """One that is linked to torch uses its bindings unseen. The other asks the tensor's class for DLPack."""
    home, source, library = Path(torch.__file__).parent, tmp_path / "reader.c", tmp_path / "reader.so"
    source.write_text(EXTENSION)
    command = [
        "cc",
        "-shared",
        "-fPIC",
        source,
        "-o",
        library,
        f"-I{sysconfig.get_path('include')}",
        f"-I{home}/include",
    ]
    linking = (
        ["-DCLASS=THPVariableClass", f"-L{home}/lib", "-ltorch_python"] if is_linked else ["-DCLASS=Py_None"]
    )
    subprocess.run(command + linking, check=True)
    spec = importlib.util.spec_from_file_location("reader", library)
    reader = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(reader)
    reader.use(torch._C._dlpack_exchange_api() if is_linked else torch.Tensor.__dlpack_c_exchange_api__)
    step = wholestep.compile(lambda x: [reader.first(x + i) for i in range(100)])
    assert step(torch.ones(3)) == list(range(1, 101))


@pytest.mark.parametrize("layer", ["encoder", "layer", "attention"])
def test_masked_inference_takes_eagers_fast_path(layer):
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    encoder, x = nn.TransformerEncoder(block, 2).eval(), torch.randn(2, 4, 8)
    padding, bias = torch.arange(4) >= torch.tensor([[4], [2]]), torch.randn(4, 4).relu()
    function = {
        "encoder": lambda: encoder(x * 1, src_key_padding_mask=padding),
        "layer": lambda: block(x * 1, src_mask=bias),
        "attention": lambda: block.self_attn(
            x, x, x, key_padding_mask=padding | padding[:, -1:], need_weights=False
        )[0],
    }[layer]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        step = wholestep.compile(function)
        for _ in range(5):
            torch.testing.assert_close(step(), function(), equal_nan=True)
