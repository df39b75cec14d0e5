"""SparseAdam and Adagrad on a sparse gradient, as dense operators on the rows that it names.

Eager first merges repeated rows, into a number of them that depends on values. Here each repeat gets the
merged gradient instead, and so stores the same new row.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from wholestep import torch_internals as internals

Group = dict[str, Any]


def _names_rows(grad: Tensor) -> bool:
    is_plain = grad.is_sparse and grad.sparse_dim() == 1 and grad.dtype in (torch.float32, torch.float64)
    return is_plain and grad.is_cpu and internals.sparse_values(grad).numel() > 0


def _merged(grad: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    rows, order = internals.sparse_indices(grad)[0].sort(stable=True)
    values = internals.sparse_values(grad).index_select(0, order)
    runs = torch.cat([rows[:1], rows[:-1]]).ne(rows).cumsum(0)
    values = torch.zeros_like(values).index_add_(0, runs, values).index_select(0, runs)
    return rows, -values if group.get("maximize") else values


def _move(parameter: Tensor, rows: Tensor, change: Tensor) -> None:
    parameter.index_copy_(0, rows, parameter.index_select(0, rows) - change)


def _sparse_adam(parameter: Tensor, state: dict[str, Any], group: Group, grad: Tensor) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
    state["step"] += 1
    (rows, values), (beta1, beta2) = _merged(grad, group), group["betas"]
    moments = []
    for name, beta, sample in (("exp_avg", beta1, values), ("exp_avg_sq", beta2, values * values)):
        old = state[name].index_select(0, rows)
        moments.append(old + (sample - old) * (1 - beta))
        state[name].index_copy_(0, rows, moments[-1])
    step_size = group["lr"] * math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
    _move(parameter, rows, moments[0] / (moments[1].sqrt() + group["eps"]) * step_size)


def _adagrad(parameter: Tensor, state: dict[str, Any], group: Group, grad: Tensor) -> None:
    rate = group["lr"] / (1 + (state["step"].add_(1).double() - 1) * group["lr_decay"])
    rows, values = _merged(grad, group)
    sums = state["sum"].index_select(0, rows) + values * values
    state["sum"].index_copy_(0, rows, sums)
    _move(parameter, rows, values / (sums.sqrt() + group["eps"]) * rate)


UPDATES = {torch.optim.SparseAdam: _sparse_adam, torch.optim.Adagrad: _adagrad}


def step(optimizer: Optimizer, eager: Callable[[Optimizer], object]) -> None:
    """Eager's own step takes the other parameters, and does not see these gradients."""
    taken = [
        (parameter, group, parameter.grad)
        for group in optimizer.param_groups
        if not (group.get("weight_decay") or group.get("fused") or group.get("differentiable"))
        for parameter in group["params"]
        if parameter.grad is not None and _names_rows(parameter.grad)
        if optimizer.state[parameter] or type(optimizer) is torch.optim.SparseAdam
    ]
    try:
        for parameter, _, _ in taken:
            parameter.grad = None
        eager(optimizer)
    finally:
        for parameter, _, grad in taken:
            parameter.grad = grad
    with torch.no_grad():
        for parameter, group, grad in taken:
            UPDATES[type(optimizer)](parameter, optimizer.state[parameter], group, grad)
