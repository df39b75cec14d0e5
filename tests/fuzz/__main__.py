"""Compares random steps with eager, and saves each failure as a short program."""

import argparse
import collections
import faulthandler
import hashlib
import multiprocessing
import os
import re
import sys
from pathlib import Path

import hypothesis
import torch
import torch._dynamo  # torch.optim imports it on first use: once here, not once in each worker

import wholestep

from .compare import difference
from .generate import programs
from .program import load, shrink

BATCH = 500  # steps for each worker, which a crash or hang ends
INTERPRETED_CALLS, COMPILED_CALLS = 4, 9  # the second leaves room for changes after replay has begun
PROGRESS = 50
HANG_SECONDS = 300


def kind_of(problem):
    """What differs, without where."""
    return re.sub(r"\[.*?\]|\d+", "", problem.splitlines()[0]).split()[-1]


def judge(program, **options):
    return difference(program.function(), str(program), **options)


def shrunk(program, problem):
    """Noise is slow, so it judges only the result of shrinking."""
    kind = kind_of(problem)
    small = shrink(program, lambda smaller: kind_of(judge(smaller, noisy_runs=0) or "none") == kind)
    small_problem = judge(small)
    return (small, small_problem) if small_problem else (program, problem)


def work(seed, count, options, pipe):
    """Announces each program before it runs, so that the parent knows which one crashed."""
    faulthandler.enable()
    torch.set_num_threads(options.threads)

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs(INTERPRETED_CALLS if "WHOLESTEP_INTERPRET" in os.environ else COMPILED_CALLS))
    def check(program):
        steps = []
        pipe.send(("start", program))
        problem = judge(program, jit=lambda step: steps.append(wholestep.compile(step)) or steps[-1])
        if problem and options.shrink:
            program, problem = shrunk(program, problem)
        stats = wholestep.stats(steps[0])
        reached = {
            "captured": stats.graphs > 0,
            "compiled": stats.compiles > 0,
            "replayed": stats.replays > 0,
        }
        pipe.send(("end", program, problem, reached))

    check()
    pipe.send(("done",))


def save(program, problem, folder):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{kind_of(problem)}_{hashlib.sha256(str(program).encode()).hexdigest()[:8]}.py"
    path.write_text("".join(f"# {line}\n" for line in problem.splitlines()) + str(program))
    print(f"{path}: {problem.splitlines()[0]}", flush=True)


def report(distinct, totals):
    print(f"{len(distinct)} steps:", ", ".join(f"{n} {what}" for what, n in totals.items()), flush=True)


def run_batch(seed, count, options, distinct, totals):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=work, args=(seed, count, options, theirs))
    worker.start()
    theirs.close()
    program, problem = None, "the program ends in a hang"
    try:
        while ours.poll(HANG_SECONDS):
            event, *details = ours.recv()
            if event == "done":
                return
            program = details[0]
            if event == "start":
                is_new = program not in distinct
                distinct.add(program)
            elif is_new:
                totals.update(details[2], failed=bool(details[1]))
                if details[1]:
                    save(program, details[1], options.failures)
                if len(distinct) % PROGRESS == 0:
                    report(distinct, totals)
    except EOFError:
        problem = "the program ends in a crash"
    finally:
        worker.kill()
        worker.join()
    totals["failed"] += 1
    save(program, problem, options.failures)


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("saved", nargs="*", type=Path, help="judge these saved programs instead")
    parser.add_argument("--interpreted", type=int, default=18_000, help="steps to run without the C compiler")
    parser.add_argument("--compiled", type=int, default=2_000, help="steps to run with it")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--max-failures", type=int, default=20, help="start no new batch after this many")
    parser.add_argument("--no-shrink", dest="shrink", action="store_false")
    parser.add_argument("--failures", type=Path, default=Path("build/fuzz"), help="where to save them")
    options = parser.parse_args()

    totals, distinct = collections.Counter(failed=0), set()
    for path in options.saved:
        problem = difference(load(path.read_text()), path.read_text())
        totals["failed"] += bool(problem)
        print(f"{path}: {problem or 'agrees with eager'}", flush=True)
    batches = 0
    for interpret, count in () if options.saved else (("1", options.interpreted), ("", options.compiled)):
        os.environ.pop("WHOLESTEP_INTERPRET", None)
        os.environ.update({"WHOLESTEP_INTERPRET": interpret} if interpret else {})
        goal = len(distinct) + count
        while len(distinct) < goal and totals["failed"] < options.max_failures:
            batches += 1
            run_batch(
                f"{options.seed}.{batches}", min(BATCH, goal - len(distinct) + 1), options, distinct, totals
            )
    if distinct:
        report(distinct, totals)
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
