"""Steps for the tests of replay, and how to warm them up."""

import torch

WARM = 4  # interpreted, watched, compiled, replayed
X = torch.arange(1.0, 5.0)


def warm(step, *args, calls=WARM):
    return [step(*args) for _ in range(calls)]


def learner(optimizer=torch.optim.SGD, size=4, **options):
    weight = torch.ones(size, requires_grad=True)
    optimizer = optimizer([weight], **{"lr": 0.01} | options)

    def step(x):
        optimizer.zero_grad()
        loss = (weight * x).square().sum()
        loss.backward()
        optimizer.step()
        return loss

    return weight, optimizer, step
