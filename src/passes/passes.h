/* The passes behind ws_schedule_graph, in the order it runs them. Each is false if memory runs out. */
#ifndef WS_PASSES_PASSES_H
#define WS_PASSES_PASSES_H

#include "ir/strides.h"
#include "passes/schedule/schedule.h"

/* Drops markers, folds and shares equal nodes. `renamed` gets each node's replacement. */
bool ws_simplify(const ws_graph *graph, const ws_target *target, ws_graph *simple, ws_id *renamed);

/* Gives the late readers of some large values a second copy to read. `renamed` gets each node's first, and
 * `again` its second or WS_NONE. */
bool ws_rebuild_late_values(const ws_graph *graph, const ws_target *target, ws_graph *rebuilt, ws_id *renamed,
                            ws_id *again);

/* Drops dead nodes, and moves checks and outputs as early as they can go. `renamed` gets WS_NONE for the
 * dead. */
bool ws_prune(const ws_graph *graph, ws_graph *pruned, ws_id *renamed);

/* What the lowering is told about each node. */
typedef struct {
    ws_layout layout; /* dense, and best for its neighbours */
    ws_id owner;      /* the node whose memory it reads: itself, unless it is a view that is not copied */
    ws_id last_read;  /* owners only: the last node whose step reads it */
    bool original;    /* not a second copy */
    bool repeated;    /* one of two copies, which must agree to the last bit */
    bool inlined;     /* computed inside the loops that read it */
    bool recomputed;  /* inlined into more than one */
} ws_value;

bool ws_choose_layouts(const ws_graph *graph, ws_value *values);
bool ws_choose_inlining(const ws_graph *graph, const ws_target *target, ws_value *values);

/* Makes the buffers, and a step for each node that is not inlined. */
bool ws_lower(ws_schedule *schedule, const ws_target *target, const ws_value *values);

/* Sorts the steps so that values die young. `epochs` gets, for each, a number that it shares with the
 * neighbours that wait for the same product or other heavy step. */
bool ws_order_steps(ws_schedule *schedule, int32_t *epochs);
bool ws_merge_loops(ws_schedule *schedule, const ws_target *target, const int32_t *epochs);
bool ws_form_kernels(ws_schedule *schedule, const ws_target *target);
bool ws_plan_memory(ws_schedule *schedule, const ws_target *target);

/* Shared by the passes. */

void ws_step_free(ws_step *step);

/* A step that may fail, or that writes memory overlapping others. Nothing is fused across one. */
bool ws_step_is_fence(const ws_schedule *schedule, const ws_step *step);

/* If cutting `axis` divides the access's buffer into slabs that repeat with some period, so that any two
 * accesses of one period meet only within a tile: that period, in elements. Otherwise 0. */
int64_t ws_access_period(const ws_step *step, const ws_access *access, int axis);

static inline bool ws_enabled(const ws_target *target, ws_fusion fusion)
{
    return !(target->disabled >> fusion & 1);
}

#endif
