"""Where oneDNN's library is looked for."""

import importlib.metadata
import os

import pytest

from wholestep.backends import onednn


@pytest.fixture
def system(tmp_path, monkeypatch):
    """A folder on the loader's path that holds the library, with no wheel installed."""
    (tmp_path / "libdnnl.so.3").touch()
    monkeypatch.delenv("WHOLESTEP_ONEDNN", raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [])
    return tmp_path


def test_the_variable_wins_and_can_turn_it_off(system, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_ONEDNN", "/chosen/libdnnl.so")
    assert onednn.find() == "/chosen/libdnnl.so"
    monkeypatch.setenv("WHOLESTEP_ONEDNN", "")
    assert onednn.find() is None


def test_the_wheel_comes_before_the_system(system, monkeypatch):
    assert onednn.find() == str(system / "libdnnl.so.3")
    info = system / "venv/site-packages/onednn_cpu_gomp-1.dist-info"
    info.mkdir(parents=True)
    (info / "RECORD").write_text("../libdnnl.so.3,,\n")
    (system / "venv/libdnnl.so.3").touch()
    monkeypatch.setattr(
        importlib.metadata, "distributions", lambda name: [importlib.metadata.Distribution.at(info)]
    )
    assert onednn.find() == str(system / "venv/libdnnl.so.3")


def test_the_working_folder_is_never_searched(system, monkeypatch):
    monkeypatch.chdir(system)
    monkeypatch.setenv("LD_LIBRARY_PATH", os.pathsep.join(["", "."]))
    assert onednn.find() != str(system / "libdnnl.so.3")
