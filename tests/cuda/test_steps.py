"""Whole training steps on a GPU, from capture to launch, against eager on the same GPU."""

import threading
import time

import pytest
import torch
from support.eager import assert_agrees
from torch import nn
from torch.distributions import Categorical, Normal
from training import (
    DROPOUT,
    Training,
    assert_is_one_graph,
    autocasting,
    compare,
    counting,
    on_new_stream,
    without_waiting,
)

import wholestep
from wholestep.backends import cuda

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")


def test_a_warm_step_is_one_upload_and_one_graph():
    assert_is_one_graph(training := compare(lambda training: training.run(10)))
    stats, report = wholestep.stats(training.step), training.report()
    assert (stats.compiles, stats.delegated) == (1, ())
    assert (report.products, report.copied_slots) == (5, 1)
    assert all(entry["step"].is_cpu for entry in training.optimizer.state.values())
    assert "fused update" in str(wholestep.explain(training.step))


def test_a_scheduled_rate_reaches_a_captured_graph():
    def script(training):
        for step in range(12):
            training.optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            training.run(1)

    training = compare(script, optimizer=lambda *args, lr: torch.optim.SGD(*args, lr, momentum=0.9))
    assert wholestep.stats(training.step).compiles == 1 and training.report().replays
    assert "2 accumulate inside cuBLAS's product" in str(wholestep.explain(training.step))


def test_dropout_norms_and_a_fused_optimizer_need_no_break():
    training = compare(lambda x: x.run(8), **DROPOUT)
    stats = wholestep.stats(training.step)
    assert (stats.graphs, stats.compiles, stats.breaks, stats.delegated) == (1, 1, (), ())
    assert all(entry["step"].is_cuda for entry in training.optimizer.state.values())


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.norm = nn.LSTMCell(16, 4), nn.GRUCell(4, 4, bias=False), nn.RMSNorm(4)

    def forward(self, x):
        hidden, cell = self.lstm(x, self.lstm(x * 2))
        return self.norm(self.gru(hidden, cell))


def test_fused_cells_and_rms_norm_are_native():
    training = compare(lambda x: x.run(5), layers=lambda: [Cells()], optimizer=torch.optim.SGD)
    stats = wholestep.stats(training.step)
    assert (stats.graphs, stats.breaks, stats.delegated) == (1, (), ())
    on_host = Training(lambda step: step, layers=lambda: [Cells()], optimizer=torch.optim.SGD, device="cpu")
    losses = [on_host.step(x.cpu(), y.cpu()) for x, y in training.batches]
    torch.testing.assert_close([loss.cpu() for loss in training.losses], losses)


def test_a_policy_samples_without_a_break(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")

    def body(jit):
        weight = torch.randn(5, 3, device="cuda", requires_grad=True)

        def step():
            policies = Categorical(logits=weight * 2), Normal(weight * 2, weight.exp())
            actions = [policy.sample() for policy in policies]
            sum(policy.log_prob(x).sum() for policy, x in zip(policies, actions, strict=True)).backward()
            return actions

        step = jit(step)
        return [step() for _ in range(3)], weight.grad, torch.rand(2, device="cuda")

    stats = wholestep.stats(assert_agrees(body).step)
    assert (stats.graphs, stats.breaks) == (1, ())


def test_a_setting_that_changes_within_a_step_holds_for_its_own_part():
    def product(x):
        torch.set_float32_matmul_precision("high")
        y = x @ x
        torch.set_float32_matmul_precision("highest")
        return y @ x

    step, x = wholestep.compile(product), torch.eye(8, device="cuda")
    for _ in range(5):
        step(x)
    with counting(gemms=2, tf32_gemms=1):
        assert torch.equal(step(x), x)
    assert "changes how the GPU computes" in wholestep.stats(step).breaks[0].reason


def test_steps_run_ahead_of_the_gpu_with_their_own_numbers():
    def script(training):
        batches = [training.run(10).batch()] + [training.batch() for _ in range(40)]
        with without_waiting(), counting(waiting=...) if training.step != training.update else counting():
            for number, batch in enumerate(batches):
                training.optimizer.param_groups[0]["lr"] = 0.01 / (1 + number % 3)
                training.losses.append(training.step(*batch))

    compare(script)


@needs_two_gpus
def test_a_call_means_the_gpu_that_is_current():
    step, x = (
        wholestep.compile(lambda x: (x + 1).cuda() + torch.ones(2, device="cuda")),
        torch.ones(2, device="cuda:0"),
    )
    for index in range(2):
        with torch.cuda.device(index):
            assert (result := step(x)).tolist() == [3, 3] and result.device.index == index


def test_autocast_multiplies_in_bfloat16():
    with counting(half_gemms=...):
        training = compare(lambda x: x.run(9), 4e-2, optimizer=torch.optim.SGD, around=autocasting)
    assert_is_one_graph(training)


def test_tf32_follows_the_users_setting():
    with counting(tf32_gemms=0):
        training = Training(wholestep.compile).run(6)
    torch.set_float32_matmul_precision("high")
    try:
        with counting(tf32_gemms=...):
            training.run(4)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert wholestep.stats(training.step).compiles == 2


def test_a_batch_may_come_from_the_host():
    def script(training):
        for _ in range(5):
            training.losses.append(training.step(torch.randn(8, 16), training.batch()[1]).cpu())

    assert not wholestep.stats(compare(script).step).breaks


def test_hooks_run_in_the_same_graph():
    """PyTorch's engine would run them on a thread of the GPU's own, where nothing is recorded."""
    threads = set()

    def script(training):
        threads.clear()
        training.model[0].weight.register_hook(lambda grad: threads.add(threading.get_ident()))
        training.run(2)

    assert wholestep.stats(compare(script).step).graphs == 1 and threads == {threading.get_ident()}


@pytest.mark.parametrize("device", ["cuda:0", pytest.param("cuda:1", marks=needs_two_gpus)])
def test_work_goes_to_the_current_stream_and_gpu(device):
    def script(training):
        training.run(5)
        with torch.cuda.device(device), on_new_stream():
            training.run(5)

    compare(script, device=device)


def test_a_step_that_changes_stream_waits_for_both():
    training = compare(lambda x: x.run(5), around=on_new_stream())
    with counting(synchronizations=2):
        training.run(1)


@needs_two_gpus
def test_a_graph_on_two_gpus_is_left_to_pytorch(monkeypatch):
    monkeypatch.setattr(wholestep.capture.reports, "_told", set())
    step, a, b = (
        wholestep.compile(lambda a, b: (a + 1, b * 2)),
        torch.ones(3, device="cuda:0"),
        torch.ones(3, device="cuda:1"),
    )
    with pytest.warns(RuntimeWarning, match="more than one GPU"):
        results = [step(a, b) for _ in range(3)]
    assert all(
        (x.device, y.device, x.tolist(), y.tolist()) == (a.device, b.device, [2] * 3, [2] * 3)
        for x, y in results
    )


def test_a_bad_class_raises_if_launches_block(monkeypatch):
    def script(training):
        x, y = training.run(5).batch()
        if training.step != training.update:  # eager's assertion would end the use of CUDA
            with pytest.raises(IndexError):
                training.step(x, y + 4)
        training.run(2)

    monkeypatch.setattr(cuda, "_blocks", True)
    compare(script)


def test_a_step_runs_eagerly_inside_the_users_capture():
    step, x = wholestep.compile(lambda x: x * 2 + 1), torch.ones(3, device="cuda")
    for _ in range(8):
        step(x)
    graph = torch.cuda.CUDAGraph()
    with on_new_stream(), pytest.warns(RuntimeWarning, match="a CUDA graph is being captured"):
        graph.capture_begin(capture_error_mode="thread_local")
        result = step(x)
        graph.capture_end()
    x.fill_(4)
    graph.replay()
    assert result.tolist() == [9] * 3 and wholestep.stats(step).replays


def test_a_step_that_logs_replays_its_regions_into_one_graph():
    def logged(loss):
        return lambda *batch: (times.append(time.time()), loss(*batch))[1]

    times = []
    training = compare(lambda x: x.run(30), around=logged, **DROPOUT)
    batch = training.batch()
    with without_waiting(), counting(graph_launches=1, direct_launches=0):
        training.step(*batch)
    stats = wholestep.stats(training.step)
    assert stats.regions and not stats.replays and not stats.breaks


def test_a_replay_that_is_declined_leaves_the_generator_alone():
    def script(training):
        training.run(8)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cuda, "_blocks", True)
            training.run(1)

    assert wholestep.stats(compare(script, **DROPOUT).step).replays


def test_the_checked_run_leaves_the_bits_of_later_runs():
    """So ranks that meet a program in different calls stay equal."""
    x = torch.randn(4, 5000, device="cuda")
    step = wholestep.compile(lambda: (x * x).sum(1))
    results = [(step().tolist(), wholestep.stats(step).compiles) for _ in range(6)]
    compiled = [values for values, compiles in results if compiles]
    assert len(compiled) > 3 and compiled == compiled[:1] * len(compiled)


def test_exporting_a_step_on_a_gpu_is_refused():
    with pytest.raises(Exception, match="on a GPU"):
        wholestep.export(lambda x: x * 2, torch.ones(3, device="cuda"))
