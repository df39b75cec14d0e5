#!/usr/bin/env python3
"""Time workloads under DistributedDataParallel, eagerly and compiled, on gloo ranks of one thread each.

    torchrun --standalone --nproc-per-node 2 data_parallel.py [WORKLOAD ...]

It then models a step on more ranks, from the compiled step's time alone and the size of its gradients.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workloads import WORKLOADS

import wholestep

WARM_STEPS = 8
MODELLED_RANKS = 2, 4, 8, 16, 32, 64


class Runner:
    def __init__(self, workload: str, is_compiled: bool, is_wrapped: bool = True, **options: Any) -> None:
        torch.manual_seed(dist.get_rank())
        step, self.batch = WORKLOADS[workload][1](**options)
        model = step.__closure__[step.__code__.co_freevars.index("model")]
        self.gradient_bytes = sum(parameter.nbytes for parameter in model.cell_contents.parameters())
        if is_wrapped:
            model.cell_contents = DistributedDataParallel(model.cell_contents)
        self.step = wholestep.compile(step) if is_compiled else step
        self.losses = [self().item() for _ in range(WARM_STEPS)]

    def __call__(self) -> torch.Tensor:
        return self.step(*self.batch())


def seconds_per_call(function: Callable[[], object], calls: int) -> float:
    """On the slowest rank."""
    dist.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        function()
    elapsed = torch.tensor(time.perf_counter() - began)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / calls


def measure(workload: str, rounds: int) -> tuple[dict[str, float], int]:
    eager, compiled = Runner(workload, False), Runner(workload, True)
    torch.testing.assert_close(compiled.losses, eager.losses, rtol=5e-3, atol=1e-4)
    stats = wholestep.stats(compiled.step)
    assert stats.graphs == 1 and not stats.breaks, stats
    message = torch.zeros(eager.gradient_bytes // 4)
    functions = {
        "eager": eager,
        "fused": Runner(workload, False, fused=True),
        "wholestep": compiled,
        "alone": Runner(workload, True, is_wrapped=False),
        "all_reduce": lambda: dist.all_reduce(message),
    }
    calls = max(2, round(0.2 / seconds_per_call(eager, 3)))
    times = [[seconds_per_call(function, calls) for function in functions.values()] for _ in range(rounds)]
    medians = map(statistics.median, zip(*times, strict=True))
    return dict(zip(functions, medians, strict=True)), eager.gradient_bytes


def modelled_efficiency(compute: float, size: int, ranks: int, latency: float, bandwidth: float) -> float:
    """A ring all-reduce that overlaps nothing: each rank sends 2 (n - 1) pieces of 1/n of the gradients."""
    return compute / (compute + 2 * (ranks - 1) * (latency + size / ranks / bandwidth))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["tabular", "mnist_mlp", "gpt"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--latency", type=float, default=25, help="of the modelled network, in microseconds")
    parser.add_argument("--bandwidth", type=float, default=25, help="of the modelled network, in Gbit/s")
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    network = options.latency * 1e-6, options.bandwidth * 1e9 / 8
    for workload in options.workloads:
        row, size = measure(workload, options.rounds)
        if dist.get_rank():
            continue
        cells = [f"{name} {seconds * 1e6:,.0f} us" for name, seconds in row.items()]
        cells.append(f"{row['eager'] / row['wholestep']:.2f}x eager DDP")
        print(f"{workload:12}", " | ".join(cells))
        shares = (f"{n}: {modelled_efficiency(row['alone'], size, n, *network):.0%}" for n in MODELLED_RANKS)
        print(f"{'':12} {size:,} bytes of gradients; modelled efficiency by ranks:", *shares, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
