"""The cache of compiled programs, under processes that share it, die and damage it."""

from pathlib import Path

from support.processes import run_python

SOAK = Path(__file__).parents[3] / "benchmarks" / "soak.py"


def test_eight_processes_survive_kills_and_damaged_files():
    printed = run_python(f"import runpy; print(runpy.run_path({str(SOAK)!r})['faults'](2)['right'])").stdout
    assert int(printed) >= 10
