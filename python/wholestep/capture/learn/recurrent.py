"""Learns recurrent layers, and the packing of their sequences, whole rather than operator by operator.

Eager takes these a step at a time, so following it would give other nodes for every length. Its call is still
made, unseen by the trace, for its errors, its layouts and what it saves.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholestep import ir
from wholestep.capture.learn.trace import Trace
from wholestep.ir.recurrent import GRU, LSTM, RELU, TANH, Cell
from wholestep.lowering.recurrent import Weights, one_direction
from wholestep.torch_internals import pack_padded, pad_packed

CELLS: dict[Any, Cell] = {torch.lstm: LSTM, torch.gru: GRU, torch.rnn_tanh: TANH, torch.rnn_relu: RELU}


class Layers(NamedTuple):
    """A call of one of the `CELLS`."""

    cell: Cell
    x: Tensor
    counts: Tensor | None  # the `batch_sizes` of a packed sequence
    states: Sequence[Tensor]
    weights: Sequence[Tensor]
    has_biases: bool
    depth: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool

    @property
    def batch(self) -> int:
        return self.states[0].shape[1]

    @property
    def width(self) -> int:
        return self.states[0].shape[2]

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional


def layers_of(function: Any, args: Sequence[Any], kwargs: Any) -> Layers | None:
    """None if the call is not of a kind that the IR's recurrence serves."""
    cell = CELLS.get(function)
    if cell is None or kwargs or len(args) != 9:
        return None
    is_packed = isinstance(args[3], list | tuple)
    fields: tuple[Any, ...] = (*args, False) if is_packed else (args[0], None, *args[1:])
    x, counts, states, *rest = fields
    layers = Layers(cell, x, counts, states if cell is LSTM else [states], *rest)
    return layers if _has_usual_types(layers) and _has_usual_shapes(layers) else None


def _has_usual_types(layers: Layers) -> bool:
    tensors = layers.x, *layers.states, *layers.weights
    flags = layers.has_biases, layers.training, layers.bidirectional, layers.batch_first
    return (
        all(isinstance(x, Tensor) and x.is_cpu and x.dtype == layers.x.dtype and x.numel() for x in tensors)
        and layers.x.dtype in ir.FLOATS
        and all(type(flag) is bool for flag in flags)
        and type(layers.depth) is int
        and type(layers.dropout) in (int, float)
    )


def _has_usual_shapes(layers: Layers) -> bool:
    """Eager also takes projections, and states that broadcast. One step alone is faster as plain nodes."""
    x, states = layers.x, layers.states
    if len(states) != layers.cell.states or states[0].dim() != 3 or x.dim() != 2 + (layers.counts is None):
        return False
    if layers.counts is None:
        steps, batch = x.shape[1::-1] if layers.batch_first else x.shape[:2]
        if steps == 1 or batch != layers.batch:
            return False
    count, width = layers.depth * layers.directions, layers.width
    if any(state.shape != (count, layers.batch, width) for state in states):
        return False
    gates, expected = layers.cell.gates * width, list[ir.Shape]()
    for number in range(count):
        features = x.shape[-1] if number < layers.directions else layers.directions * width
        expected += [(gates, features), (gates, width), *[(gates,)] * 2 * layers.has_biases]
    return [weight.shape for weight in layers.weights] == expected


def _falling(count: int, total: int, most: int) -> Tensor:
    """Some numbers from `most` down to 1 that have this total, in place of a call's real lengths."""
    spare = total - count - (most - 1) * torch.arange(count)
    return 1 + spare.clamp(0, most - 1)


def _dropped_out(trace: Trace, values: ir.Value, layers: Layers) -> ir.Value:
    with trace:
        factors = torch.dropout(
            torch.ones(values.shape, dtype=values.dtype, device="cpu"), layers.dropout, True
        )
    return values * trace.read(factors)


def _stack(trace: Trace, layers: Layers, rows: ir.Value, saves: bool) -> tuple[ir.Value, list[ir.Value]]:
    """The last layer's rows, and each kind of state at the ends."""
    graph, each = trace.graph, 4 if layers.has_biases else 2
    states, weights = [trace.read(x) for x in layers.states], [trace.read(x) for x in layers.weights]
    counts = None if layers.counts is None else trace.read(layers.counts)
    ends: list[ir.Value] = []
    for layer in range(layers.depth):
        if layer and layers.training and layers.dropout:
            rows = _dropped_out(trace, rows, layers)
        outputs = []
        for direction in range(layers.directions):
            number = layer * layers.directions + direction
            initial = graph.concat([state.narrow(0, number, 1) for state in states], 0)
            own = Weights(*weights[number * each : (number + 1) * each])
            output, end = one_direction(layers.cell, rows, own, initial, counts, direction == 1, saves)
            outputs.append(output)
            ends.append(end)
        rows = graph.concat(outputs, 1)
    return rows, [graph.concat([end.narrow(0, kind, 1) for end in ends], 0) for kind in range(len(states))]


def _trace_layers(trace: Trace, layers: Layers, function: Any, args: Sequence[Any]) -> Any:
    if layers.counts is not None:
        layers.counts.copy_(_falling(len(layers.counts), len(layers.x), layers.batch))
    state = torch.default_generator.get_state()
    try:
        results = function(*args)
    finally:
        torch.default_generator.set_state(state)
    swapped = (1, 0, 2)
    x = trace.read(layers.x).permute(swapped) if layers.batch_first else trace.read(layers.x)
    rows = x.reshape((x.elements // x.shape[-1], x.shape[-1]))
    rows, ends = _stack(trace, layers, rows, saves=results[0].requires_grad)
    output = rows.reshape((*x.shape[:-1], rows.shape[1]))
    trace.computed(results, [output.permute(swapped) if layers.batch_first else output, *ends])
    return results


def _along_rows(places: ir.Value, rank: int) -> ir.Value:
    return places.reshape((places.elements, *[1] * (rank - 1)))


def pack_rows(trace: Trace, padded: Tensor, places: Tensor, batch_first: bool) -> Tensor:
    """Packing, given the place of each row among the padded ones."""
    steps, batch = padded.shape[1::-1] if batch_first else padded.shape[:2]
    result = pack_padded(padded, _falling(batch, len(places), steps), batch_first)[0]
    rows = trace.read(padded).reshape((steps * batch, *padded.shape[2:]))
    trace.computed([result], [trace.graph.gather(rows, 0, _along_rows(trace.read(places), rows.rank))])
    return result


def pad_rows(
    trace: Trace, packed: Tensor, places: Tensor, batch_first: bool, padding: float, steps: int, batch: int
) -> Tensor:
    """Padding, given the place of each row among the padded ones, step after step."""
    counts = _falling(min(steps, len(packed) - batch + 1), len(packed), batch)
    result = pad_packed(packed, counts, batch_first, padding, steps)[0]
    rows = trace.read(packed)
    base = rows.scalar(padding).expand((steps * batch, *rows.shape[1:]))
    padded = trace.graph.scatter(base, 0, _along_rows(trace.read(places), rows.rank), rows)
    padded = padded.reshape((steps, batch, *rows.shape[1:]))
    trace.computed([result], [padded.permute((1, 0, *range(2, padded.rank))) if batch_first else padded])
    return result


def tracer_of(function: Any, args: Sequence[Any], kwargs: Any) -> Callable[[Trace], Any] | None:
    """What makes this call and tells a trace its results, if it is learned here."""
    if function is pack_rows or function is pad_rows:
        return lambda trace: function(trace, *args)
    layers = layers_of(function, args, kwargs)
    return layers and (lambda trace: _trace_layers(trace, layers, function, args))
