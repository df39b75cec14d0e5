#!/usr/bin/env python3
"""What each fusion buys: a step's time and working memory with it switched off, over those with it on.

    fusions.py [FUSION ...]

Both versions are timed in turns within one process, and must give the same losses.
"""

from __future__ import annotations

import argparse
import os
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from run import Runner
from torch import nn
from workloads import WORKLOADS, Decoder, labelled, mlp, supervised_zeroing_last

import wholestep

ROUNDS = 7


def clipped_mlp() -> Any:
    model = mlp(2048, 2048, 2048, 10, activation=nn.GELU)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    return supervised_zeroing_last(model, optimizer, clip=1.0), labelled(8, 2048)


def long_attention() -> Any:
    model = nn.Sequential(Decoder(64, 4), nn.Flatten(), nn.Linear(512 * 64, 10))
    return supervised_zeroing_last(model, torch.optim.AdamW(model.parameters(), lr=1e-5)), labelled(
        4, 512, 64
    )


def soft_assignment() -> Any:
    """Optimises logits directly, so its time goes into reductions rather than products."""
    logits = torch.randn(4096, 1024, requires_grad=True)
    optimizer = torch.optim.SGD([logits], lr=1.0)
    step = supervised_zeroing_last(lambda _: F.layer_norm(logits, (1024,)), optimizer)
    return step, labelled(4096, classes=1024)


BUILDERS: dict[str, Callable[..., Any]] = {name: build for name, (_, build) in WORKLOADS.items()}
BUILDERS |= {build.__name__: build for build in (clipped_mlp, long_attention, soft_assignment)}

# A step that each is meant for.
SHOWN_ON = {
    "loops": "mnist_mlp",
    "recompute": "long_attention",
    "rebuild": "clipped_mlp",
    "in_place": "long_attention",
    "small_steps": "ppo",
    "winograd": "resnet20",
    "rows": "soft_assignment",
    "epilogue": "long_attention",
    "chain": "pinn",
    "running_sum": "pinn",
    "panel_update": "wide_mlp",
    "shared_sweep": "wide_mlp",
    "embedding_rows": "recommender",
}


def runner_without(fusion: str, workload: str) -> Runner:
    os.environ["WHOLESTEP_DISABLE_FUSIONS"] = fusion
    return Runner("wholestep", BUILDERS[workload])


def megabytes(runner: Runner) -> float:
    schedule = wholestep.explain(runner.step)._report.graphs[0].schedule
    assert schedule
    return schedule.work_bytes / 2**20


def compare(fusion: str, workload: str) -> str:
    runners = runner_without("", workload), runner_without(fusion, workload)
    torch.testing.assert_close(runners[1].losses, runners[0].losses, rtol=5e-3, atol=1e-4)
    for _ in range(ROUNDS):
        for runner in runners:
            runner.time_round(0.1)
    on, off = (statistics.median(runner.times) * 1e6 for runner in runners)
    memory = " | ".join(f"{megabytes(runner):.1f}" for runner in runners)
    return f"| `{fusion}` | {workload} | {on:,.0f} | {off:,.0f} | {off / on:.2f}x | {memory} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", metavar="FUSION", help="or FUSION:WORKLOAD")
    chosen = [name.partition(":")[::2] for name in parser.parse_args().only or SHOWN_ON]
    for fusion, workload in chosen:
        if (workload or SHOWN_ON.get(fusion)) not in BUILDERS:
            parser.error(f"fusions are {', '.join(SHOWN_ON)}; workloads are {', '.join(BUILDERS)}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Fusion | Step | On, µs | Off, µs | Gain | On, MB | Off, MB |\n" + "| --- " * 7 + "|")
    for fusion, workload in chosen:
        print(compare(fusion, workload or SHOWN_ON[fusion]), flush=True)


if __name__ == "__main__":
    main()
