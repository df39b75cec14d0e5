"""The step that is saved in format_1/. It has every operator, dtype, role and distribution of that format.

Both are frozen: they show that what an earlier release saved still means the same.
"""

import torch
import torch.nn.functional as F
from torch import nn


def build():
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.MaxPool2d(2, 1), nn.Conv2d(2, 3, 2), nn.Flatten())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, dampening=0.1)

    def step(x, y, *, seen, scale=2):
        optimizer.zero_grad()
        logits = model(x)
        loss = F.cross_entropy(logits @ logits.t().tanh(), y) * scale
        loss.backward()
        optimizer.step()
        seen += y
        return {
            "loss": loss.item(),
            "arithmetic": arithmetic(x[:, 0, 0]),
            "moves": moves(x[0, 0], y),
            "draws": draws(),
        }

    return model, optimizer, step


def arguments():
    return (torch.rand(2, 1, 4, 4) + 0.1, torch.randint(2, [2])), {"seen": torch.zeros(2, dtype=torch.int64)}


def arithmetic(x):
    a, b = x
    unary = [
        "abs",
        "sign",
        "floor",
        "trunc",
        "round",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "expm1",
        "log1p",
        "sin",
        "cos",
        "sigmoid",
        "erf",
    ]
    values = [getattr(torch, name)(3 * a) for name in unary]
    values += [getattr(torch, name)(a, b) for name in ["maximum", "minimum", "pow", "fmod", "atan2"]]
    values += [(a < b) & (a <= 0.5) | ~(a < 0.7) ^ (b < 0.6)]
    narrow = torch.uint8, torch.int8, torch.int16, torch.int32, torch.float16, torch.bfloat16
    return torch.cat([value.float() for value in values + [(100 * a).to(dtype) for dtype in narrow]])


def moves(x, index):
    patched, rows = x.clone(), (index + torch.arange(2) * 2)[:, None].expand(2, 4)
    patched[1:, ::2] = x.flip(0)[1:, :2]
    scattered = x.scatter(0, rows, x[1:3]), x.scatter_add(0, rows, x[1:3])
    return patched, x[index], scattered, x.amin(0), x.argmax(1), x.cumsum(0)


def draws():
    fills = (
        ("bernoulli_", 0.3),
        ("cauchy_", 1, 2),
        ("exponential_", 2),
        ("geometric_", 0.4),
        ("log_normal_", 0, 1),
    )
    fills += ("normal_", 1, 2), ("uniform_", -1, 3), ("random_", 2, 9)
    return [getattr(torch.empty(3), name)(*parameters) for name, *parameters in fills] + [torch.randperm(4)]
