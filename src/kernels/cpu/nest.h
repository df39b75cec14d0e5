/* What the emitters of nests share. Each prints the body of a function
 *
 *     int nest_N(char *const *at, const ws_piece *piece)
 *
 * in which pK already points at the first element that access K touches in this tile, and `n` is the length
 * of the variable axis. Other numbers that vary are in `sizes`. Equal bodies become one function, so a body
 * should hold nothing that tells its nest apart. */
#pragma once

#include <inttypes.h>

#include "kernels/cpu/gemm/gemm.h"
#include "passes/schedule/schedule.h"

typedef struct {
    const ws_schedule *schedule;
    const ws_nest *nest;
    int variable;               /* the axis whose length is `n`, or WS_NONE */
    int64_t sizes[WS_MAX_AXES]; /* the nest's, with the cut axis as long as this tile */
    ws_text *out;
    ws_text *file; /* for what the body needs at file scope */
    ws_routine_set *routines;
    int64_t scratch_bytes; /* to be set: how much of piece->scratch the body uses */
    ws_size_list *list;
} ws_nest_emitter;

/* Only emit.c calls these. The first three have files of their own. */
void ws_emit_loop(ws_nest_emitter *emit);
void ws_emit_recurrent_nest(ws_nest_emitter *emit);
void ws_emit_attention_nest(ws_nest_emitter *emit);
void ws_emit_gemm_nest(ws_nest_emitter *emit);
void ws_emit_library_nest(ws_nest_emitter *emit);
void ws_emit_sliding_nest(ws_nest_emitter *emit);
void ws_emit_order(ws_nest_emitter *emit);
void ws_emit_indexing(ws_nest_emitter *emit); /* GATHER and SCATTER */
void ws_emit_scan(ws_nest_emitter *emit);     /* ARGMAX, CUMSUM and CHECK */

ws_code ws_axis_length(const ws_nest_emitter *emit, int axis);
void ws_open_axis(const ws_nest_emitter *emit, int axis); /* a loop over the index iAXIS */
ws_code ws_integer(int64_t value);                        /* one that is plain, whatever it looks like */

static inline ws_code ws_nest_size(const ws_nest_emitter *emit, int64_t number)
{
    return ws_size_code(emit->list, number);
}

/* As ws_sized_distance. */
static inline ws_code ws_nest_distance(const ws_nest_emitter *emit, int access, unsigned axes)
{
    return ws_sized_distance(emit->list, emit->nest, access, axes);
}

static inline ws_dtype ws_access_dtype(const ws_nest_emitter *emit, int access)
{
    return emit->schedule->buffers.items[emit->nest->accesses.items[access].buffer].dtype;
}
