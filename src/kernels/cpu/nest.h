/* What the emitters of steps share. Each prints the body of a function
 *
 *     int step_N(char *const *at, const ws_piece *piece)
 *
 * in which pK already points at the first element that access K touches in this tile, and `n` is the length
 * of the variable axis. Equal bodies become one function, so a body should hold nothing that tells its step
 * apart. */
#ifndef WS_KERNELS_CPU_NEST_H
#define WS_KERNELS_CPU_NEST_H

#include <inttypes.h>

#include "kernels/cpu/gemm/gemm.h"
#include "passes/schedule/schedule.h"

typedef struct {
    const ws_schedule *schedule;
    const ws_step *step;
    int variable;               /* the axis whose length is `n`, or WS_NONE */
    int64_t sizes[WS_MAX_AXES]; /* the step's, with the cut axis as long as this tile */
    ws_text *out;
    ws_text *file; /* for what the body needs at file scope */
    ws_product_set *products;
    int64_t scratch_bytes; /* to be set: how much of piece->scratch the body uses */
} ws_step_emitter;

/* Only emit.c calls these. The first is in loop.c. */
void ws_emit_loop(ws_step_emitter *emit);
void ws_emit_product_step(ws_step_emitter *emit);
void ws_emit_sliding_step(ws_step_emitter *emit);
void ws_emit_indexing(ws_step_emitter *emit); /* GATHER and SCATTER */
void ws_emit_scan(ws_step_emitter *emit);     /* ARGMAX, CUMSUM and CHECK */

ws_code ws_axis_length(const ws_step_emitter *emit, int axis);
void ws_open_axis(const ws_step_emitter *emit, int axis); /* a loop over the index iAXIS */
ws_code ws_integer(int64_t value);

static inline ws_dtype ws_access_dtype(const ws_step_emitter *emit, int access)
{
    return emit->schedule->buffers.items[emit->step->accesses.items[access].buffer].dtype;
}

#endif
