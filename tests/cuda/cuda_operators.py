"""Operators that only CUDA has, with the results that PyTorch's CUDA source gives, for the simulated GPU."""

import torch
from torch._decomp import decomposition_table

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL", "CUDA")


def _kernel(function):
    _LIBRARY.impl(function.__name__, function)


@_kernel
def cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    results = torch.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    return *results, x.new_empty(0, dtype=torch.uint8)


@_kernel
def cudnn_batch_norm_backward(x, grad, weight, mean, variance, saved_mean, saved_inverse, eps, reserve):
    statistics = mean, variance, saved_mean, saved_inverse
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


for _name in "_fused_rms_norm", "_fused_rms_norm_backward":
    _LIBRARY.impl(_name, decomposition_table[getattr(aten, _name).default])


def _biased(gates, bias):
    return gates if bias is None else gates + bias


@_kernel
def _thnn_fused_lstm_cell(inputs, hiddens, cell, input_bias=None, hidden_bias=None):
    i, f, c, o = (_biased(inputs, input_bias) + _biased(hiddens, hidden_bias)).chunk(4, 1)
    i, f, c, o = i.sigmoid(), f.sigmoid(), c.tanh(), o.sigmoid()
    cell = f * cell + i * c
    return o * cell.tanh(), cell, torch.cat([i, f, c, o], 1)


@_kernel
def _thnn_fused_lstm_cell_backward_impl(to_hidden, to_cell, old_cell, cell, workspace, has_bias):
    i, f, c, o = workspace.chunk(4, 1)
    to_hidden, to_cell = (torch.zeros_like(cell) if x is None else x for x in (to_hidden, to_cell))
    to_cell = to_cell + to_hidden * o * (1 - cell.tanh() ** 2)
    slopes = c * i * (1 - i), old_cell * f * (1 - f), i * (1 - c * c)
    gates = torch.cat([*(to_cell * slope for slope in slopes), to_hidden * cell.tanh() * o * (1 - o)], 1)
    return gates, to_cell * f, gates.sum(0) if has_bias else None


@_kernel
def _thnn_fused_gru_cell(inputs, hiddens, state, input_bias=None, hidden_bias=None):
    x, h = _biased(inputs, input_bias).chunk(3, 1), _biased(hiddens, hidden_bias).chunk(3, 1)
    r, z = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    n = (x[2] + r * h[2]).tanh()
    return torch.lerp(n, state, z), torch.cat([r, z, n, state, h[2]], 1)


@_kernel
def _thnn_fused_gru_cell_backward(grad, workspace, has_bias):
    r, z, n, state, hidden_n = workspace.chunk(5, 1)
    to_n = grad * (1 - z) * (1 - n * n)
    shared = to_n * hidden_n * r * (1 - r), grad * (state - n) * z * (1 - z)
    gates = torch.cat([*shared, to_n], 1), torch.cat([*shared, to_n * r], 1)
    return *gates, grad * z, *(x.sum(0) if has_bias else None for x in gates)
