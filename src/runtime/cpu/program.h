/* A graph compiled to native code. Slots, strides and the order of writes are as ir/graph.h states. */
#ifndef WS_RUNTIME_CPU_PROGRAM_H
#define WS_RUNTIME_CPU_PROGRAM_H

#include "passes/schedule/schedule.h"

typedef struct ws_program ws_program;

typedef struct {
    void *data;
    ws_dtype dtype;
    ws_shape shape;
    int64_t strides[WS_MAX_RANK];
    int device; /* 0 for the host, or one more than a GPU's ordinal. Only capture sets it */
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
    /* NULL, or a number for each of the schedule's steps and then for each of its kernels. A run adds to them
     * the seconds that its first thread spent in the step, and that the whole kernel took. */
    double *seconds;
    /* NULL, or told the number of each kernel as it begins, on the thread that called ws_program_run. */
    void (*enter_kernel)(void *listener, int kernel);
    void *listener;
} ws_bindings;

/* This machine's processors and cache, without the fusions that WHOLESTEP_DISABLE_FUSIONS names. */
ws_status ws_host_target(ws_target *target, ws_error *error);

/* The graph need not outlive the program. Dead nodes are dropped, but never a CHECK or a DELEGATE.
 * A program is tuned for its target's number of threads, and is right with any other. */
ws_status ws_program_compile_for(const ws_graph *graph, const ws_target *target, ws_program **program,
                                 ws_error *error);

/* Threads may run one program at once, and a delegate may run another. On WS_NODE_FAILED some CHECK or
 * DELEGATE failed, not necessarily the graph's first, and only WS_FRESH outputs have been touched. */
ws_status ws_program_run(ws_program *program, const ws_bindings *bindings);

/* Calls the bindings' delegate for one step of a schedule, whose arena starts at `arena_start`. */
ws_status ws_run_delegate(const ws_schedule *schedule, const ws_step *step, const ws_bindings *bindings,
                          char *arena_start);

/* An estimate of one run's arithmetic and memory traffic, in simple operations. */
int64_t ws_program_work(const ws_program *program);
const char *ws_program_source(const ws_program *program);
const ws_schedule *ws_program_schedule(const ws_program *program);
int64_t ws_program_memory(const ws_program *program, int threads); /* the bytes that a run needs for itself */
void ws_program_free(ws_program *program);

#endif
