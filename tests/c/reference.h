/* The plainest evaluator of the IR: one node at a time, one element at a time. The oracle of the C tests. */
#ifndef WS_TESTS_REFERENCE_H
#define WS_TESTS_REFERENCE_H

#include "runtime/cpu/program.h"

/* Runs a verified graph as ws_program_run would. Outputs are written last, and none if a node fails. */
ws_status reference_run(const ws_graph *graph, const ws_bindings *bindings);

/* One element of memory, as a double. */
double reference_read(const void *data, ws_dtype dtype, int64_t at);
void reference_write(void *data, ws_dtype dtype, int64_t at, double value);

/* A pointwise operator or a CAST on one element, whose result has `dtype`. */
double reference_apply(ws_op op, ws_dtype dtype, const double operands[3]);

#endif
