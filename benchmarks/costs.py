#!/usr/bin/env python3
"""What compiling costs, beside the steady step that run.py times.

    costs.py start [--runners eager,inductor,wholestep] [WORKLOAD_OR_GROUP ...]
        The first five steps from empty caches, and the peak resident memory above an imported torch.
    costs.py shapes
        Steps whose shapes change: eager's total time over wholestep's, compiling included.
    costs.py scale
        A step at ten times the batch, and the first five steps at ten times the depth.
    costs.py loop
        A GRUCell run hundreds of times in a step: the start, the memory and a warm step.

Every figure from empty caches has a process of its own. Memory leaves out the C compiler's.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # torch.optim imports it, so it belongs to the baseline
import torch.nn.functional as F
from run import Runner, chosen_workloads, compiled
from torch import nn
from workloads import GPT, labelled, mlp, rotating, supervised

FIRST_STEPS, MEMORY_STEPS = 5, 20


def peak_megabytes() -> float:
    """Not getrusage's figure, which starts from the parent's."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def start_here(runner: str, build: Callable[..., Any], folder: str) -> tuple[float, float]:
    warnings.simplefilter("ignore")
    os.environ.update(WHOLESTEP_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder, TMPDIR=folder)
    tempfile.tempdir = folder  # Inductor keeps precompiled headers there
    baseline = peak_megabytes()
    step, batch = build()
    began = time.perf_counter()
    step = compiled(runner, step)
    for _ in range(FIRST_STEPS):
        step(*batch())
    seconds = time.perf_counter() - began
    for _ in range(MEMORY_STEPS - FIRST_STEPS):
        step(*batch())
    return seconds, peak_megabytes() - baseline


def cold_start(runner: str, build: Callable[..., Any]) -> tuple[float, float]:
    """Seconds and megabytes."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(start_here, runner, build, folder).result()


def report_start(options: argparse.Namespace) -> None:
    print(f"first {FIRST_STEPS} steps from empty caches; peak memory above an imported torch")
    for name, build in chosen_workloads(options.only).items():
        costs = {runner: cold_start(runner, build) for runner in options.runners.split(",")}
        cells = [f"{runner} {seconds:.2f} s, {size:,.0f} MB" for runner, (seconds, size) in costs.items()]
        print(f"{name:15}", " | ".join(cells), flush=True)


def sentence_classifier() -> Callable[..., Any]:
    """Given `known`, its loss is over only those rows, so a shape depends on values."""
    tokens, hidden, head = nn.Embedding(1000, 64), nn.Linear(64, 128), nn.Linear(128, 10)
    optimizer = torch.optim.Adam(nn.ModuleList([tokens, hidden, head]).parameters())

    def step(text: torch.Tensor, label: torch.Tensor, known: torch.Tensor | None) -> torch.Tensor:
        optimizer.zero_grad()
        logits = head(hidden(tokens(text)).relu().mean(1))
        loss = (
            F.cross_entropy(logits, label) if known is None else F.cross_entropy(logits[known], label[known])
        )
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def shapes_ratio(shapes: list[tuple[int, int]], masked: bool) -> str:
    import wholestep

    steps, seconds = {}, {"eager": 0.0, "wholestep": 0.0}
    for runner in seconds:
        torch.manual_seed(0)
        steps[runner] = compiled(runner, sentence_classifier())
    for first in range(0, len(shapes), 50):  # in turns, so that both meet the same machine
        batches = [
            (
                torch.randint(1000, shape),
                torch.randint(10, shape[:1]),
                torch.rand(shape[0]) < random.uniform(0.1, 1) if masked else None,
            )
            for shape in shapes[first : first + 50]
        ]
        losses = {}
        for runner, step in steps.items():
            began = time.perf_counter()
            losses[runner] = [step(*batch) for batch in batches]
            seconds[runner] += time.perf_counter() - began
        if not first:
            torch.testing.assert_close(losses["wholestep"], losses["eager"], rtol=5e-3, atol=1e-4)
    cells = [f"{runner} {total / len(shapes) * 1e6:,.0f}" for runner, total in seconds.items()]
    ratio = seconds["eager"] / seconds["wholestep"]
    return " | ".join(
        [*cells, f"{ratio:.2f}x eager", f"{wholestep.stats(steps['wholestep']).compiles} compiles"]
    )


def report_shapes(options: argparse.Namespace) -> None:
    random.seed(0)
    distinct = random.sample(list(itertools.product(range(8, 48), range(8, 58))), 2000)
    print(f"microseconds a step, over {len(distinct)} steps from an empty cache")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WHOLESTEP_CACHE_DIR"] = folder
        print("never repeating ", shapes_ratio(distinct, masked=False), flush=True)
        print("value-dependent ", shapes_ratio([(256, 4)] * len(distinct), masked=True), flush=True)
        print("four recurring  ", shapes_ratio(random.choices(distinct[:4], k=len(distinct)), masked=False))


def scaled_mlp(batch: int = 1, depth: int = 1) -> Any:
    model = mlp(*[128] * (3 * depth + 1), 10)
    return supervised(model, torch.optim.Adam(model.parameters())), labelled(64 * batch, 128)


def scaled_gpt(batch: int = 1, depth: int = 1) -> Any:
    model = GPT(vocabulary=512, length=64, width=64, heads=4, layers=2 * depth)
    batches = rotating(lambda: (torch.randint(512, (4 * batch, 64)), torch.randint(512, (4 * batch * 64,))))
    return supervised(model, torch.optim.AdamW(model.parameters())), batches


def step_seconds(name: str, build: Callable[..., Any]) -> float:
    runner = Runner(name, build)
    for _ in range(5):
        runner.time_round(0.15)
    return statistics.median(runner.times)


def growth(small: float, large: float) -> str:
    return f"{small * 1e3:,.2f} to {large * 1e3:,.2f} ms ({large / small:.1f}x)"


def report_scale(options: argparse.Namespace) -> None:
    for build in (scaled_mlp, scaled_gpt):
        for runner in ("eager", "wholestep"):
            times = (step_seconds(runner, functools.partial(build, batch=n)) for n in (1, 10))
            print(f"{build.__name__} {runner:9} a step at 10x the batch: {growth(*times)}", flush=True)
        times = (cold_start("wholestep", functools.partial(build, depth=n))[0] for n in (1, 10))
        print(f"{build.__name__} wholestep a start at 10x the depth: {growth(*times)}", flush=True)


def looped_cell(turns: int) -> Any:
    cell = nn.GRUCell(64, 64)
    optimizer = torch.optim.Adam(cell.parameters())

    def step(sequence: torch.Tensor) -> torch.Tensor:
        hidden = torch.zeros(16, 64)
        for x in sequence:
            hidden = cell(x, hidden)
        loss = hidden.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    batch = (torch.randn(turns, 16, 64),)
    return step, lambda: batch


def report_loop(options: argparse.Namespace) -> None:
    for turns, runner in itertools.product((500, 2000), ("eager", "wholestep")):
        build = functools.partial(looped_cell, turns)
        seconds, size = cold_start(runner, build)
        warm = step_seconds(runner, build)
        print(f"{turns:5} turns {runner:9} start {seconds:.1f} s, {size:,.0f} MB, warm {warm * 1e3:,.0f} ms")


def main() -> None:
    reports = {"start": report_start, "shapes": report_shapes, "scale": report_scale, "loop": report_loop}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", choices=reports)
    parser.add_argument("only", nargs="*")
    parser.add_argument("--runners", default="eager,inductor,wholestep")
    options = parser.parse_intermixed_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    reports[options.report](options)


if __name__ == "__main__":
    main()
