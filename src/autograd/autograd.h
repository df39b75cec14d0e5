/* Reverse mode on the IR. It appends ordinary nodes. */
#pragma once

#include "ir/graph.h"

/* Appends, for each input, the gradient of the sum over i of outputs[i] * cotangents[i].
 *
 * A cotangent broadcasts to its output's shape, or is WS_NONE if absent. An output may repeat or be an input.
 * An input is any node, and gradients flow on through it to earlier inputs. gradients[i] has the dtype and
 * shape of inputs[i], or is WS_NONE if nothing flows there: only floats carry gradients.
 *
 * The time taken is linear in the nodes from the first input to the last output. A path through a DELEGATE
 * is WS_UNSUPPORTED. After a failure the graph may hold extra nodes that nothing uses. */
ws_status ws_differentiate(ws_graph *graph, int output_count, const ws_id *outputs, const ws_id *cotangents,
                           int input_count, const ws_id *inputs, ws_id *gradients, ws_error *error);

/* The same, with results that can always be differentiated again. It unrolls each RECUR, since a RECUR_BACK
 * has no derivative. */
ws_status ws_differentiate_for_more(ws_graph *graph, int output_count, const ws_id *outputs,
                                    const ws_id *cotangents, int input_count, const ws_id *inputs,
                                    ws_id *gradients, ws_error *error);
