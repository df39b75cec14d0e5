"""Builds the operator that carries a state along sequences. src/ir/recurrent.h describes it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from wholestep.ir import Value


class Cell(NamedTuple):
    """A row of `WS_CELLS`."""

    number: int
    gates: int
    states: int
    saved: int


TANH, RELU, GRU, LSTM = CELLS = Cell(0, 1, 1, 0), Cell(1, 1, 1, 0), Cell(2, 3, 1, 4), Cell(3, 4, 2, 6)


def are_valid_counts(counts: Sequence[int], rows: int) -> bool:
    """Whether steps with so many rows each make a packed sequence."""
    never_rise = all(earlier >= later for earlier, later in itertools.pairwise(counts))
    return len(counts) > 0 and counts[-1] > 0 and never_rise and sum(counts) == rows


def recur(
    cell: Cell,
    x: Value,
    weight: Value,
    bias: Value,
    initial: Value,
    counts: Value | None,
    *,
    reverse: bool,
    saves: bool,
) -> tuple[Value, Value]:
    """The outputs, and the states at the ends. A derivative is much faster if it `saves`."""
    rows, width = x.shape[0], weight.shape[1]
    elements = rows * width * (2 + saves * cell.saved) + initial.elements
    operands = [x, weight, bias, initial] + ([] if counts is None else [counts])
    result = x.graph.append("recur", x.dtype, (elements,), operands, (cell.number, int(reverse), int(saves)))
    outputs = x.graph.view(result, (rows, width), 0, (width, 1))
    return outputs, x.graph.view(result, initial.shape, outputs.elements, initial.strides)
