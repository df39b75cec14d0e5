"""assert_matches_eager passes a right compiler, whatever rounding does, and fails a wrong one."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.eager import run_both_ways
from support.steps import normed, supervised
from torch import nn

import wholestep
from wholestep import _core
from wholestep.testing import assert_matches_eager

pytestmark = pytest.mark.filterwarnings("error:wholestep")


class Attention(nn.Module):
    """So has the key's bias."""

    def __init__(self):
        super().__init__()
        self.layer = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        return self.layer(x, x, x)[0]


@pytest.mark.parametrize("model", [normed, Attention])
def test_adams_update_from_a_zero_gradient_is_rounding(model):
    def body(jit):
        step, batch = supervised(model)()
        jit(step)(*batch())
        return nn.utils.parameters_to_vector(step.__closure__[1].cell_contents.parameters())

    runs = run_both_ways(body)
    assert (runs.compiled - runs.eager).abs().max() > 1e-5, "this model no longer tests anything"
    assert_matches_eager(supervised(model))


def test_the_sign_of_noise_is_rounding():
    def build():
        image, scale = torch.rand(16, 8), torch.rand(8) + 1

        def step():
            shift = torch.zeros(16, 1, requires_grad=True)
            (slope,) = torch.autograd.grad((F.layer_norm(image + shift, (8,)) * scale).square().sum(), shift)
            image.add_(0.01 * slope.sign())

        return step, tuple

    assert_matches_eager(build)


def raise_the_rate(model, optimizer):
    optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * 1.02


def overshoot(model, optimizer):
    """What SGD does with a rate 2% too high, while its settings look right."""
    for parameter in model.parameters():
        parameter.sub_(parameter.grad, alpha=0.02 * optimizer.defaults["lr"])


@pytest.mark.parametrize(
    ("optimizer", "fault"), [(torch.optim.Adam, raise_the_rate), (torch.optim.SGD, overshoot)]
)
def test_a_rate_that_is_off_by_two_percent_is_a_fault(optimizer, fault):
    with pytest.raises(AssertionError) as raised:
        assert_matches_eager(supervised(normed, optimizer, fault))
    heading, count, worst, share, _ = str(raised.value).splitlines()
    assert heading == "compiled and eager differ at step 1 of 10, in model.0.weight"
    assert "of 64 elements differ, by up to" in count
    assert "compiled" in worst
    assert "2.0% of this step's change" in share


def spoil_state_late(model, optimizer):
    state = optimizer.state.get(model[4].bias)
    if state and state["step"] == 3:
        state["exp_avg_sq"].mul_(1.01)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda model, _: model[4].bias.grad.mul_(1.001), r"step 1 of 10, in model\.4\.bias\.grad"),
        (lambda model, _: setattr(model[4].bias, "grad", None), "it is absent when compiled"),
        (lambda model, _: model[1].running_var.mul_(1.001), r"in model\.1\.running_var"),
        (lambda model, _: model[1].num_batches_tracked.add_(1), "compiled 2, eager 1"),
        (lambda model, _: model[4].weight[0, 0].fill_(torch.nan), "1 of 64 elements differ"),
        (lambda *_: torch.rand(1), "random generator\n  its state differs"),
        (spoil_state_late, r"(?s)step 4 of 10.*optimizer\.state\[model\.4\.bias\]\['exp_avg_sq'\]"),
    ],
)
def test_each_kind_of_state_is_compared(fault, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches_eager(supervised(normed, fault=fault))


def scaled_by(error):
    def step(x):
        return {"total": (x.exp() * (1 + error * _core.is_recording())).sum().item()}

    return lambda: (step, lambda: (torch.randn(4),))


def test_results_are_compared_within_the_given_tolerance():
    with pytest.raises(AssertionError, match=r"in result\['total'\]"):
        assert_matches_eager(scaled_by(1e-3))
    assert_matches_eager(scaled_by(1e-3), rtol=2e-3)
    assert_matches_eager(scaled_by(1e-3), atol=0.1)
    with pytest.raises(AssertionError):
        assert_matches_eager(scaled_by(1e-5), rtol=1e-6)


def test_even_one_step_tries_generated_code(caplog):
    caplog.set_level("INFO", "wholestep")
    assert_matches_eager(scaled_by(0), steps=1)
    assert "compiled a graph" in caplog.text


def test_a_step_that_build_compiles_is_still_compared_with_eager():
    def build():
        step, batch = scaled_by(1e-2)()
        return wholestep.compile(step), batch

    with pytest.raises(AssertionError, match="step 1 of 10"):
        assert_matches_eager(build)


def test_the_callers_random_streams_do_not_move():
    before = torch.get_rng_state(), random.getstate()
    assert_matches_eager(lambda: (lambda x: x * random.random(), lambda: (torch.randn(4),)))
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


def test_comparing_eager_with_itself_is_a_warning(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_DISABLE", "1")
    with pytest.warns(RuntimeWarning, match="compared with itself.*WHOLESTEP_DISABLE"):
        assert_matches_eager(scaled_by(0))


def test_mistakes_in_build_are_named():
    shared, unseeded = nn.Linear(8, 8), random.SystemRandom()
    with pytest.raises(ValueError, match="each call of build"):
        assert_matches_eager(supervised(lambda: shared))
    with pytest.raises(AssertionError, match="Two eager runs also differ"):
        assert_matches_eager(lambda: (lambda: torch.ones(4) * unseeded.random(), tuple))
    with pytest.raises(TypeError, match=r"must return \(step, batch\)"):
        assert_matches_eager(lambda: torch.exp)
    with pytest.raises(TypeError, match="tuple of arguments, not Tensor"):
        assert_matches_eager(lambda: (torch.exp, lambda: torch.ones(2)))
    with pytest.raises(ValueError, match="at least 1"):
        assert_matches_eager(scaled_by(0), steps=0)
