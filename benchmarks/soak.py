#!/usr/bin/env python3
"""Long and rough use. Each command prints its figures, and fails if a result is not eager's.

soak.py calls [COUNT]        1,000,000 calls of one step: memory, objects and reference counts
soak.py optimizers [COUNT]   10,000 fresh optimizers through one step: the same
soak.py sizes [COUNT]        100,000 calls, no two with the same sizes: the same
soak.py long [COUNT]         a step that is one loop of 100,000 operators, with its backward
soak.py faults [COUNT]       10 rounds of eight processes on one cache, some killed, its files damaged
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import wholestep

WARM_UP = 300
PROCESSES, KILLED = 8, 3


def megabytes(field: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def growth(work: Callable[[], object], count: int, watched: list[object]) -> dict[str, float]:
    """What `count` more runs of `work` add, once it is warm."""

    def levels() -> list[float]:
        gc.collect()
        references = sum(map(sys.getrefcount, [*watched, None, True, False, NotImplemented, torch.float32]))
        files = len(os.listdir("/proc/self/fd"))
        return [megabytes("VmRSS"), sys.getallocatedblocks(), len(gc.get_objects()), references, files]

    def levels_after(runs: int) -> list[float]:
        for _ in range(runs):
            work()
        return levels()

    levels()
    before, after = levels_after(WARM_UP), levels_after(count)
    names = "resident MB", "Python blocks", "objects", "references", "open files"
    return {name: round(end - start, 2) for name, start, end in zip(names, before, after, strict=True)}


def calls(count: int = 1_000_000) -> dict[str, float]:
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model.parameters())
    x, y = torch.randn(4, 8), torch.arange(4)

    @wholestep.compile
    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    figures = growth(lambda: step(x.clone(), y), count, [step, model, optimizer, y, *model.parameters()])
    assert optimizer.state[model[0].weight]["step"] == WARM_UP + count
    return figures | {"compiles": wholestep.stats(step).compiles, "replays": wholestep.stats(step).replays}


def optimizers(count: int = 10_000) -> dict[str, float]:
    model, target = nn.Linear(64, 4).requires_grad_(False), torch.arange(4)

    def plain_step(x: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x.tanh()), target).backward()
        optimizer.step()

    def attack(step: Callable[..., None]) -> torch.Tensor:
        x = torch.zeros(4, 64, requires_grad=True)
        optimizer = torch.optim.Adam([x], lr=0.1)
        for _ in range(3):
            step(x, optimizer)
        return x

    step = wholestep.compile(plain_step)
    figures = growth(lambda: attack(step), count, [step, model, model.weight, target, torch.optim.Adam])
    torch.testing.assert_close(attack(step), attack(plain_step))
    return figures | {"compiles": wholestep.stats(step).compiles, "replays": wholestep.stats(step).replays}


def sizes(count: int = 100_000) -> dict[str, float]:
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model.parameters())
    pairs = [(nodes, edges) for nodes in range(2, 400) for edges in range(2, 400)]
    random.Random(0).shuffle(pairs)

    def loss_of(x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        return model(x.index_add(0, edges[0], x[edges[1]])).square().mean()

    @wholestep.compile
    def step(x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of(x, edges)
        loss.backward()
        optimizer.step()
        return loss.detach()

    batches = ((torch.randn(nodes, 8), torch.randint(nodes, (2, edges))) for nodes, edges in pairs)
    figures = growth(lambda: step(*next(batches)), count, [step, model, optimizer, *model.parameters()])
    batch = next(batches)
    expected = loss_of(*batch).detach()
    torch.testing.assert_close(step(*batch), expected)
    return figures | {"compiles": wholestep.stats(step).compiles, "replays": wholestep.stats(step).replays}


def long(count: int = 100_000) -> dict[str, float]:
    weight = torch.linspace(0.5, 1, 16, dtype=torch.float64, requires_grad=True)

    def plain_step() -> torch.Tensor:
        x = weight
        for _ in range(count // 2):
            x = x.sin() + weight
        return torch.autograd.grad(x.sum(), weight)[0]

    def timed(name: str, function: Callable[[], torch.Tensor]) -> torch.Tensor:
        began = time.perf_counter()
        result = function()
        figures[f"{name} s"] = round(time.perf_counter() - began, 2)
        return result

    figures: dict[str, float] = {}
    step, baseline = wholestep.compile(plain_step), megabytes("VmHWM")
    results = [timed(f"call {number}", step) for number in (1, 2, 3)]
    figures |= {"peak MB": round(megabytes("VmHWM") - baseline), "graphs": wholestep.stats(step).graphs}
    torch.testing.assert_close(results, [timed("eager", plain_step)] * 3)
    return figures | {"compiles": wholestep.stats(step).compiles}


def compile_and_check(width: int) -> None:
    os.setpgid(0, 0)  # so that its compiler dies with it
    step, x = wholestep.compile(lambda x: (x * x).sum()), torch.arange(width, dtype=torch.float64)
    results = {step(x).item() for _ in range(3)}
    sys.exit(results != {(x * x).sum().item()} or wholestep.stats(step).compiles != 1)


def faults(count: int = 10) -> dict[str, float]:
    chance, context, tally = random.Random(0), multiprocessing.get_context("fork"), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WHOLESTEP_CACHE_DIR"] = folder
        for _ in range(count):
            workers = [context.Process(target=compile_and_check, args=(8 + n % 2,)) for n in range(PROCESSES)]
            for worker in workers:
                worker.start()
            for worker in workers[:KILLED]:
                time.sleep(chance.uniform(0.05, 0.5))
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
            for worker in workers:
                worker.join()
                tally[{0: "right", -signal.SIGKILL: "killed"}.get(worker.exitcode, "wrong")] += 1
            for entry in Path(folder).glob("*.so"):
                content, at = entry.read_bytes(), chance.randrange(entry.stat().st_size)
                entry.write_bytes(
                    content[:at] + chance.choice([b"", bytes([content[at] ^ 1]) + content[at + 1 :]])
                )
                tally["files damaged"] += 1
    assert not tally["wrong"], tally
    return {"wrong": 0} | tally


def main() -> None:
    commands = {command.__name__: command for command in (calls, optimizers, sizes, long, faults)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("count", type=int, nargs="?")
    options = parser.parse_args()
    torch.manual_seed(0)
    for name, figure in commands[options.command](*filter(None, [options.count])).items():
        print(f"{name:<16}{figure:>12,}")


if __name__ == "__main__":
    main()
