/* A recurrence as a nest. Its accesses are its operands, its result and room for its packed weight. Each is
 * row-major, and has one axis of the domain to itself. No tiles divide it: it has a kernel of its own, in
 * which the threads share out its work as it runs. */
#pragma once

#include "ir/recurrent.h"
#include "passes/schedule/schedule.h"

enum { WS_WIDEST_PANEL = 32 }; /* columns that any processor's kernel packs together */

/* Gives its domain to a nest that has its accesses. */
void ws_shape_recurrent_nest(const ws_graph *graph, ws_nest *nest);

int64_t ws_packed_weight_elements(const ws_graph *graph, ws_id id);
double ws_recurrent_cost(const ws_graph *graph, ws_id id); /* of its arithmetic, as in cost.h */
