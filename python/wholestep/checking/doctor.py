"""`python -m wholestep doctor`: what wholestep finds on this machine, and whether it works."""

import os
import platform
import re
import time
import warnings
from collections.abc import Callable

import torch

from wholestep import _core, startup
from wholestep.backends import onednn
from wholestep.explaining.report import counted, printable, size

_OPENMP = re.compile(r"/lib[gi]?omp[-.\d][^/]*$")


def describe_cache(clears: bool = False) -> str:
    folder, entries, used, limit = _core.visit_cache(clears)
    return (
        f"{folder}: {'removed ' * clears}{counted(entries, 'program')}, {size(used)} of at most {size(limit)}"
    )


def _torch() -> str:
    if startup.problem:
        raise RuntimeError(startup.problem)
    return f"{torch.__version__}, on {platform.machine()}"


def _python() -> str:
    if not _core.KNOWS_PYTHON:
        raise RuntimeError(startup.UNKNOWN_PYTHON)
    return platform.python_version()


def _onednn() -> str:
    path = onednn.find()
    return f"{_core.open_onednn(path)}, {path}" if path else "none, so every product is generated"


def _threads() -> str:
    runtimes = sorted({path for *_, path in _core.mappings() if _OPENMP.search(path)})
    threads, processors = torch.get_num_threads(), _core.processors()
    if threads > processors:
        raise RuntimeError(
            f"{threads} threads share {counted(processors, 'processor')}: lower OMP_NUM_THREADS"
        )
    if len(runtimes) > 1:
        raise RuntimeError(f"several OpenMP runtimes compete for the processors: {', '.join(runtimes)}")
    return f"{threads}, on {counted(processors, 'processor')}" + "".join(
        f", from {path}" for path in runtimes
    )


def _cuda() -> str:
    if startup.problem:
        startup.refuse()
    from wholestep.backends import cuda

    return cuda.describe()


def _settings() -> str:
    chosen = (
        f"{name}={value}"
        for name, value in os.environ.items()
        if name.startswith("WHOLESTEP_") or name == "CC"
    )
    return " ".join(sorted(chosen)) or "none"


def _self_test() -> str:
    if startup.problem:
        startup.refuse()
    from wholestep.checking import selftest

    began = time.monotonic()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "wholestep")  # the error says the same
        selftest.run(natively=True)
    return f"a compiled Adam step matches eager ({time.monotonic() - began:.1f} s)"


# Each check, and what its failure costs. Without a cost, it fails the examination.
_CHECKS: list[tuple[str, Callable[[], str], str | None]] = [
    ("Python", _python, startup.LOST_WITHOUT_PYTHON),
    ("torch", _torch, None),
    ("Compiler", _core.find_compiler, None),
    ("oneDNN", _onednn, "every product is generated"),
    ("Threads", _threads, "steps may be several times slower"),
    ("CUDA", _cuda, "PyTorch runs the steps on that device"),
    ("Cache", describe_cache, "each process compiles afresh"),
    ("Settings", _settings, None),
    ("Self-test", _self_test, None),
]


def examine() -> bool:
    """Prints a line for each check. False if steps cannot be compiled."""
    verdicts = set()
    for name, check, cost in _CHECKS:
        try:
            verdict, found = "ok", check()
        except Exception as error:
            verdict, found = ("warning", f"{error}; {cost}") if cost else ("FAILED", str(error))
        verdicts.add(verdict)
        print(f"{name:<11}{verdict:<9}{printable(found)}", flush=True)
    return "FAILED" not in verdicts
