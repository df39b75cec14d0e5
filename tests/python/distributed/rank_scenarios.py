"""Data-parallel training runs, each compared with eager on real gloo ranks.

`python rank_scenarios.py RANKS FOLDER NAME...` forks the ranks, and each writes its outcomes to the folder.
It needs tests/ on PYTHONPATH.
"""

import contextlib
import copy
import datetime
import functools
import gc
import io
import multiprocessing
import os
import random
import sys
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.eager import run_both_ways
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import wholestep

STEPS = 50
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))


def wrap(module, **options):
    """Buckets so small that there are several."""
    model = DistributedDataParallel(module.double(), bucket_cap_mb=0.002, **options)
    return model, torch.optim.Adam(model.parameters(), lr=1e-2)


def training(model, optimizer, forward=None):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy((forward or model)(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, model


def batch(number, size=16):
    generator = torch.Generator().manual_seed(number * 100 + dist.get_rank())
    x = torch.randn(size, 8, generator=generator, dtype=torch.float64)
    return x, torch.randint(4, (size,), generator=generator)


def train(build, compile, batch, steps):
    torch.manual_seed(dist.get_rank())
    step, model = build()
    step = compile(step)
    results = [step(*batch(number)) for number in range(steps)]
    return step, model, [results, model.state_dict(), [p.grad for p in model.parameters()]]


def assert_identical_on_all_ranks(model):
    ours = torch.cat([p.detach().flatten() for p in model.parameters()])
    everyone = [torch.empty_like(ours) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, ours)
    assert all(torch.equal(theirs, ours) for theirs in everyone), "the ranks' parameters differ"


def compare(build, compile=wholestep.compile, batch=batch, steps=STEPS, identical=True):
    runs = run_both_ways(lambda jit: train(build, jit, batch, steps), compile)
    (*_, expected), (step, model, found) = runs.eager, runs.compiled
    if identical:
        assert_identical_on_all_ranks(model)
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-8)
    return step


def assert_one_graph(step, replays=True):
    stats = wholestep.stats(step)
    assert (stats.graphs, stats.breaks, stats.delegated) == (1, (), ()), stats
    assert 1 <= stats.compiles <= 4, stats
    assert stats.replays > stats.calls / 2 or not replays, wholestep.explain(step)


def assert_falls_back(reason, build, **options):
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        step = compare(build, steps=8, **options)
    assert len([warning for warning in caught if "wholestep" in str(warning.message)]) == 1
    assert reason in wholestep.stats(step).breaks[0].reason


def fullgraph(step):
    return wholestep.compile(step, fullgraph=True)


@scenario
def averaging():
    assert_one_graph(compare(lambda: training(*wrap(mlp())), fullgraph))


@scenario
def gradients_as_bucket_views():
    assert_one_graph(compare(lambda: training(*wrap(mlp(), gradient_as_bucket_view=True))))


def clipping(dtype=torch.float64):
    model = DistributedDataParallel(mlp().to(dtype), bucket_cap_mb=0.002)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def step(x, y):
        loss = F.cross_entropy(model(x.to(dtype)), y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        total, worst = loss.detach().clone(), loss.detach().clone()
        dist.all_reduce(total)
        dist.all_reduce(worst, op=dist.ReduceOp.MAX)
        return total / dist.get_world_size(), worst, norm

    return step, model


@scenario
def clipping_and_a_reduced_metric():
    assert_one_graph(compare(clipping, fullgraph))


@scenario
def accumulation_in_one_call():
    def build():
        model, optimizer = wrap(mlp())

        def step(x, y):
            optimizer.zero_grad()
            with model.no_sync():
                F.cross_entropy(model(x[:8]), y[:8]).backward()
            local = model.module[0].bias.grad.clone()
            F.cross_entropy(model(x[8:]), y[8:]).backward()
            optimizer.step()
            return local

        return step, model

    assert_one_graph(compare(build, fullgraph))


def accumulation(module, eager_calls=(), **options):
    """Only the micro-batch is compiled, and the optimizer is not."""

    def build():
        model, optimizer = wrap(module(), **options)

        def micro_batch(x, y):
            F.cross_entropy(model(x), y).backward()

        def step(x, y, compiled=None):
            optimizer.zero_grad()
            for part in range(3):
                function = micro_batch if not compiled or next(counter) in eager_calls else compiled
                with model.no_sync() if part < 2 else contextlib.nullcontext():
                    function(x[part::3], y[part::3])
            optimizer.step()
            return 0

        step.micro_batch, counter = micro_batch, iter(range(10**6))
        return step, model

    def compile(step):
        compiled.append(wholestep.compile(step.micro_batch))
        return lambda x, y: step(x, y, compiled[0])

    compiled = []
    compare(build, compile)
    return compiled[0]


@scenario
def accumulation_across_calls():
    assert_one_graph(accumulation(mlp))


class ConvNet(nn.Sequential):
    def __init__(self):
        first, second = nn.Conv2d(2, 4, 2, padding=1, bias=False), nn.Conv2d(4, 4, 3)
        layers = nn.Unflatten(1, (2, 2, 2)), first, nn.BatchNorm2d(4), nn.Tanh(), second, nn.Flatten()
        super().__init__(*layers)
        self.to(memory_format=torch.channels_last)


@scenario
def buffers_and_channels_last():
    assert_one_graph(compare(lambda: training(*wrap(ConvNet())), fullgraph))


class Branches(nn.Module):
    """Which head runs depends on the rank and the call. One is never used, and one's output is ignored."""

    def __init__(self, choose=lambda calls: (calls // 2 + dist.get_rank() // 2) % 3):
        super().__init__()
        self.trunk, self.heads = nn.Linear(8, 8), nn.ModuleList(nn.Linear(8, 4) for _ in range(4))
        self.calls, self.choose = 0, choose

    def forward(self, x):
        self.calls += 1
        return self.heads[self.choose(self.calls)](self.trunk(x).tanh())


@scenario
def unused_parameters():
    def by_rank(calls):
        return (calls // 2 + dist.get_rank()) % 3

    step = compare(lambda: training(*wrap(Branches(by_rank), find_unused_parameters=True)))
    assert ["unused parameter" in found.reason for found in wholestep.stats(step).breaks] == [True]


@scenario
def finding_no_unused_parameters():
    assert_one_graph(compare(lambda: training(*wrap(mlp(), find_unused_parameters=True)), fullgraph), False)


@scenario
def unused_parameters_in_eager_and_compiled_micro_batches():
    eager_calls = {9, 14, 16, 17, 22, 30, 31, 32} if dist.get_rank() else {11, 12}
    with pytest.warns(RuntimeWarning, match="began accumulating"):
        accumulation(Branches, eager_calls, find_unused_parameters=True)


@scenario
def an_unused_parameter_raises_as_in_eager():
    for compile in (lambda step: step, wholestep.compile):
        step, _ = training(*wrap(Branches(lambda calls: 0)))
        step = compile(step)
        step(*batch(0))
        with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
            step(*batch(1))
    model, optimizer = wrap(mlp())
    step = wholestep.compile(training(model, optimizer)[0])
    for number in range(5):
        step(*batch(number))
    model.module[0].requires_grad_(False)
    step(*batch(5))
    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        step(*batch(6))


@scenario
def short_batches_keep_float32_ranks_identical():
    def uneven(number):
        return batch(number, 16 - (number if number % 4 == 3 and dist.get_rank() == 1 else 0) % 13)

    step, model, _ = train(lambda: clipping(torch.float32), wholestep.compile, uneven, 30)
    assert_identical_on_all_ranks(model)
    assert wholestep.stats(step).compiles <= 4


@scenario
def ranks_with_ever_new_sizes_stay_identical():
    def ragged(number):
        return batch(number, random.Random(number * 10 + dist.get_rank()).randint(5, 400))

    assert wholestep.stats(compare(clipping, batch=ragged, steps=24)).compiles <= 3
    step, model, _ = train(lambda: clipping(torch.float32), wholestep.compile, ragged, 24)
    assert_identical_on_all_ranks(model)
    assert wholestep.stats(step).compiles <= 3 and not step._is_cold


@scenario
def ranks_run_in_different_ways():
    def compile(step):
        compiled, calls = wholestep.compile(step), iter(range(STEPS))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("WHOLESTEP_INTERPRET", "1")
            ways = compiled, step, wholestep.compile(step)
        return lambda *args: ways[(next(calls) // 4 + dist.get_rank()) % 3](*args)

    compare(lambda: training(*wrap(ConvNet())), compile, identical=False)
    compare(clipping, compile, identical=False)


def two_models():
    (generator, first), (critic, second) = wrap(nn.Sequential(mlp(), nn.Linear(4, 8))), wrap(mlp())

    def step(x, y):
        second.zero_grad()
        (F.cross_entropy(critic(x), y) - critic(generator(x).detach()).mean()).backward()
        second.step()
        first.zero_grad()
        loss = F.cross_entropy(critic(generator(x)), y)
        loss.backward()
        first.step()
        return loss.detach()

    return step, nn.ModuleList([generator, critic])


@scenario
def two_models_in_one_backward():
    assert_one_graph(compare(two_models))
    compare(
        two_models,
        lambda step: step if dist.get_rank() else wholestep.compile(step),
        steps=8,
        identical=False,
    )


@scenario
def adversarial_training():
    def build():
        model, optimizer = wrap(mlp())

        def forward(x):
            x = x.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(model(x).square().sum(), x)
            return model(x.detach() + 0.1 * gradient)

        return training(model, optimizer, forward)

    assert_one_graph(compare(build))


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.rest, self.reentrant = nn.Linear(8, 8), mlp(), reentrant

    def forward(self, x):
        return checkpoint(self.rest, self.first(x), use_reentrant=self.reentrant)


@scenario
def checkpointing():
    for reentrant, finds_unused in (False, False), (True, False), (False, True):
        options = {"find_unused_parameters": finds_unused}
        compare(lambda: training(*wrap(Checkpointed(reentrant), **options)), steps=8)  # noqa: B023


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept, self.ignored = mlp(), nn.Linear(8, 4)

    def forward(self, x):
        return self.kept(x), self.ignored(x)


@scenario
def only_a_part_is_compiled():
    def parts(compiled_part, compile):
        def build():
            module = TwoOutputs()
            if compiled_part == "inner":
                module.kept = compile(module.kept)
            model, optimizer = wrap(module, find_unused_parameters=True)
            forward = compile(model) if compiled_part == "forward" else model
            backward = (
                compile(torch.Tensor.backward) if compiled_part == "backward" else torch.Tensor.backward
            )

            def step(x, y):
                optimizer.zero_grad()
                backward(F.cross_entropy(forward(x)[0], y))
                optimizer.step()
                return 0

            return step, model

        return train(build, lambda step: step, batch, 8)[2]

    for part in "inner", "forward", "backward":
        runs = run_both_ways(functools.partial(parts, part))
        torch.testing.assert_close(runs.compiled, runs.eager)


@scenario
def other_collectives_keep_their_order():
    def build():
        model, optimizer = wrap(mlp())
        inner, _ = training(model, optimizer)

        def step(x, y):
            loss = inner(x, y)
            losses = [torch.empty_like(loss) for _ in range(dist.get_world_size())]
            dist.all_gather(losses, loss)
            first, total = loss * 2, loss * 3
            dist.broadcast(first, src=1)
            work = dist.all_reduce(total, async_op=True)
            dist.barrier()
            work.wait()
            return losses, first, total + 1

        return step, model

    compare(
        build, lambda step: step if dist.get_rank() else wholestep.compile(step), steps=8, identical=False
    )


@scenario
def a_late_error_issues_no_collective_twice():
    def build():
        model, optimizer = wrap(mlp())
        inner, _ = training(model, optimizer)

        def step(x, y, index):
            loss = inner(x, y)
            return x[0][(loss * 0).long() + index]

        return step, model

    def catching(step):
        def call(*args):
            try:
                return step(*args)
            except IndexError:
                return torch.tensor(-1.0)

        return call

    def inputs(number):
        return *batch(number), torch.tensor([99 if number == 6 and dist.get_rank() else 0])

    expected = train(build, catching, inputs, 9)[2]
    torch.testing.assert_close(
        train(build, lambda step: catching(wholestep.compile(step)), inputs, 9)[2], expected
    )


@scenario
def communication_hook():
    def build():
        model, optimizer = wrap(mlp())
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return training(model, optimizer)

    assert_falls_back("a communication hook", build)
    with pytest.raises(wholestep.GraphBreakError, match="a communication hook"):
        fullgraph(build()[0])(*batch(0))


@scenario
def static_graph():
    assert_falls_back("a static graph", lambda: training(*wrap(mlp(), static_graph=True)))


@scenario
def join():
    def run(compile):
        step, model = training(*wrap(mlp()))
        step = compile(step)
        for number in range(5):
            step(*batch(number))
        with model.join():
            for number in range(3 + 2 * dist.get_rank()):
                step(*batch(number))
        return model.state_dict()

    with pytest.warns(RuntimeWarning, match="join"):
        runs = run_both_ways(run)
    torch.testing.assert_close(runs.compiled, runs.eager)


@scenario
def zero_redundancy_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def build():
        model, _ = wrap(mlp())
        return training(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-2))

    assert wholestep.stats(compare(build, steps=10)).breaks


@scenario
def fully_sharded():
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    def losses(shard, compile):
        torch.manual_seed(0)
        model = shard(mlp().double())
        step = compile(training(model, torch.optim.Adam(model.parameters(), lr=1e-2))[0])
        return [step(*batch(number)) for number in range(6)]

    for shard in (
        functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu")),
        functools.partial(fully_shard, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),))),
    ):
        with pytest.warns(RuntimeWarning, match="FSDP"):
            found = losses(shard, wholestep.compile)
        torch.testing.assert_close(found, losses(shard, lambda step: step))


@scenario
def one_function_serves_models_on_different_groups():
    def run(compile):
        @compile
        def step(model, x, y):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()

        alone = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
        models = [wrap(mlp(), process_group=group)[0] for group in (None, alone)]
        for number in range(24):
            if number == 12:
                models.append(copy.deepcopy(models[0]))
            for model in models:
                (step if number != 20 or dist.get_rank() else getattr(step, "__wrapped__", step))(
                    model, *batch(number)
                )
        return [[p.grad for p in model.parameters()] for model in models]

    runs = run_both_ways(run)
    torch.testing.assert_close(runs.compiled, runs.eager)
    assert wholestep.stats(runs.step).replays > 20, wholestep.explain(runs.step)


@scenario
def resuming():
    def run(compile):
        model, optimizer = wrap(ConvNet())
        step, saved = compile(training(model, optimizer)[0]), io.BytesIO()
        for number in range(8):
            step(*batch(number))
        torch.save([model.state_dict(), optimizer.state_dict()], saved)
        saved.seek(0)
        model, optimizer = wrap(ConvNet())
        for owner, state in zip((model, optimizer), torch.load(saved), strict=True):
            owner.load_state_dict(state)
        step = compile(training(model, optimizer)[0])
        return [step(*batch(number)) for number in range(8, 16)], model.state_dict()

    runs = run_both_ways(run)
    torch.testing.assert_close(runs.compiled, runs.eager)


@scenario
def a_dead_rank():
    """It comes last, since a rank is gone afterwards."""
    timeout = 60
    model, optimizer = wrap(mlp(), process_group=dist.new_group(timeout=datetime.timedelta(seconds=timeout)))
    step = wholestep.compile(training(model, optimizer)[0])
    for number in range(8):
        step(*batch(number))
    assert wholestep.stats(step).replays
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        sys.exit()
    before, began = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]]), time.monotonic()
    with pytest.raises(RuntimeError):
        step(*batch(8))
    assert time.monotonic() - began < 1.5 * timeout
    torch.testing.assert_close([model.state_dict(), optimizer.state_dict()["state"]], before, rtol=0, atol=0)


def run_rank(rank, ranks, folder, names):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "wholestep")
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, ranks, rank)
    for name in names:
        try:
            SCENARIOS[name]()
            outcome = "passed"
        except SystemExit:
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        gc.collect()  # a sharded model makes every step eager while it lives
        (folder / f"{name}.{rank}").write_text(outcome)
    os._exit(0)


if __name__ == "__main__":
    torch.optim.Adam([torch.zeros(1)])  # makes torch's slow imports once for all the ranks
    count, fork = int(sys.argv[1]), multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=run_rank, args=(rank, count, Path(sys.argv[2]), sys.argv[3:]))
        for rank in range(count)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
