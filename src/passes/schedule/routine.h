/* A routine's nest is a call of code from the prelude, on operands and a result that are dense and row-major.
 * Axis 0 counts its independent rows, which tiles may divide. Access i walks axis i + 1, through one row. */
#pragma once

#include "passes/schedule/schedule.h"

/* The nest has its accesses, with their buffers and offsets. */
void ws_shape_routine_nest(const ws_graph *graph, ws_nest *nest);
double ws_routine_cost(const ws_graph *graph, ws_id id);
