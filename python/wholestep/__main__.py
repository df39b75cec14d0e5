"""Checks an installation of wholestep, and manages its cache of compiled programs."""

import argparse
import sys

from wholestep.checking import doctor
from wholestep.explaining.report import printable


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m wholestep", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "doctor", help="check the compiler, oneDNN, threads, CUDA and cache, and run a self-test"
    )
    cache = commands.add_parser("cache", help="show or clear the cache")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    chosen = parser.parse_args(arguments)
    if chosen.command == "doctor":
        return 0 if doctor.examine() else 1
    try:
        print(printable(doctor.describe_cache(chosen.action == "clear")))
    except OSError as error:
        print(f"wholestep: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
