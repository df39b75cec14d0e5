"""`python -m wholestep doctor` and `python -m wholestep cache`."""

import os
import re

import pytest

from wholestep import _core, seam, startup
from wholestep.__main__ import main


def test_doctor_compiles_a_step_and_cache_shows_and_clears_it(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("WHOLESTEP_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").write_text("not ours")
    assert main(["doctor"]) == 0
    verdicts = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines())
    assert {"Compiler", "oneDNN", "Threads", "CUDA", "Cache"} < verdicts.keys()
    assert verdicts["Self-test"] == "ok"
    assert [main(command.split()) for command in ("cache", "cache clear", "cache show")] == [0, 0, 0]
    counts = re.findall(r": (.*) programs?,", capsys.readouterr().out)
    assert counts == ["1", "removed 1", "0"]
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_doctor_names_what_is_wrong(monkeypatch, tmp_path, capsys):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("WHOLESTEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert (main(["doctor"]), main(["cache"])) == (1, 1)
    printed = capsys.readouterr()
    assert re.search(r"Compiler +FAILED .*no-such-compiler", printed.out)
    assert re.search(r"Cache +warning +other users can write", printed.out)
    assert re.search(r"Self-test +FAILED .*no C compiler", printed.out)
    assert "other users can write" in printed.err


def test_an_unknown_python_is_named_with_what_is_lost(monkeypatch, capsys):
    monkeypatch.setattr(_core, "KNOWS_PYTHON", 0)
    assert main(["doctor"]) == 0
    assert re.search(r"Python +warning +this Python is not .* no step is replayed", capsys.readouterr().out)
    monkeypatch.setattr(seam, "install", lambda: None)
    with pytest.warns(RuntimeWarning, match="no step is replayed") as warned:
        assert startup.start.__wrapped__()
    assert len(warned) == 1
