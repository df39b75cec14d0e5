"""A short run of tests/fuzz, the steps that it once found, and its own judgement and shrinking."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fuzz import found
from fuzz.compare import Noise, difference
from fuzz.generate import write
from fuzz.phrases import STATEMENTS
from fuzz.program import shrink
from support.processes import environment_for_tests


def test_random_steps_match_eager(tmp_path):
    command = [sys.executable, "-m", "fuzz", "--interpreted=200", "--compiled=10", f"--failures={tmp_path}"]
    run = subprocess.run(command, env=environment_for_tests(), capture_output=True, text=True)
    assert run.returncode == 0, "\n".join([run.stdout, run.stderr, *map(Path.read_text, tmp_path.iterdir())])


@pytest.mark.parametrize("name", [name for name in vars(found) if name.startswith("program_")])
def test_steps_that_once_differed(name):
    program = getattr(found, name)
    assert difference(program, inspect.getsource(program)) is None


@pytest.fixture(scope="module")
def samples():
    return [write(seed, list(STATEMENTS)[seed % 5 :: 5], 8, 1, True) for seed in range(15)]


def differs(program, jit):
    return difference(program.function(), str(program), jit)


def changing_results(change):
    return lambda step: lambda *arguments: [change(result) for result in step(*arguments)]


def test_the_comparison_allows_rounding(samples):
    assert not any(differs(program, Noise(99).wrap) for program in samples)


@pytest.mark.parametrize(
    "jit",
    [
        changing_results(torch.detach),
        changing_results(torch.clone),
        changing_results(torch.Tensor.contiguous),
        changing_results(lambda t: t * 1.002 if t.grad_fn else t),
        lambda step: lambda *arguments: [step(*arguments), torch.rand(())][0],
    ],
    ids=["requires_grad", "aliasing", "strides", "values", "generator"],
)
def test_the_comparison_sees_faults(samples, jit):
    assert any(differs(program, jit) for program in samples)


def test_shrinking_leaves_only_what_matters(samples):
    program = shrink(samples[0], lambda smaller: "optimizer.step()" in smaller.body)
    assert (program.setup, program.body, program.returned) == ((), ("optimizer.step()",), ())
