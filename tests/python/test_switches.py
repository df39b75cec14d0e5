"""WHOLESTEP_VERIFY, WHOLESTEP_DISABLE, and what happens on a torch that wholestep does not know."""

import sys

import pytest
import torch
from processes import run_python
from test_matches_eager import normed, supervised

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
    with pytest.raises(wholestep.VerifyError, match=rf"test_switches\.py:{line}: tanh differs from PyTorch"):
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


TRAINING = """
    import wholestep
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25)
    @wholestep.compile(fullgraph=True)
    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
    for _ in range(4):
        step()
    print(weight.tolist(), wholestep.stats(step).graphs, "not supported" in wholestep.explain(step))
"""


@pytest.mark.parametrize(
    "change",
    [
        "del torch._C._storage_Use_Count",
        "torch.__version__ = '3.0.0'; torch._C._increment_version = lambda tensors, reason: None",
    ],
    ids=["a name has gone", "a name means something else"],
)
def test_a_torch_with_other_internals_gets_one_warning_and_eager(change):
    result = run_python(f"\n    import torch, torch._dynamo; {change}{TRAINING}")
    assert result.stdout == "[0.0, 0.0, 0.0] 0 True\n"
    assert result.stderr.count("RuntimeWarning: wholestep: every step will run eagerly") == 1


def test_a_newer_torch_with_the_same_internals_is_compiled():
    result = run_python(f"\n    import torch; torch.__version__ = '3.0.0a0+git1'{TRAINING}")
    assert result.stdout == "[0.0, 0.0, 0.0] 1 False\n"
    assert "wholestep" not in result.stderr
