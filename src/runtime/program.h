/* A graph compiled to native code. Slots, strides and the order of writes are as ir/graph.h states. */
#ifndef WS_RUNTIME_PROGRAM_H
#define WS_RUNTIME_PROGRAM_H

#include "ir/graph.h"

typedef struct ws_program ws_program;

typedef struct {
    void *data;
    ws_dtype dtype;
    ws_shape shape;
    int64_t strides[WS_MAX_RANK];
} ws_buffer;

/* Runs the DELEGATE with this slot: reads the operands, fills the results and returns whether it succeeded.
 * It is called on the thread that called ws_program_run, outside any parallel region. */
typedef bool (*ws_delegate)(void *host, int64_t slot, const ws_buffer *operands, int operand_count,
                            const ws_buffer *results, int result_count);

typedef struct {
    void *const *buffers;  /* by INPUT and OUTPUT slot; aligned only to their element size */
    const double *scalars; /* by SCALAR slot */
    int threads;
    ws_delegate delegate;
    void *host;
} ws_bindings;

/* The graph need not outlive the program. Dead nodes are dropped, but never a CHECK or a DELEGATE. */
ws_status ws_program_compile(const ws_graph *graph, ws_program **program, ws_error *error);

/* Threads may run one program at once, and a delegate may run another. On WS_NODE_FAILED some CHECK or
 * DELEGATE failed, not necessarily the graph's first, and only WS_FRESH outputs have been touched. */
ws_status ws_program_run(ws_program *program, const ws_bindings *bindings);

/* An estimate of one run's arithmetic and memory traffic, in simple operations. */
int64_t ws_program_work(const ws_program *program);
const char *ws_program_source(const ws_program *program);
void ws_program_free(ws_program *program);

#endif
