"""Small models, optimizers and steps for tests to train."""

import itertools

import torch
import torch.nn.functional as F
from conformance.harness import state
from torch import nn, optim

from wholestep import _core


def mlp(*widths, activation=nn.Tanh):
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def adam(*modules):
    """A large eps keeps rounding in a gradient of zero from becoming a whole step."""
    return optim.Adam(nn.ModuleList(modules).parameters(), 0.01, eps=0.01)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def minimising(loss, *modules):
    optimizer = adam(*modules)
    return lambda: descend(optimizer, loss()), optimizer, *modules


def labels(classes, *shape):
    return torch.randint(classes, shape)


def leaf(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def calls(step, *shape):
    """Its results for three random batches."""
    return [step(torch.randn(shape or (4, 3))) for _ in range(3)]


def trained(jit, between):
    """`between` sits in the middle of a network."""
    first, last = nn.Linear(3, 3), nn.Linear(3, 2)
    model = nn.ModuleList([first, last])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @jit
    def step(x):
        optimizer.zero_grad()
        loss = last(between(first(x))).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return calls(step), state(model)


def supervised(make_model, make_optimizer=torch.optim.Adam, fault=None, shape=(16, 8)):
    """`fault(model, optimizer)` runs in the middle of each compiled step, and of no eager one."""

    def build():
        model = make_model()
        optimizer = make_optimizer(model.parameters())

        def step(x, y):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            if fault and _core.is_recording():
                with torch.no_grad():
                    fault(model, optimizer)
            optimizer.step()
            return loss.detach()

        return step, lambda: (torch.randn(shape), torch.randn(shape))

    return build


def normed():
    """The first bias has no gradient but rounding noise, which Adam scales up to whole steps."""
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.ReLU(), nn.Linear(8, 8))


def varying(x, start=0, doubles=False, kept=None):
    """Each option gives it another graph."""
    y = x[start : start + 2].sin()
    if doubles:
        y = y.cos()
    if kept is not None:
        kept.append(y)
    return y.sum()
