/* The passes over graphs, in pipeline.c's order. None calls another. Each is false if memory runs out. */
#pragma once

#include "ir/strides.h"
#include "passes/graph/target.h"

struct ws_sizing;

/* Copies a graph, node for node, with handles in the open algebra for its numbers that vary. Fails with
 * WS_UNSUPPORTED if one of them may not. */
ws_status ws_vary_graph(const ws_graph *graph, const struct ws_sizing *sizing, ws_graph *varying,
                        ws_error *error);

/* Drops markers, folds and shares equal nodes. `renamed` gets each node's replacement. */
bool ws_simplify(const ws_graph *graph, const ws_target *target, ws_graph *simple, ws_id *renamed);

/* Gives the late readers of some large values a second copy to read. `renamed` gets each node's first, and
 * `again` its second or WS_NONE. */
bool ws_rematerialize(const ws_graph *graph, const ws_target *target, ws_graph *rebuilt, ws_id *renamed,
                      ws_id *again);

/* Multiplies half types as they are where the target's engine takes them, unless a product is `repeated`. */
bool ws_narrow_products(const ws_graph *graph, const ws_target *target, const bool *repeated,
                        ws_graph *result, ws_id *renamed);

/* Drops dead nodes, and moves checks and outputs as early as they can go. `renamed` gets WS_NONE for the
 * dead. */
bool ws_prune(const ws_graph *graph, ws_graph *pruned, ws_id *renamed);

/* What the lowering is told about each node. */
typedef struct {
    ws_layout layout; /* dense, and best for its neighbours */
    ws_id owner;      /* the node whose memory it reads: itself, unless it is a view that is not copied */
    ws_id last_read;  /* owners only: the last node whose nest reads it */
    bool original;    /* not a second copy */
    bool repeated;    /* one of two copies, which must agree to the last bit */
    bool inlined;     /* computed inside the loops that read it */
    bool recomputed;  /* inlined into more than one */
} ws_value;

bool ws_choose_layouts(const ws_graph *graph, ws_value *values);
bool ws_choose_inlining(const ws_graph *graph, const ws_target *target, ws_value *values);
