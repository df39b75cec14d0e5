"""The interpreter's kernels for recurrent layers. src/ir/recurrent.h has their operands and sections."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from wholestep.ir import Attrs, Shape
from wholestep.ir.recurrent import CELLS, GRU, LSTM, TANH, Cell, are_valid_counts


def _steps(rows: int, batch: int, counts: Tensor | None) -> list[int]:
    """How many rows each step has, or nothing if the counts are not valid."""
    sizes = [batch] * (rows // batch) if counts is None else counts.tolist()
    return sizes if are_valid_counts(sizes, rows) and sizes[0] == batch else []


def _in_order(sizes: list[int], falling: bool, *tensors: Tensor) -> Sequence[tuple[Tensor, ...]]:
    """Each step's rows of each tensor."""
    steps = list(zip(*(tensor.split_with_sizes(sizes) for tensor in tensors), strict=True))
    return steps[::-1] if falling else steps


def _sections(result: Tensor, *shapes: Sequence[int]) -> list[Tensor]:
    sizes = [torch.Size(shape).numel() for shape in shapes]
    starts = itertools.accumulate(sizes, initial=0)
    return [
        result[at : at + size].view(shape) for at, size, shape in zip(starts, sizes, shapes, strict=False)
    ]


def _step(cell: Cell, x: Tensor, share: Tensor, states: Tensor, saved: Tensor) -> None:
    """Moves the states on. `x` and `share` are [rows, gates, width], and `saved` is alike."""
    if cell is LSTM:
        i, f, g, o, old, squashed = saved.unbind(1)
        torch.sigmoid(share.add_(x), out=saved[:, :4])
        torch.tanh(share[:, 2], out=g)
        c = states[1]
        old.copy_(c)
        torch.mul(o, torch.tanh(c.mul_(f).addcmul_(i, g), out=squashed), out=states[0])
    elif cell is GRU:
        r, z, fresh, own = saved.unbind(1)
        torch.sigmoid(x[:, :2] + share[:, :2], out=saved[:, :2])
        torch.tanh(torch.addcmul(x[:, 2], r, own.copy_(share[:, 2])), out=fresh)
        states[0].sub_(fresh).mul_(z).add_(fresh)
    else:
        share.add_(x)
        states[0] = (share.tanh_() if cell is TANH else share.relu_())[:, 0]


def _recur(
    dtype: torch.dtype,
    shape: Shape,
    attrs: Attrs,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    initial: Tensor,
    counts: Tensor | None = None,
) -> Tensor:
    cell, falling, saves = CELLS[attrs[0]], bool(attrs[1]), attrs[2]
    rows, (_, batch, width) = len(x), initial.shape
    if not (sizes := _steps(rows, batch, counts)):
        return x.new_zeros(shape)
    result, w = x.new_empty(shape), w.T
    outputs, ends, previous, saved = _sections(
        result, (rows, width), initial.shape, (rows, width), (rows, saves * cell.saved, width)
    )
    ends.copy_(initial)
    unsaved = x.new_empty(batch, cell.saved, width)
    steps = _in_order(sizes, falling, x.reshape(rows, cell.gates, width), outputs, previous, saved)
    for given, output, before, kept in steps:
        states = ends[:, : len(given)]
        h = states[0]
        share = torch.addmm(bias, before.copy_(h), w).view(given.shape)
        _step(cell, given, share, states, kept if saves else unsaved[: len(given)])
        output.copy_(h)
    return result


def _slopes(cell: Cell, outputs: Tensor, previous: Tensor, saved: Tensor, to_x: Tensor) -> Tensor:
    """Fills `to_x` with the slopes of the states in the gates, for all steps at once.

    Returns what else a step needs: the slope of h in c and the gate f, or the gates r and z, or h.
    """
    if cell is LSTM:
        i, f, g, o, old, squashed = saved.unbind(1)
        slopes = [g * (1 - i) * i, old * (1 - f) * f, i * (1 - g * g), squashed * (1 - o) * o]
        torch.stack(slopes, 1, out=to_x)
        return torch.stack([o * (1 - squashed * squashed), f], 1)
    if cell is GRU:
        r, z, fresh, own = saved.unbind(1)
        in_fresh = (1 - z) * (1 - fresh * fresh)
        torch.stack([in_fresh * own * (1 - r) * r, (previous - fresh) * (1 - z) * z, in_fresh], 1, out=to_x)
        return saved[:, :2]
    return outputs.unsqueeze(1)


def _step_back(cell: Cell, extra: Tensor, to_states: Tensor, to_x: Tensor, to_share: Tensor) -> None:
    """Turns the slopes into gradients, and takes those of the states back, but for the weight's part."""
    to_h = to_states[0]
    if cell is GRU:
        to_share.copy_(to_x.mul_(to_h.unsqueeze(1)))[:, 2].mul_(extra[:, 0])
        to_h.mul_(extra[:, 1])
        return
    if cell is LSTM:
        to_c = to_states[1].addcmul_(to_h, extra[:, 0])
        to_x[:, :3].mul_(to_c.unsqueeze(1))
        to_x[:, 3].mul_(to_h)
        to_c.mul_(extra[:, 1])
    else:
        h = extra[:, 0]
        to_x[:, 0] = to_h * (1 - h * h) if cell is TANH else torch.where(h <= 0, 0, to_h)
    to_h.zero_()


def _recur_back(
    dtype: torch.dtype,
    shape: Shape,
    attrs: Attrs,
    forward: Tensor,
    w: Tensor,
    to_outputs: Tensor,
    to_ends: Tensor,
    counts: Tensor | None = None,
) -> Tensor:
    cell, falling = CELLS[attrs[0]], not attrs[1]
    rows, (_, batch, width) = len(to_outputs), to_ends.shape
    if not (sizes := _steps(rows, batch, counts)):
        return w.new_zeros(shape)
    outputs, _, previous, saved = _sections(
        forward.contiguous(), (rows, width), to_ends.shape, (rows, width), (rows, cell.saved, width)
    )
    result, gates = w.new_empty(shape), (rows, cell.gates, width)
    to_x, to_initial, to_share = _sections(result, gates, to_ends.shape, gates if cell is GRU else (0,))
    to_initial.copy_(to_ends)
    extras = _slopes(cell, outputs, previous, saved, to_x)
    steps = _in_order(sizes, falling, to_outputs, extras, to_x, to_share if cell is GRU else to_x)
    for to_output, extra, to_gates, to_product in steps:
        to_states = to_initial[:, : len(to_output)]
        to_h = to_states[0].add_(to_output)
        _step_back(cell, extra, to_states, to_gates, to_product)
        to_h.addmm_(to_product.flatten(1), w)
    return result


KERNELS: dict[str, Callable[..., Tensor]] = {"recur": _recur, "recur_back": _recur_back}
