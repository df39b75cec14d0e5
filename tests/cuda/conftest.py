"""These tests run on the simulated GPU, or with WHOLESTEP_REAL_GPU=1 on a real one."""

import os

import pytest

IS_SIMULATED = os.environ.get("WHOLESTEP_REAL_GPU") != "1"
if IS_SIMULATED:
    import simulated_gpu


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error:wholestep")


def pytest_collection_modifyitems(items):
    """The most telling come first, since time on a GPU may be short."""
    order = "steps delegates sizes memory workloads faults".split()
    items.sort(key=lambda item: order.index(item.path.stem.removeprefix("test_")))


def pytest_runtest_logfinish():
    """A fault ends a process's use of CUDA. pytest-xdist then starts another for the remaining tests."""
    if not IS_SIMULATED and os.environ.get("PYTEST_XDIST_WORKER"):
        import torch

        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture
def doubles():
    """The counters and switches of doubles/doubles.h, for a fault that a real GPU cannot be made to have."""
    if not IS_SIMULATED:
        pytest.skip("it injects a fault")
    yield simulated_gpu.doubles
    for switch in "stream", "failing_call", "memory_limit", "no_capture", "wrong_gemms":
        setattr(simulated_gpu.doubles, switch, 0)
