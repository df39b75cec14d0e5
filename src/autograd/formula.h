/* Turns the derivative formulas of the operator table into nodes. Thread-safe. */
#pragma once

#include "ir/graph.h"

/* False for an empty formula, and for one that does not parse. */
bool ws_has_formula(ws_op op, int operand);

/* Appends the formula for one operand of node `id`. Halves are computed, and returned, as f32.
 * The result has whatever shape the formula's terms broadcast to. */
ws_id ws_apply_formula(ws_graph *graph, ws_id id, int operand, ws_id gradient);
