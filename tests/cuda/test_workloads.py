"""The benchmark's workloads on a GPU. The slow ones run only with WHOLESTEP_CUDA_SWEEP=1."""

import os

import pytest
import torch
from support.eager import run_both_ways
from workloads import WORKLOADS

import wholestep

QUICK = {"input_adam", "ppo"}
NAMES = [name for name in WORKLOADS if name in QUICK or os.environ.get("WHOLESTEP_CUDA_SWEEP") == "1"]


@pytest.mark.parametrize("name", NAMES)
def test_losses_follow_eagers(name):
    def body(jit):
        with torch.device("cuda"):
            step, batch = WORKLOADS[name][1]()
        step = jit(step)
        return [step(*batch()).item() for _ in range(6)]

    runs = run_both_ways(body)
    torch.testing.assert_close(runs.eager, runs.compiled, rtol=5e-3, atol=1e-4)
    stats = wholestep.stats(runs.step)
    assert stats.compiles and stats.graphs == 1 and not stats.breaks
