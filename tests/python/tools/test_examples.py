"""Runs each example, briefly, and checks that it learns what it says and stays one graph."""

import re
import runpy
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
EXAMPLES = TESTS.parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path, capsys, deterministic):
    def run_example(name, *arguments, steps):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        printed = capsys.readouterr().out
        # A step that is not replayed may happen to end on a call that times eager.
        whole, timing = r"graphs=1, breaks=\(\), delegated=\(\)", r"graphs=0, [^\n]*? it is being timed"
        assert len(re.findall(rf"compiles=[12], (?:{whole}|{timing})", printed)) == steps, printed
        return printed

    return run_example


def figures(label, printed):
    return [float(number) for number in re.findall(rf"{label} +(-?[\d.]+(?:e-\d+)?)", printed)]


def test_char_gpt(run, tmp_path):
    (tmp_path / "text.txt").write_text(
        "zwölf Boxkämpfer jagen Viktor quer über den Deich\r\n" * 9, "utf-8-sig"
    )
    printed = run("char_gpt.py", "text.txt", "--steps=60", "--layers=1", "--page=step.html", steps=1)
    first, last = figures("loss", printed)
    assert first > 3 and last < 0.5
    assert "AdamW: one fused update" in (tmp_path / "step.html").read_text("utf-8")


def test_ppo(run):
    first, last = figures("return", run("ppo.py", "--rounds=10", steps=2))
    assert first < -6 and last > -4


def test_pgd_and_carlini_wagner(run):
    clean, *attacked = figures("accuracy", run("pgd_and_carlini_wagner.py", steps=2))
    assert clean > 0.9
    assert len(attacked) == 2 and max(attacked) < 0.1


def test_digits_attack(run, tmp_path):
    printed = run("digits_attack.py", "digits.png", steps=0)
    assert figures("Attack success", printed)[0] > 90
    assert figures("Largest difference from eager", printed)[0] < 0.01
    assert (tmp_path / "digits.png").stat().st_size


def test_pinn(run):
    untrained, _, lbfgs = figures("error", run("pinn.py", steps=2))
    assert untrained > 0.5 and lbfgs < 1e-3


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")
def test_lightning_loop(run):
    assert figures("accuracy", run("lightning_loop.py", steps=1))[0] > 0.95


def test_every_example_is_run_by_some_test(pytestconfig):
    """pytest collects those that are tests themselves."""
    assert "examples" in pytestconfig.getini("testpaths")
    tests = "".join(path.read_text("utf-8") for path in TESTS.rglob("*.py"))
    assert [
        path.name for path in EXAMPLES.glob("*.py") if not path.match("test_*") and path.stem not in tests
    ] == []
