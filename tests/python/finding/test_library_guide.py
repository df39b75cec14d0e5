"""Each script of docs/libraries.md gives the same result in a block of `auto`, which finds its step."""

import re
from pathlib import Path

import pytest
from conformance.harness import difference

import wholestep

GUIDE = (Path(__file__).parents[3] / "docs" / "libraries.md").read_text("utf-8")
SCRIPTS = dict(re.findall(r"^## ([^\n]*)\n.*?```python\n(.*?)```", GUIDE, re.DOTALL | re.MULTILINE))


def result_of(title):
    names = {"__name__": "__main__"}
    exec(compile(SCRIPTS[title], title, "exec"), names)
    return names["result"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "title", ["Trainer", "accelerate", "peft", "Lightning", "stable-baselines3", "torchattacks"]
)
def test_a_librarys_loop_is_found(title, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")  # so that no clock decides whether a call is recorded
    wanted = result_of(title)
    with wholestep.auto() as steps:
        got = result_of(title)
    assert (problem := difference(wanted, got, 2e-3)) is None, problem
    assert any(step.kind != "forward pass" and step.stats.graphs and step.stats.regions for step in steps), (
        steps
    )
