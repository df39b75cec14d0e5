#!/usr/bin/env python3
"""Run each case eagerly and compiled, and compare results, printed text and random state.

    run.py [-k TEXT] [--with wholestep|auto|torch|noise] [--level LEVEL] [--no-replay] [--device cuda]
           [--jobs N] [FILE_OR_DIR ...]

`--with auto` runs each body inside `wholestep.auto()`, with no decorator, and judges only results.
`--with torch` scores torch.compile on the same cases. `--with noise` checks the cases themselves:
it perturbs eager arithmetic in the last bits, and a case that then fails is ill-conditioned.
`--device cuda` skips the cases that on_gpu.py lists, and fails any whose CUDA code is rejected.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import importlib.util
import io
import multiprocessing
import random
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
import on_gpu
import torch
import torch._dynamo  # torch.optim imports it on first use: once here, not once per case
from harness import CASES, LEVELS, Case, difference
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
ROUNDED = PRODUCTS | {"sum", "mean", "exp", "tanh", "sigmoid", "gelu", "_softmax", "_log_softmax"}


class Noise(TorchDispatchMode):
    """Stands in for a correct compiler that sums in another order."""

    generator = torch.Generator().manual_seed(1)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if getattr(op, "_opname", "") not in ROUNDED or out.dtype not in (torch.float32, torch.float64):
            return out
        if out.layout == torch.strided and not out.is_meta and not out._is_zerotensor():
            wobble = torch.randn(out.shape, generator=self.generator, dtype=out.dtype)
            out.mul_(1 + 2 * torch.finfo(out.dtype).eps * wobble)
        return out


def with_noise(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def noisy(*args: Any, **kwargs: Any) -> Any:
        with Noise():
            return step(*args, **kwargs)

    return noisy


def observe(case: Case, jit: Callable[..., Any], device: str) -> dict[str, Any]:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_grad_enabled(True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        result = case.body(jit)
    assert result is not None, "the case returns nothing to compare"
    return {
        "returned": result,
        "printed": printed.getvalue(),
        "grad mode": torch.is_grad_enabled(),
        "next random numbers": [
            torch.rand((), device=device).item(),
            random.random(),
            float(np.random.rand()),
        ],
    }


def shortfall(case: Case, stats: Any, options: argparse.Namespace) -> str | None:
    level = min(LEVELS.index(case.expect), LEVELS.index(options.level))
    if level >= 1 and stats.graphs < 1:
        return "no captured graph ran"
    if level >= 2 and stats.compiles < 1:
        return "nothing was compiled to native code"
    if level >= 2 and (stats.graphs != 1 or stats.breaks):
        return f"{stats.graphs} graphs, breaks: {list(stats.breaks)}"
    if level >= 3 and stats.delegated:
        return f"delegated to PyTorch: {sorted(stats.delegated)}"
    if level >= 1 and case.max_compiles is not None and stats.compiles > case.max_compiles:
        return f"{stats.compiles} compiles, at most {case.max_compiles} expected"
    if level >= 1 and case.replay and not options.no_replay and not stats.replays:
        return "no call skipped Python"
    return None


def hasty_auto() -> contextlib.AbstractContextManager[Any]:
    """A case takes few steps, so this one records from the third."""
    import wholestep
    from wholestep.finding import finder, steps, survey

    finder.TURNS_ON_TRUST = finder.FORWARDS_ON_TRUST = survey.TURNS = 1
    steps.TIMED_CALLS = 0
    return wholestep.auto()


def judge(case: Case, options: argparse.Namespace) -> str | None:
    if options.compiler == "wholestep":
        import wholestep

        compiler = wholestep.compile
    else:
        compiler = {"auto": lambda step: step, "torch": torch.compile, "noise": with_noise}[options.compiler]
    steps = []

    def jit(step: Callable[..., Any]) -> Callable[..., Any]:
        steps.append(compiler(step))
        return steps[-1]

    for module in case.needs:  # a first import may draw random numbers
        importlib.import_module(module)
    try:
        want = observe(case, lambda step: step, options.device)
    except Exception as error:
        raise RuntimeError(f"eager raises {type(error).__name__}: {error}") from error
    with hasty_auto() if options.compiler == "auto" else contextlib.nullcontext() as found:
        got = observe(case, jit, options.device)
    if options.verbose and found is not None:
        print(f"{case.name}: {found}", flush=True)
    if problem := difference(want, got, case.tolerance, "run"):
        return f"WRONG {problem}"
    if options.compiler == "wholestep":
        short = (shortfall(case, wholestep.stats(step), options) for step in steps)
        return next((f"SHORT {problem}" for problem in short if problem), None)
    return None


def child(case: Case, options: argparse.Namespace, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    if options.device == "cuda":
        on_gpu.move_cases()
    try:
        pipe.send(judge(case, options))
    except Exception as error:
        if options.verbose:
            traceback.print_exc()
        pipe.send(f"ERROR {type(error).__name__}: {error}".splitlines()[0][:300])


class Trial:
    """Judges a case in a process of its own, so that a crash, a hang or a GPU's fault fails it alone."""

    def __init__(self, case: Case, options: argparse.Namespace) -> None:
        context = multiprocessing.get_context("fork")
        self.case, self.deadline = case, time.monotonic() + options.timeout
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=child, args=(case, options, theirs))
        self.process.start()
        theirs.close()

    def is_over(self) -> bool:
        return self.pipe.poll() or time.monotonic() > self.deadline

    def problem(self) -> str | None:
        try:
            return self.pipe.recv() if self.pipe.poll() else "ERROR no answer in time"
        except EOFError:
            self.process.join()
            return f"ERROR the process died with status {self.process.exitcode}"
        finally:
            self.process.kill()
            self.process.join()
            self.pipe.close()


def verdicts(cases: list[Case], options: argparse.Namespace) -> Iterator[tuple[Case, str | None]]:
    waiting, running = cases[::-1], []
    while waiting or running:
        while waiting and len(running) < options.jobs:
            running.append(Trial(waiting.pop(), options))
        wait([trial.pipe for trial in running], timeout=1)
        for trial in [trial for trial in running if trial.is_over()]:
            running.remove(trial)
            yield trial.case, trial.problem()


def can_run(case: Case, device: str) -> bool:
    is_left_out = device == "cuda" and case.name in on_gpu.RACING | on_gpu.FOR_THE_CPU
    return not is_left_out and all(importlib.util.find_spec(module) for module in case.needs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path, default=[Path(__file__).parent / "cases"])
    parser.add_argument("-k", default="", help="only cases whose name contains this")
    parser.add_argument("-v", "--verbose", action="store_true")
    parser.add_argument(
        "--with", dest="compiler", default="wholestep", choices=["wholestep", "auto", "torch", "noise"]
    )
    parser.add_argument("--level", default="native", choices=LEVELS, help="ask for no more than this")
    parser.add_argument("--no-replay", action="store_true", help="do not ask that Python is skipped")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--sample", type=int, help="only this many cases, chosen with a fixed seed")
    parser.add_argument("--timeout", type=int, default=180, help="seconds for one case")
    parser.add_argument("--jobs", type=int, default=1, help="how many cases run at once")
    options = parser.parse_args()

    for path in options.paths:
        for file in sorted(path.glob("*.py")) if path.is_dir() else [path]:
            sys.path.append(str(file.parent))
            importlib.import_module(file.stem)
    cases = [case for case in CASES if options.k in case.name]
    cases = random.Random(0).sample(cases, options.sample) if options.sample else cases
    possible, failed = [case for case in cases if can_run(case, options.device)], 0
    for case, problem in verdicts(possible, options):
        if problem:
            failed += 1
            print(f"{case.name}: {problem}", flush=True)
    passed, skipped = len(possible) - failed, len(cases) - len(possible)
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 0 if passed and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
