/* A graph compiled to native code. Slots, strides and the order of writes are as ir/graph.h states. */
#pragma once

#include "runtime/bindings.h"

typedef struct ws_program ws_program;
typedef struct ws_sizing ws_sizing; /* of ir/sizing.h */

/* This machine's processors, cache and oneDNN, without the fusions that WHOLESTEP_DISABLE_FUSIONS names. */
ws_status ws_host_target(ws_target *target, ws_error *error);

/* The graph need not outlive the program. Dead nodes are dropped, but never a CHECK or a DELEGATE.
 * A program is tuned for its target's number of threads, and is right with any other.
 * `sizing` is NULL for fixed shapes. Otherwise the graph stands at its example, it need not outlive the
 * program either, and WS_UNSUPPORTED says that something in this graph cannot vary. */
ws_status ws_program_compile_for(const ws_graph *graph, const ws_sizing *sizing, const ws_target *target,
                                 ws_program **program, ws_error *error);

/* Whether the program is right for these values of its symbols. At them the graph must pass ws_verify, and
 * have no empty value that the example lacks. */
bool ws_program_fits(const ws_program *program, const int64_t *symbols);
/* False if they are so far from the example that scheduling again would pay. */
bool ws_program_is_tuned_for(const ws_program *program, const int64_t *symbols);

/* Threads may run one program at once, and a delegate may run another. On WS_NODE_FAILED some CHECK or
 * DELEGATE failed, not necessarily the graph's first, and only WS_FRESH outputs have been touched. It is
 * WS_INVALID to give symbols that the program does not fit. */
ws_status ws_program_run(ws_program *program, const ws_bindings *bindings);

/* Where sizes vary, the numbers below are those at the example. */

/* An estimate of one run's arithmetic and memory traffic, in simple operations. */
int64_t ws_program_work(const ws_program *program);
const char *ws_program_source(const ws_program *program);
const ws_schedule *ws_program_schedule(const ws_program *program);
int64_t ws_program_memory(const ws_program *program, int threads); /* the bytes that a run needs for itself */
void ws_program_free(ws_program *program);
