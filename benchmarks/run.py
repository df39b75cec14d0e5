#!/usr/bin/env python3
"""Time each workload under wholestep and its peers, in turns within one process.

    run.py [--runners eager,fused,inductor,inductor-joint,jax,wholestep] [--json FILE] [WORKLOAD_OR_GROUP ...]

eager: as written. fused: eager with `fused=True` optimizers. inductor: `torch.compile` on the step.
inductor-joint: `torch.compile` tuned: `backward()` traced too, C++ wrapper, eager `fused=True` optimizer.
jax: jax_peer.py, in a process of its own right after the others; JAX_PYTHON may name its interpreter.
A PyTorch runner's losses must follow eager's, or its time does not count. Times are medians over the rounds;
`start` is the first three calls, which include compiling (cold only if the caches are empty).
The group `large` runs only when named, and has no JAX peer. costs.py measures start-up and memory, and
run_gpu.py times a GPU.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import large
import torch
import torch._dynamo
import torch._inductor.config
from gpu_peers import HandCaptured
from workloads import WORKLOADS

CHECKED_STEPS = 6
RUNNERS = "eager,fused,inductor,inductor-joint,wholestep"


def chosen_workloads(only: list[str]) -> dict[str, Callable[..., Any]]:
    return {
        name: build
        for name, (group, build) in WORKLOADS.items()
        if ({name, group} & set(only) if only else group != large.GROUP)
    }


def compiled(runner: str, step: Callable[..., Any]) -> Callable[..., Any]:
    torch._dynamo.config.trace_autograd_ops = runner == "inductor-joint"
    if runner == "inductor-joint":
        leave_optimizers_eager(step)
        return torch.compile(step, options={"cpp_wrapper": True})
    if runner == "inductor":
        return torch.compile(step)
    if runner == "reduce-overhead":
        return torch.compile(step, mode=runner)
    if runner == "cuda-graph":
        return HandCaptured(step, optimizers_of(step))
    if runner == "wholestep":
        import wholestep

        return wholestep.compile(step)
    return step


class Runner:
    def __init__(self, name: str, build: Callable[..., Any], device: str = "cpu") -> None:
        torch.manual_seed(0)
        with torch.device(device):
            is_fused = name in ("fused", "inductor-joint", "cuda-graph")
            self.step, self.batch = build(fused=True) if is_fused else build()
        self.step = compiled(name, self.step)
        began = time.perf_counter()
        self.losses = [self.step(*self.batch()).item() for _ in range(3)]
        self.start = time.perf_counter() - began
        self.losses += [self.step(*self.batch()).item() for _ in range(CHECKED_STEPS - 3)]
        self.times: list[float] = []

    def time_round(self, seconds: float) -> None:
        self.step(*self.batch()).item()
        calls, began = 0, time.perf_counter()
        while time.perf_counter() - began < seconds:
            loss = self.step(*self.batch())
            calls += 1
        assert math.isfinite(loss.item())  # which also waits for a GPU
        self.times.append((time.perf_counter() - began) / calls)


def optimizers_of(step: Callable[..., Any]) -> list[torch.optim.Optimizer]:
    held = (cell.cell_contents for cell in step.__closure__ or ())
    return [value for value in held if isinstance(value, torch.optim.Optimizer)]


def leave_optimizers_eager(step: Callable[..., Any]) -> None:
    for optimizer in optimizers_of(step):
        optimizer.step = torch.compiler.disable(optimizer.step)


def measure_jax(workload: str) -> dict[str, float]:
    command = [os.environ.get("JAX_PYTHON", sys.executable), Path(__file__).parent / "jax_peer.py", workload]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)[workload]


def add_runners(runners: dict[str, Runner], names: list[str], build: Callable[..., Any], device: str) -> None:
    """`runners` has eager already."""
    for name in names:
        try:
            runner = Runner(name, build, device)
            torch.testing.assert_close(runner.losses, runners["eager"].losses, rtol=5e-3, atol=1e-4)
            runners[name] = runner
        except Exception as error:
            print(f"  {name} fails: {type(error).__name__}: {str(error).splitlines()[0][:120]}", flush=True)


def time_in_turns(runners: dict[str, Runner], rounds: int) -> dict[str, dict[str, float]]:
    for _ in range(rounds):
        for runner in runners.values():
            runner.time_round(0.15)
    return {
        name: {"step": statistics.median(r.times[-rounds:]), "start": r.start} for name, r in runners.items()
    }


def measure(build: Callable[..., Any], names: list[str], rounds: int) -> dict[str, dict[str, float]]:
    torch.compiler.reset()
    runners = {"eager": Runner("eager", build)}
    add_runners(runners, [name for name in names if name not in ("eager", "jax")], build, "cpu")
    row = time_in_turns(runners, rounds)
    return row | ({"jax": measure_jax(build.__name__)} if "jax" in names else {})


def speedup(row: dict[str, dict[str, float]]) -> float:
    """The fastest PyTorch peer's step time over wholestep's; 0 if wholestep failed."""
    if "wholestep" not in row:
        return 0.0
    peers = (times["step"] for name, times in row.items() if name not in ("wholestep", "jax"))
    return min(peers) / row["wholestep"]["step"]


def print_row(name: str, row: dict[str, dict[str, float]]) -> None:
    cells = [f"{runner} {r['step'] * 1e6:,.1f} ({r['start']:.1f})" for runner, r in row.items()]
    if "wholestep" in row:
        cells.append(f"{speedup(row):.2f}x the fastest PyTorch peer")
    if {"wholestep", "jax"} <= row.keys():
        cells.append(f"{row['jax']['step'] / row['wholestep']['step']:.2f}x JAX")
    print(f"{name:15}", " | ".join(cells), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*")
    parser.add_argument("--runners", default=RUNNERS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    names, results = options.runners.split(","), {}
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; microseconds a step (start in s)")
    for name, build in chosen_workloads(options.only).items():
        # The large ones have dropout, which must draw eager's numbers for the losses to be compared.
        torch._inductor.config.fallback_random = WORKLOADS[name][0] == large.GROUP
        results[name] = measure(build, names, options.rounds)
        print_row(name, results[name])
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    return 0 if results and ("wholestep" not in names or all(map(speedup, results.values()))) else 1


if __name__ == "__main__":
    sys.exit(main())
