"""What becomes of a step when the GPU, cuBLAS or a capture goes wrong."""

import contextlib

import pytest
import torch
from training import (
    CONVOLUTION,
    Training,
    attention,
    compare,
    counting,
)

import wholestep
from wholestep.backends import cuda, cuda_delegates, running


@pytest.mark.parametrize(("fault", "where"), [(1, "kernel by kernel"), (2, "as a CUDA graph")])
def test_wrong_code_leaves_pytorchs_values(doubles, fault, where):
    doubles.wrong_gemms = fault
    with pytest.warns(RuntimeWarning, match=f"cannot be trusted: launched {where}") as warned:
        training = compare(lambda x: x.run(8))
    assert len(warned) == 1
    before = doubles.kernels
    assert training.run(2) and doubles.kernels == before


def test_a_rejection_that_is_an_error_leaves_the_step_done(doubles):
    def script(training):
        for _ in range(5):
            with contextlib.suppress(RuntimeWarning):
                training.step(*training.batch())

    doubles.wrong_gemms = 1
    compare(script)


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "cuStreamBeginCapture"), (CONVOLUTION, "PyTorch's CUDA graph")]
)
def test_a_failed_capture_is_reported_and_survived(doubles, options, cause):
    doubles.no_capture = 1
    with pytest.warns(RuntimeWarning, match=f"one by one, because {cause}"):
        assert not compare(lambda x: x.run(8), **options).report().replays


def test_a_failed_launch_says_that_nothing_was_updated(doubles):
    def script(training):
        training.run(10)
        batch = training.batch()
        if training.step != training.update:
            doubles.failing_call, doubles.failing_status = doubles.calls + 7, 0
            with pytest.raises(
                RuntimeError, match="updated none of its tensors: cuGraphLaunch gave CUDA_ERROR"
            ):
                training.step(*batch)
        training.run(2)

    compare(script)


def test_an_operator_that_waits_during_a_capture_is_survived(doubles, monkeypatch):
    run = running.run_delegate
    monkeypatch.setattr(
        running, "run_delegate", lambda *args: (run(*args), torch.ones(1, device="cuda").item())
    )
    with pytest.warns(RuntimeWarning, match="one by one, because .*convolution.* raised .*not permitted"):
        assert not compare(lambda x: x.run(8), **CONVOLUTION).report().replays


def test_a_graph_that_keeps_its_random_numbers_is_rejected(doubles, monkeypatch):
    monkeypatch.setattr(
        cuda_delegates.Delegation, "launch", lambda self, stretch: self._graphs[stretch].replay()
    )
    with pytest.warns(RuntimeWarning, match="cannot be trusted: launched as a CUDA graph"):
        compare(lambda x: x.run(5), **attention(dropout_p=0.3))


def test_a_bad_class_fails_an_assertion(doubles):
    training = Training(wholestep.compile).run(5)
    x, y = training.batch()
    with counting(failed_assertions=...):
        training.step(x, y + 4)


def test_the_libraries_come_from_nvidias_wheels(doubles, monkeypatch):
    import simulated_gpu

    assert simulated_gpu.find_libraries()[0] == "libcuda.so.1" and "sm_80" in cuda.describe()
    monkeypatch.syspath_prepend(folder := simulated_gpu.BUILD.parent / "nvidia")
    assert all(name.startswith(str(folder)) for name in simulated_gpu.find_libraries()[1:])
