"""A small training run on a GPU, and ways to look at it."""

import contextlib
import sys

import torch
import torch.nn.functional as F
from conformance.harness import state
from support.eager import assert_agrees
from torch import nn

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

    def batch(self, rows=8, columns=16):
        """Each lies somewhere else, since all are kept."""
        self.batches.append(
            (torch.randn(rows, columns, device=self.device), torch.randint(4, (rows,), device=self.device))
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


CONVOLUTION = {
    "layers": lambda: (
        nn.Unflatten(1, (1, 4, 4)),
        nn.Conv2d(1, 3, 3, padding=1, bias=False),
        nn.BatchNorm2d(3),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(12, 4),
    ),
    "optimizer": torch.optim.SGD,
}


class Attention(nn.Module):
    """Two layers of two heads, over pairs of features, with dropout between. No length is a multiple of 4."""

    def __init__(self, is_masked, options):
        super().__init__()
        self.project, self.is_masked, self.options = nn.Linear(2, 16), is_masked, options

    def forward(self, x):
        x = x[:, :-2].unflatten(1, (-1, 2))
        mask = (x[:, None, None, :, 0] >= x[:, None, None, :1, 0]) if self.is_masked else None
        heads = self.project(x).unflatten(2, (2, 8)).transpose(1, 2)
        for _ in range(2):
            heads = F.scaled_dot_product_attention(heads, heads * 2, heads, mask, **self.options)
            heads = F.dropout(heads, self.options.get("dropout_p", 0))
        return heads.mean(2).flatten(1)


def attention(*, is_masked=False, **options):
    return {"layers": lambda: (Attention(is_masked, options), nn.Linear(16, 4)), "optimizer": torch.optim.SGD}


def autocasting(function):
    def under_autocast(*args):
        with torch.autocast("cuda", torch.bfloat16):
            return function(*args)

    return under_autocast


def compare(script, tolerance=None, **options):
    """Runs `script(training)` eagerly and compiled, and returns the compiled one."""
    trainings = []

    def body(jit):
        trainings.append(training := Training(jit, **options))
        script(training)
        return training.seen()

    assert_agrees(body, tolerance)
    return trainings[-1]


@contextlib.contextmanager
def counting(**expected):
    """On the simulated GPU, asserts how much the doubles' counters grow. `...` is any growth."""
    doubles = getattr(sys.modules.get("simulated_gpu"), "doubles", None)
    before = {name: getattr(doubles, name) for name in expected} if doubles else {}
    yield
    for name, old in before.items():
        growth = getattr(doubles, name) - old
        assert growth > 0 if expected[name] is ... else growth == expected[name], (name, growth)


@contextlib.contextmanager
def without_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        with counting(synchronizations=0, torch_waits=0):
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_is_one_graph(training):
    batch, before = training.run(5).batch(), training.report().replays
    with without_waiting(), counting(graph_launches=1, uploads=1, direct_launches=0):
        training.step(*batch)
    stats = wholestep.stats(training.step)
    assert training.report().replays == before + 1
    assert (stats.graphs, stats.breaks) == (1, ()) and stats.replays, stats


@contextlib.contextmanager
def on_new_stream():
    stream, old = torch.cuda.Stream(), torch.cuda.current_stream()
    stream.wait_stream(old)
    with torch.cuda.stream(stream):
        yield
    old.wait_stream(stream)
