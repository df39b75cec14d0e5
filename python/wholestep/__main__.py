"""Runs a script with its steps compiled, checks an installation, and manages the cache."""

import argparse
import sys

from wholestep import launching


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["run"]:
        launching.launch(arguments[1:])
    from wholestep.checking import doctor  # and so torch, which `run` leaves to the script
    from wholestep.explaining.report import printable

    parser = argparse.ArgumentParser(prog="python -m wholestep", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="run a script or module, and compile the steps that repeat in it")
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
