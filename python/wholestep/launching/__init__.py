"""`python -m wholestep run`. It becomes a plain Python that runs the script, so nothing about that differs.

The new process finds `sitecustomize` in site/, which waits for the script to import torch.
"""

import argparse
import json
import os
import sys
from typing import NoReturn

_USAGE = "python -m wholestep run [--explain FILE] (SCRIPT | -m MODULE | -c CODE | -) [ARGUMENT ...]"


def _own_count(arguments: list[str]) -> int:
    """How many come before the script's."""
    count = 0
    while count < len(arguments) and (arguments[count].startswith("--") or arguments[count] == "-h"):
        count += 2 if arguments[count] == "--explain" else 1
    return count


def _python_options() -> list[str]:
    """Those before `-m wholestep`, in which the -m may have joined others, as in `-um`."""
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    joined = (options.pop() if last == "wholestep" else last).removesuffix("wholestep").removesuffix("m")
    return options if joined == "-" else [*options, joined]


def launch(arguments: list[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        "python -m wholestep run",
        _USAGE,
        "Runs a program as python does, and compiles the steps that repeat in it.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--explain", metavar="FILE", help="at exit, write a page about the steps that were found"
    )
    count = _own_count(arguments)
    page = parser.parse_args([argument for argument in arguments[:count] if argument != "--"]).explain
    if not (program := arguments[count:]):
        parser.error("give a script to run")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S would keep wholestep out of the script: use wholestep.auto()")
    page = None if page is None else os.path.abspath(os.path.expanduser(page))
    if page and (os.path.isdir(page) or not os.access(os.path.dirname(page), os.W_OK)):
        parser.error(f"cannot write {page}")
    path = os.environ.get("PYTHONPATH")
    site = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [site, path])),
        "WHOLESTEP_RUN": json.dumps([path, page]),
    }
    os.execve(sys.executable, [sys.executable, *_python_options(), *program], environment)
