"""Runs Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def run_python(source, **environment):
    """The source must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result


def environment_for_tests():
    """Adds tests/ to a child's PYTHONPATH, so that it can import `support` and `fuzz`."""
    paths = str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
