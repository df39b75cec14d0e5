/* A RECUR as plain nodes for each of its steps, which can be differentiated any number of times. */
#pragma once

#include "ir/recurrent.h"

/* Appends the values of the sections OUTPUTS and ENDS. Any counts must be valid. */
void ws_unroll(ws_graph *graph, const ws_recurrence *recurrence, const ws_id *operands, ws_id sections[2]);
