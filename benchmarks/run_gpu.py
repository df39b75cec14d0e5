#!/usr/bin/env python3
"""Time the workloads of run.py on a GPU, within a limit of time.

Each workload has a process of its own, so that a device fault spoils no other. They all compile at once, and
are then timed one at a time. The runners that start quickly come first, and `torch.compile` has the time that
is left. reduce-overhead is that mode of `torch.compile`, and cuda-graph is the fused step, captured by hand.
`start` is measured while the others compile. The JSON file is written after each row.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import run

STAGES = "fused,cuda-graph,wholestep", "reduce-overhead", "inductor"
TIMING_SECONDS = 60  # what a stage leaves for its timing


def serve(pipe: Connection, workload: str, device: str, rounds: int) -> None:
    """Adds the runners in each list that it is sent, and times them all when it is sent none."""
    warnings.simplefilter("ignore")
    build = run.WORKLOADS[workload][1]
    runners = {"eager": run.Runner("eager", build, device)}
    while True:
        if names := pipe.recv():
            run.add_runners(runners, names, build, device)
        pipe.send(None if names else run.time_in_turns(runners, rounds))


class Worker:
    def __init__(self, name: str, device: str, rounds: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, (self._pipe, theirs) = name, context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, name, device, rounds))
        self.process.start()
        theirs.close()

    def send(self, names: list[str]) -> None:
        if self.process.is_alive():
            self._pipe.send(names)

    def receive(self, deadline: float) -> Any:
        """None, with the process stopped, if it has died or is late."""
        if self._pipe.closed:
            return None
        try:
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
            print(f"{self.name:15} is out of time", flush=True)
        except (EOFError, ConnectionError):
            print(f"{self.name:15} has died", flush=True)
        self.stop()
        return None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self._pipe.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*")
    parser.add_argument("--stages", nargs="+", default=STAGES, help="lists of runners, each joined by commas")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=420)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    workers = [Worker(name, options.device, options.rounds) for name in run.chosen_workloads(options.only)]
    results = {}
    try:
        for stage in options.stages:
            if time.monotonic() > deadline - TIMING_SECONDS:
                break
            print(f"With {stage}: microseconds a step (start in s)", flush=True)
            for worker in workers:
                worker.send(stage.split(","))
            for worker in workers:
                worker.receive(deadline - TIMING_SECONDS)
            for worker in workers:
                worker.send([])
                if row := worker.receive(deadline):
                    results[worker.name] = row
                    run.print_row(worker.name, row)
                    if options.json:
                        options.json.write_text(json.dumps(results, indent=1))
    finally:
        for worker in workers:
            worker.stop()
    return 0 if all("wholestep" in results.get(worker.name, ()) for worker in workers) else 1


if __name__ == "__main__":
    sys.exit(main())
