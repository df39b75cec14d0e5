"""Packed sequences, for src/capture/record/sequences.c.

What follows from their lengths is computed at once, and enters the graph as data. So the graph depends on how
many rows, steps and sequences there are, but not on which sequence has which length.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from wholestep.capture.learn import recurrent
from wholestep.ir.recurrent import are_valid_counts
from wholestep.torch_internals import pack_padded, pad_packed


class Plan(NamedTuple):
    """The call to record in place of the real one, if any, and the result that is known already, if any."""

    function: Any
    args: tuple[Any, ...]
    known: Any = None


def lengths_in(function: Any, args: tuple[Any, ...]) -> Tensor | None:
    """The argument whose values the call needs, or None if it is an ordinary call."""
    if function is torch.sort:
        is_packing = sys._getframe(1).f_code is pack_padded_sequence.__code__
        found = args[0] if is_packing else None
    else:
        found = args[1] if len(args) > 1 else None
    return found if type(found) is Tensor and found.dtype == torch.int64 and found.dim() == 1 else None


def _is_there(lengths: Tensor, most: int) -> Tensor:
    """[most, len(lengths)]. Lengths and counts are each other's transpose."""
    return torch.arange(most, device="cpu").unsqueeze(1) < lengths


def _plan_packing(lengths: Tensor, padded: Tensor, _: Tensor, batch_first: bool) -> Plan | None:
    numbers = lengths.tolist()
    if padded.dim() < 2 or type(batch_first) is not bool or not are_valid_counts(numbers, sum(numbers)):
        return None
    steps, batch = padded.shape[1::-1] if batch_first else padded.shape[:2]
    if len(numbers) != batch or numbers[0] > steps:
        return None
    is_there = _is_there(lengths, numbers[0])
    step, sequence = is_there.nonzero().unbind(1)
    places = sequence * steps + step if batch_first else step * batch + sequence
    return Plan(recurrent.pack_rows, (padded, places, batch_first), is_there.sum(1))


def _plan_padding(
    counts: Tensor, packed: Tensor, _: Tensor, batch_first: bool, padding: float, steps: int
) -> Plan | None:
    numbers = counts.tolist()
    if type(batch_first) is not bool or type(padding) not in (int, float) or type(steps) is not int:
        return None
    if not packed.dim() or not are_valid_counts(numbers, len(packed)) or steps < len(numbers):
        return None
    is_there = _is_there(counts, numbers[0])
    places = is_there.T.flatten().nonzero().flatten()
    args = packed, places, batch_first, float(padding), steps, numbers[0]
    return Plan(recurrent.pad_rows, args, is_there.sum(1))


def plan_sequence(function: Any, args: tuple[Any, ...], kwargs: Any, lengths: Tensor) -> Plan | None:
    """Given the values of `lengths_in`. None leaves the call to eager, which raises for bad lengths."""
    if function is torch.sort:
        return Plan(None, (), function(lengths, *args[1:], **kwargs or {}))
    if kwargs or not isinstance(args[0], Tensor) or not args[0].is_cpu or not args[0].numel():
        return None
    if function is pack_padded:
        return _plan_packing(lengths, *args) if len(args) == 3 else None
    if function is pad_packed:
        return _plan_padding(lengths, *args) if len(args) == 5 else None
    layers, counts = recurrent.layers_of(function, args, kwargs), lengths.tolist()
    is_usual = layers and are_valid_counts(counts, len(layers.x)) and counts[0] == layers.batch
    return Plan(function, args) if is_usual else None
