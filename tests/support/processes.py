"""Runs Python in a process of its own."""

import os
import subprocess
import sys
import textwrap


def run_python(source, **environment):
    """The source must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result
