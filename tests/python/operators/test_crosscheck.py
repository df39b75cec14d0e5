"""Learning compares each rule with its operator, and gives a delegated one the layouts that eager had."""

import pytest
import torch
import torch.nn.functional as F

import wholestep
from wholestep import ir, lowering
from wholestep.backends import interpreter
from wholestep.capture.learn import crosscheck
from wholestep.capture.learn.delegates import Delegate
from wholestep.lowering.table import RULES

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(crosscheck, "_verdicts", {})


def without_running_mean(call, x, weight, bias, mean, *rest, batch_norm=RULES["native_batch_norm"]):
    return batch_norm(call, x, weight, bias, None, *rest)


def normalize(x):
    mean, variance = x.new_zeros(3), x.new_ones(3)
    return F.batch_norm(x, mean, variance, training=True), mean


# Each is right for the equal elements that a call is learned on. Their shapes are learned nowhere else.
@pytest.mark.parametrize(
    ("entry", "wrong", "function"),
    [
        ("abs", lambda call, x: x, torch.abs),
        ("flip", lambda call, x, dims: x, lambda x: x.flip(0)),
        ("index_select", lambda call, x, *_: x, lambda x: x.index_select(1, torch.tensor([2, 0, 0]))),
        (
            "binary_cross_entropy",
            lambda call, x, *_: -x.log().mean([0, 1]),
            lambda x: F.binary_cross_entropy(x.sigmoid(), x.cos() ** 2),
        ),
        ("native_batch_norm", without_running_mean, normalize),
    ],
)
def test_a_rule_that_differs_from_its_operator_is_not_used(entry, wrong, function, monkeypatch, caplog):
    monkeypatch.setitem(RULES, entry, wrong)
    step, x = wholestep.compile(function), torch.randn(211, 3, dtype=torch.float64)
    torch.testing.assert_close(step(x), function(x))
    assert [name.split(".")[1] for name in wholestep.stats(step).delegated] == [entry]
    assert f"aten.{entry}.default differs" in caplog.text


def test_a_kind_of_call_is_compared_once_and_draws_nothing(monkeypatch):
    trials, passes = [], crosscheck._Trial.passes
    monkeypatch.setattr(crosscheck._Trial, "passes", lambda trial: trials.append(trial) or passes(trial))
    step, state = wholestep.compile(torch.erf), torch.get_rng_state()
    for size in (1_000_003, 223, 227):
        step(torch.ones(size))
    assert [trial.tensors[0].numel() for trial in trials] == [223]
    assert torch.equal(torch.get_rng_state(), state)


def test_frozen_batch_norm_returns_the_statistics_that_a_gpu_does():
    graph, tensors = ir.Graph(), [torch.randn(2, 3), torch.randn(3), torch.rand(3)]
    x, mean, variance = (graph.input(slot, x.dtype, x.shape) for slot, x in enumerate(tensors))
    results = [lowering.Result(x.dtype, tuple(x.shape)) for x in tensors]
    args = x, None, None, mean, variance, False, 0.1, 0.5
    saved = lowering.lower(graph, aten.native_batch_norm.default, args, {}, results, on_gpu=True).results[1:]
    found = [interpreter.evaluate(graph.nodes, tensors, graph.scalars, x.id) for x in saved]
    torch.testing.assert_close(found, [tensors[1], (tensors[2] + 0.5).rsqrt()])


@pytest.mark.parametrize(
    ("operand", "strides"),
    [
        (torch.randn(2, 1, 5, 8)[..., :7].expand(2, 4, 5, 7), (40, 0, 8, 1)),  # a padded attention mask
        (torch.randn(3, 4096)[:, :7], (16, 1)),
        (torch.randn(4, 3).T, (1, 3)),
        (torch.randn(9).unfold(0, 3, 2), (18, 1)),
    ],
)
def test_a_delegate_gets_eagers_alignment_and_broadcasting(operand, strides):
    delegate = Delegate(aten.alias.default, (operand,), {}, operand.contiguous().clone())
    (given,) = delegate([operand.contiguous()])
    assert given.stride() == strides
    assert torch.equal(given, operand)
