"""WHOLESTEP_VERIFY and WHOLESTEP_DISABLE, which tell whether a wrong result is wholestep's."""

import sys

import pytest
import torch
from support.steps import normed, supervised

import wholestep


@pytest.fixture
def compiler_with_a_wrong_tanh(tmp_path, monkeypatch):
    script = tmp_path / "cc"
    script.write_text(f"""#!{sys.executable}
import os, pathlib, re, sys
source = next(pathlib.Path(word) for word in sys.argv if word.endswith(".c"))
prelude, mark, steps = source.read_text().partition("int nest_0(")
source.write_text(prelude + mark + re.sub(r"ws_tanh_", "1.01f * ws_tanh_", steps))
os.execvp("cc", ["cc", *sys.argv[1:]])
""")
    script.chmod(0o700)
    monkeypatch.setenv("CC", str(script))
    monkeypatch.setenv("WHOLESTEP_CACHE_DIR", str(tmp_path / "cache"))


def squash(x):
    y = x.exp()
    z = y.tanh()
    return (z * y).sum(0)


def test_verify_names_the_operator_and_line_that_a_compiler_got_wrong(
    compiler_with_a_wrong_tanh, monkeypatch
):
    monkeypatch.setenv("WHOLESTEP_VERIFY", "1")
    step, line = wholestep.compile(squash), squash.__code__.co_firstlineno + 2
    step(torch.randn(4, 32))
    with pytest.raises(wholestep.VerifyError, match=rf"test_verify\.py:{line}: tanh differs from PyTorch"):
        step(torch.randn(4, 32))


def test_assert_matches_eager_catches_that_compiler_too(compiler_with_a_wrong_tanh):
    with pytest.raises(AssertionError, match="at step 2 of 10, in result"):
        wholestep.testing.assert_matches_eager(lambda: (squash, lambda: (torch.randn(4, 32),)))


def test_verify_passes_noisy_updates_and_delegates_and_changes_nothing(monkeypatch):
    def train(verify):
        monkeypatch.setenv("WHOLESTEP_VERIFY", verify)
        torch.manual_seed(0)
        step, batch = supervised(normed)()
        compiled = wholestep.compile(lambda *batch: torch.special.bessel_j0(step(*batch)))
        losses = [compiled(*batch()).item() for _ in range(5)]
        assert wholestep.stats(compiled).compiles == 1
        return losses

    assert train("1") == train("0")


def test_disable_runs_everything_eagerly(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_DISABLE", "1")
    step, x = wholestep.compile(squash, fullgraph=True), torch.randn(4, requires_grad=True)
    for _ in range(3):
        assert torch.equal(step(x), squash(x))
    assert step(x).grad_fn.name() == "SumBackward1"
    assert wholestep.stats(step)[:4] == (4, 0, 0, 0)
    assert "WHOLESTEP_DISABLE" in wholestep.explain(step)
