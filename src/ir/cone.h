/* Computes a few small values of a graph directly: a test of a mask, a counter, a check of indices.
 *
 * It knows only the primitives that such values need, and only those whose results every kernel agrees on. */
#pragma once

#include "ir/graph.h"

enum { WS_LARGEST_CONE = 200 };

/* Some nodes and all that they depend on. Start it with a `count` of zero. */
typedef struct {
    ws_id ids[WS_LARGEST_CONE]; /* ascending */
    int count;
} ws_cone;

/* False if the cone would be too large, or would hold a product or the result of a DELEGATE. */
bool ws_extend_cone(ws_cone *cone, const ws_graph *graph, ws_id id);
/* Whether ws_evaluate_cone knows each node, and has few enough elements to compute. */
bool ws_can_evaluate(const ws_cone *cone, const ws_graph *graph);
/* Writes the last node's elements to `result`, unless that is NULL, by `strides` or else in row-major order.
 * The slots are in the host's memory. WS_NODE_FAILED means that a CHECK does not hold. */
ws_status ws_evaluate_cone(const ws_cone *cone, const ws_graph *graph, void *const *buffers,
                           const double *scalars, void *result, const int64_t *strides);
