"""The benchmark's workloads on a GPU. The slow ones run only with WHOLESTEP_CUDA_SWEEP=1."""

import os

import pytest
import torch
from workloads import WORKLOADS

import wholestep

QUICK = {"input_adam", "ppo"}
NAMES = [name for name in WORKLOADS if name in QUICK or os.environ.get("WHOLESTEP_CUDA_SWEEP") == "1"]


@pytest.mark.parametrize("name", NAMES)
def test_losses_follow_eagers(name):
    losses = []
    for compiler in (lambda step: step, wholestep.compile):
        torch.manual_seed(0)
        with torch.device("cuda"):
            step, batch = WORKLOADS[name][1]()
        step = compiler(step)
        losses.append([step(*batch()).item() for _ in range(6)])
    torch.testing.assert_close(*losses, rtol=5e-3, atol=1e-4)
    stats = wholestep.stats(step)
    assert stats.compiles and stats.graphs == 1 and not stats.breaks
