"""Whole training steps on a GPU, from capture to launch, against eager on the same GPU."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from conformance.harness import state
from support.eager import assert_agrees
from torch import nn
from torch.distributions import Categorical, Normal

import wholestep
from wholestep import _core
from wholestep.backends import cuda


class Training:
    """Most tests use its defaults, and so share their compiled code."""

    def __init__(
        self,
        compiler,
        *,
        layers=None,
        optimizer=torch.optim.Adam,
        around=lambda function: function,
        device="cuda",
    ):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(layers or default_layers)()).to(device)
        self.optimizer, self.around, self.device = optimizer(self.model.parameters(), lr=0.01), around, device
        self.step, self.losses, self.batches = compiler(self.update), [], []

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y)

    def update(self, x, y):
        loss = self.around(self.loss)(x.to(self.device), y)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def batch(self):
        """Each lies somewhere else, since all are kept."""
        self.batches.append(
            (torch.randn(8, 16, device=self.device), torch.randint(4, (8,), device=self.device))
        )
        return self.batches[-1]

    def run(self, steps):
        self.losses += [self.step(*self.batch()) for _ in range(steps)]
        return self

    def seen(self):
        return (
            self.losses,
            state(self.model, self.optimizer),
            torch.rand(2, device=self.device),
            torch.rand(2),
        )

    def report(self):
        return cuda.Report(*_core.report_on_gpu(self.step._programs[0]))


def default_layers():
    return nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)


DROPOUT = {
    "layers": lambda: (
        nn.Unflatten(1, (4, 4)),
        nn.BatchNorm1d(4),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(16, 4),
    ),
    "optimizer": lambda parameters, lr: torch.optim.AdamW(parameters, lr, fused=True),
}


def compare(script, tolerance=None, **options):
    """Runs `script(training)` eagerly and compiled, and returns the compiled one."""
    trainings = []

    def body(jit):
        trainings.append(training := Training(jit, **options))
        script(training)
        return training.seen()

    assert_agrees(body, tolerance)
    return trainings[-1]


def test_a_warm_step_is_one_upload_and_one_graph(doubles):
    counters = "graph_launches", "uploads", "direct_launches", "synchronizations"
    training = compare(lambda training: training.run(10))
    before = [getattr(doubles, name) for name in counters]
    training.run(1)
    assert [getattr(doubles, name) - old for name, old in zip(counters, before, strict=True)] == [1, 1, 0, 0]
    stats, report = wholestep.stats(training.step), training.report()
    assert (stats.graphs, stats.compiles, stats.breaks, stats.delegated) == (1, 1, (), ())
    assert stats.replays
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


def test_convolution_is_delegated_between_graphs():
    def layers():
        return (
            nn.Unflatten(1, (1, 4, 4)),
            nn.Conv2d(1, 3, 3, padding=1),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(12, 4),
        )

    training = compare(lambda x: x.run(9), layers=layers, optimizer=torch.optim.SGD)
    stats = wholestep.stats(training.step)
    assert stats.graphs == 1 and "convolution" in " ".join(stats.delegated) and training.report().replays


def test_delegated_batch_norm_updates_its_statistics(monkeypatch):
    """Under autocast, cuDNN's own backward needs results that the native form lacks."""
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
    training = compare(lambda x: x.run(2), 4e-2, **DROPOUT, around=torch.autocast("cuda", torch.bfloat16))
    assert "cudnn_batch_norm" in " ".join(wholestep.stats(training.step).delegated)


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


def test_a_setting_that_changes_within_a_step_holds_for_its_own_part(doubles):
    def product(x):
        torch.set_float32_matmul_precision("high")
        y = x @ x
        torch.set_float32_matmul_precision("highest")
        return y @ x

    step, x = wholestep.compile(product), torch.eye(8, device="cuda")
    for _ in range(6):
        before = doubles.gemms, doubles.tf32_gemms
        step(x)
    assert (doubles.gemms - before[0], doubles.tf32_gemms - before[1]) == (2, 1)
    assert "changes how the GPU computes" in wholestep.stats(step).breaks[0].reason


def test_uploads_run_ahead_of_the_gpu(doubles):
    training = Training(wholestep.compile).run(10)
    before = doubles.synchronizations
    assert training.run(40) and doubles.synchronizations == before


def test_a_call_means_the_gpu_that_is_current(doubles):
    step, x = (
        wholestep.compile(lambda x: (x + 1).cuda() + torch.ones(2, device="cuda")),
        torch.ones(2, device="cuda:0"),
    )
    for index in range(2):
        with torch.cuda.device(index):
            assert (result := step(x)).tolist() == [3, 3] and result.device.index == index


def test_autocast_multiplies_in_bfloat16(doubles):
    before = doubles.half_gemms
    compare(
        lambda x: x.run(5),
        4e-2,
        optimizer=torch.optim.SGD,
        around=torch.autocast("cuda", torch.bfloat16),
    )
    assert doubles.half_gemms > before


def test_tf32_follows_the_users_setting(doubles):
    training = Training(wholestep.compile).run(5)
    before = doubles.tf32_gemms
    assert training.run(1) and doubles.tf32_gemms == before
    torch.set_float32_matmul_precision("high")
    try:
        training.run(4)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert doubles.tf32_gemms > before and wholestep.stats(training.step).compiles == 2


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


def test_work_goes_to_the_current_stream_and_gpu(doubles):
    def script(training):
        for doubles.stream in (0, 0x7000):
            training.run(5)

    compare(script, device="cuda:1")


def test_a_step_that_changes_stream_waits_for_both(doubles):
    @contextlib.contextmanager
    def side_stream():
        doubles.stream = 0x7000
        yield
        doubles.stream = 0

    training = compare(lambda x: x.run(5), around=side_stream())
    before = doubles.synchronizations
    assert training.run(1) and doubles.synchronizations == before + 2


def test_a_graph_on_two_gpus_is_left_to_pytorch(doubles, monkeypatch):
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


@pytest.mark.parametrize(("fault", "where"), [(1, "kernel by kernel"), (2, "as a CUDA graph")])
def test_wrong_code_never_touches_the_users_tensors(doubles, fault, where):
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


def test_a_failed_capture_is_reported_and_survived(doubles):
    doubles.no_capture = 1
    with pytest.warns(RuntimeWarning, match="one by one, because cuStreamBeginCapture"):
        assert not compare(lambda x: x.run(8)).report().replays


def test_running_out_of_memory_loses_nothing(doubles):
    def script(training):
        training.run(5)
        batch = training.batch()
        if training.step != training.update:
            doubles.stream, doubles.memory_limit = 0x9000, doubles.allocated_bytes + (1 << 20)
            with pytest.raises(torch.OutOfMemoryError):
                training.step(*batch)  # another stream needs another workspace
            doubles.memory_limit = 0
        training.run(2)

    compare(script)


def test_a_failed_launch_says_that_nothing_was_updated(doubles):
    def script(training):
        training.run(10)
        batch = training.batch()
        if training.step != training.update:
            doubles.failing_call, doubles.failing_status = doubles.calls + 5, 0
            with pytest.raises(
                RuntimeError, match="updated none of its tensors: cuGraphLaunch gave CUDA_ERROR"
            ):
                training.step(*batch)
        training.run(2)

    compare(script)


def test_a_bad_class_fails_an_assertion_or_raises_if_launches_block(doubles, monkeypatch):
    def give_bad_class(training):
        x, y = training.batch()
        training.step(x, y + 4)

    def script(training):
        with pytest.raises(IndexError):
            give_bad_class(training.run(5))
        training.run(2)

    before = doubles.failed_assertions
    give_bad_class(Training(wholestep.compile).run(5))
    assert doubles.failed_assertions > before
    monkeypatch.setattr(cuda, "_blocks", True)
    compare(script)


def test_a_step_runs_eagerly_inside_the_users_capture(doubles, monkeypatch):
    training = Training(wholestep.compile).run(8)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    before = doubles.kernels
    with pytest.warns(RuntimeWarning, match="a CUDA graph is being captured"):
        training.run(1)
    assert doubles.kernels == before and wholestep.stats(training.step).replays


def test_a_replay_that_is_declined_leaves_the_generator_alone():
    def script(training):
        training.run(8)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cuda, "_blocks", True)
            training.run(1)

    assert wholestep.stats(compare(script, **DROPOUT).step).replays


def test_exporting_a_step_on_a_gpu_is_refused():
    with pytest.raises(Exception, match="on a GPU"):
        wholestep.export(lambda x: x * 2, torch.ones(3, device="cuda"))


def test_the_libraries_come_from_nvidias_wheels(doubles, monkeypatch):
    import simulated_gpu

    assert simulated_gpu.find_libraries()[0] == "libcuda.so.1" and "sm_80" in cuda.describe()
    monkeypatch.syspath_prepend(folder := simulated_gpu.BUILD.parent / "nvidia")
    assert all(name.startswith(str(folder)) for name in simulated_gpu.find_libraries()[1:])
