"""Deep copies and pickles of compiled models."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholestep


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def forward(self, x):
        self.optimizer.zero_grad()
        loss = F.mse_loss(self.layer(x), x)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class DecoratedLearner(Learner):
    @wholestep.compile
    def forward(self, x):
        return super().forward(x)


def with_compiled_forward():
    learner = Learner()
    learner.forward = wholestep.compile(learner.forward)
    return learner


def with_compiled_part():
    learner = Learner()
    learner.layer = wholestep.compile(learner.layer)
    return learner


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize(
    ("make", "step_of"),
    [
        (lambda: wholestep.compile(Learner()), lambda model: model),
        (DecoratedLearner, lambda model: model.forward),
        (with_compiled_forward, None),  # pickle saves a bound method by name, so it loads as the plain one
        (with_compiled_part, lambda model: model.layer),
    ],
    ids=["module", "decorated", "forward", "part"],
)
def test_a_copy_of_a_compiled_model_is_compiled_and_trains_on_its_own(make, step_of, duplicate):
    x, eager, model = torch.randn(8, 4), Learner(), make()
    eager.load_state_dict(model.state_dict())
    for _ in range(6):
        eager(x), model(x)
    twin, weight = duplicate(model), model.layer.weight.detach().clone()
    for _ in range(6):
        torch.testing.assert_close(twin(x), eager(x))
    assert torch.equal(model.layer.weight, weight)
    assert not step_of or wholestep.stats(step_of(twin)).compiles
