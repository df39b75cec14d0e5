/* Turns offsets that were planned for typical sizes into formulas that are right for all. Blocks that are
 * held at once keep their order, and each starts where the last of those beneath it ends. */
#pragma once

#include "passes/schedule/schedule.h"

/* A stretch of a pool's memory, from when it is taken until it is given back. */
typedef struct {
    int64_t planned_at, bytes; /* the bytes may vary */
    int32_t below, above;      /* its neighbours when it was taken, or WS_NONE */
    int64_t at, end;           /* these are set by ws_stack_blocks */
    bool is_covered;           /* some block lies above it */
} ws_block;

/* Start it zeroed. */
typedef struct {
    WS_ARRAY(ws_block) blocks;
    WS_ARRAY(int32_t) held; /* by planned address */
} ws_stacking;

/* Returns the block's number, or WS_NONE if memory runs out. */
int32_t ws_hold_block(ws_stacking *stacking, int64_t planned_at, int64_t bytes);
void ws_drop_block(ws_stacking *stacking, int32_t block);
/* Sets each block's `at`, and the bytes that all need. False if memory runs out. */
bool ws_stack_blocks(ws_stacking *stacking, int64_t *bytes);
void ws_stacking_free(ws_stacking *stacking);
