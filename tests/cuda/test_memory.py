"""A step on a GPU whose memory is nearly full."""

import contextlib
import gc
import sys

import pytest
import torch
from torch import nn
from training import (
    Training,
    autocasting,
    compare,
)

import wholestep
from wholestep.backends import cuda

IS_SIMULATED = "simulated_gpu" in sys.modules
WIDTH = 192 if IS_SIMULATED else 2048  # a real allocator's blocks are large, so the model must be too
CUBLAS_WORKSPACE = 6 << 20 if IS_SIMULATED else 0  # a real eager step has its own


@contextlib.contextmanager
def at_most(size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def free_memory():
    gc.collect()
    cuda.release_workspaces()
    torch.cuda.empty_cache()


def layers():
    hidden = [layer for _ in range(6) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    return nn.Linear(16, WIDTH), *hidden, nn.Linear(WIDTH, 4)


def train(jit, rows, autocasts):
    """Its losses, the most memory that it took, and its count of replays."""
    free_memory()
    torch.cuda.reset_peak_memory_stats()
    options = {"around": autocasting} if autocasts else {}
    # The fused optimizer needs the least.
    training = Training(
        jit, layers=layers, optimizer=lambda x, lr: torch.optim.Adam(x, 1e-4, fused=True), **options
    )
    batch = training.batch(rows)
    losses = [training.step(*batch).item() for _ in range(4)]
    replays = jit is wholestep.compile and wholestep.stats(training.step).replays
    return pytest.approx(losses, 2e-2 if autocasts else 1e-4), torch.cuda.max_memory_reserved(), replays


@pytest.mark.parametrize(("rows", "autocasts"), [(8, False), (WIDTH * 2, True)])
def test_the_interpreter_makes_do_with_eagers_memory(rows, autocasts, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
    wanted, eagers, _ = train(lambda step: step, rows, autocasts)
    with at_most(eagers):
        assert train(wholestep.compile, rows, autocasts)[0].expected == wanted
    assert train(wholestep.compile, rows, autocasts)[1] > eagers


@pytest.mark.parametrize(("rows", "autocasts"), [(8, False), (WIDTH * 2, True)])
def test_a_program_is_checked_and_run_in_eagers_memory(rows, autocasts):
    wanted, eagers, _ = train(lambda step: step, rows, autocasts)
    with at_most(eagers + CUBLAS_WORKSPACE):
        losses, _, replays = train(wholestep.compile, rows, autocasts)
    assert losses.expected == wanted and replays


def test_running_out_of_memory_loses_nothing():
    def script(training):
        batch = training.run(5).batch()
        if training.step != training.update:
            free_memory()
            with at_most(torch.cuda.memory_reserved() + (1 << 20)), pytest.raises(torch.OutOfMemoryError):
                training.step(*batch)
        training.run(2)

    compare(script)
