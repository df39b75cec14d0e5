"""One layer and direction of a recurrent network. capture/learn/recurrent.py stacks them."""

from collections.abc import Sequence
from typing import NamedTuple

from wholestep.ir import Unsupported, Value
from wholestep.ir.recurrent import GRU, Cell, recur
from wholestep.lowering.table import Call, rule, widened

_LSTM_MODE = 2


class Weights(NamedTuple):
    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None


def one_direction(
    cell: Cell,
    rows: Value,
    weights: Weights,
    initial: Value,
    counts: Value | None,
    reverse: bool,
    saves: bool,
) -> tuple[Value, Value]:
    """The outputs, and the states at the ends. What does not depend on the state is one product."""
    x = rows @ weights.input.transposed()
    if weights.input_bias is None or weights.hidden_bias is None:
        bias = x.graph.full(x.shape[1:], 0, x.dtype)
    elif cell is GRU:  # whose reset gate multiplies only the second bias
        x, bias = x + weights.input_bias, weights.hidden_bias
    else:
        bias = weights.input_bias + weights.hidden_bias
    return recur(cell, x, weights.hidden, bias, initial, counts, reverse=reverse, saves=saves)


@rule("mkldnn_rnn_layer")
def lstm_layer(
    call: Call,
    sequence: Value,
    input_weight: Value,
    hidden_weight: Value,
    input_bias: Value,
    hidden_bias: Value,
    hidden: Value,
    cell: Value,
    reverse: bool,
    packed_batch_sizes: Sequence[int],
    mode: int,
    width: int,
    layers: int,
    has_biases: bool,
    *layout_and_training: bool,
) -> tuple[Value, Value, Value, None]:
    """Unrolled, for what `one_direction` is not asked for, such as a single step or a half type."""
    if mode != _LSTM_MODE or packed_batch_sizes or not sequence.elements:
        raise Unsupported("only an LSTM over a dense sequence is native")
    steps, batch, features = sequence.shape
    # What does not depend on the state is one product for the whole sequence.
    inputs = widened(sequence).reshape((steps * batch, features)) @ widened(input_weight).transposed()
    if has_biases:
        inputs += widened(input_bias) + widened(hidden_bias)
    recurrence = widened(hidden_weight).transposed()
    hidden, cell = (widened(state).reshape((batch, width)) for state in (hidden, cell))
    outputs = []
    for step in reversed(range(steps)) if reverse else range(steps):
        gates = hidden @ recurrence + inputs.narrow(0, step * batch, batch)
        admit, keep, candidate, emit = (gates.narrow(1, gate * width, width) for gate in range(4))
        cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        hidden = emit.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return call.graph.concat(outputs[::-1] if reverse else outputs, 0), hidden, cell, None


# One step of a cell, as only a GPU has it. The last result is what eager's backward reads.


def _gates(gates: Value, bias: Value | None, count: int) -> list[Value]:
    gates = widened(gates) if bias is None else widened(gates) + widened(bias)
    width = gates.shape[1] // count
    return [gates.narrow(1, gate * width, width) for gate in range(count)]


@rule("_thnn_fused_lstm_cell")
def lstm_cell(
    call: Call,
    inputs: Value,
    hiddens: Value,
    cell: Value,
    input_bias: Value | None,
    hidden_bias: Value | None,
) -> tuple[Value, Value, Value]:
    pairs = zip(_gates(inputs, input_bias, 4), _gates(hiddens, hidden_bias, 4), strict=True)
    admit, keep, candidate, emit = (x + h for x, h in pairs)
    admit, keep, candidate, emit = gates = [admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()]
    cell = keep * widened(cell) + admit * candidate
    return emit * cell.tanh(), cell, call.graph.concat(gates, 1).detach()


@rule("_thnn_fused_gru_cell")
def gru_cell(
    call: Call,
    inputs: Value,
    hiddens: Value,
    state: Value,
    input_bias: Value | None,
    hidden_bias: Value | None,
) -> tuple[Value, Value]:
    x, h, state = _gates(inputs, input_bias, 3), _gates(hiddens, hidden_bias, 3), widened(state)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    saved = call.graph.concat([reset, keep, candidate, state, h[2]], 1)
    return candidate + keep * (state - candidate), saved.detach()
