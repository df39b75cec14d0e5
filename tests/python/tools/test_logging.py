"""What a compile writes to the log and to a terminal."""

import io
import logging
import re
import sys
import threading

import pytest
import torch
from support.steps import varying

import wholestep
from wholestep.explaining import progress


def test_compiles_recompiles_and_breaks_are_logged_and_nothing_is_printed(caplog, capfd):
    caplog.set_level(logging.INFO, "wholestep")
    step = wholestep.compile(lambda x: varying(x * x.exp().sum().item()))
    for width in (3, 3, 3, 5, 5, 5):
        step(torch.ones(4, width))
    assert sum("compiled a graph" in message for message in caplog.messages) == 4
    assert re.search(r"was recompiled: .*test_logging\.py:\d+: exp was given float32\[4, 5\]", caplog.text)
    assert re.search(r"has a graph break: .*test_logging\.py:\d+: item needs", caplog.text)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("is_terminal", "patience", "lines"), [(True, 0.001, 2), (True, 600, 0), (False, 0.001, 0)]
)
def test_a_slow_compile_is_announced_only_on_a_terminal(is_terminal, patience, lines, monkeypatch, tmp_path):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", patience)
    monkeypatch.setenv("WHOLESTEP_CACHE_DIR", str(tmp_path))
    step, threads = wholestep.compile(varying), threading.active_count()
    for _ in range(2):
        step(torch.ones(4))
    assert len(re.findall(r"^wholestep: compil\w+ varying", screen.getvalue(), re.MULTILINE)) == lines
    assert threading.active_count() == threads
