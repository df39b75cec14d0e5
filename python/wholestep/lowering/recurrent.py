"""One layer and direction of an LSTM, unrolled. Eager builds other recurrent layers from plain operators."""

from collections.abc import Sequence

from wholestep.ir import Unsupported, Value
from wholestep.lowering.table import Call, rule, widened

_LSTM_MODE = 2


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
