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

# A real allocator's blocks and cuBLAS's workspaces are large, so there the model must be too.
WIDTH = 4096 if "simulated_gpu" not in sys.modules else 192
OUR_CUBLAS_WORKSPACE = 6 << 20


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


@pytest.mark.parametrize(("rows", "autocasts"), [(8, False), (WIDTH * 2, False), (WIDTH * 2, True)])
def test_a_step_starts_in_the_memory_that_eager_needs(rows, autocasts):
    def train(jit):
        training = Training(jit, layers=layers, optimizer=optimizer, **options)
        batch = training.batch(rows)
        losses = [training.step(*batch).item() for _ in range(5)]
        return losses, wholestep.stats(training.step).replays if jit is wholestep.compile else None

    def layers():
        hidden = [layer for _ in range(6) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
        return nn.Linear(16, WIDTH), *hidden, nn.Linear(WIDTH, 4)

    def optimizer(parameters, lr):
        return torch.optim.Adam(parameters, 1e-4, fused=True)  # which needs the least

    options = {"around": autocasting} if autocasts else {}
    free_memory()
    torch.cuda.reset_peak_memory_stats()
    wanted, _ = train(lambda step: step)
    free_memory()
    with at_most(torch.cuda.max_memory_reserved() + OUR_CUBLAS_WORKSPACE):
        losses, replays = train(wholestep.compile)
    assert losses == pytest.approx(wanted, 2e-2 if autocasts else 1e-4) and replays


def test_running_out_of_memory_loses_nothing():
    def script(training):
        batch = training.run(5).batch()
        if training.step != training.update:
            free_memory()
            with at_most(torch.cuda.memory_reserved() + (1 << 20)), pytest.raises(torch.OutOfMemoryError):
                training.step(*batch)
        training.run(2)

    compare(script)
