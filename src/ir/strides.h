/* Arithmetic on strided layouts. An axis of size 1 always has stride 0. */
#pragma once

#include "ir/graph.h"

typedef struct {
    int64_t offset, strides[WS_MAX_RANK];
} ws_layout;

/* The attrs of a VIEW or a PLACE: where its elements lie in the row-major order of its base. */
ws_layout ws_window_of(const ws_graph *graph, ws_id id);
/* The strides of an INPUT or an OUTPUT. */
ws_layout ws_slot_layout(const ws_graph *graph, ws_id id);

/* Where a window lies, given where its base does. False if no strides can say. */
bool ws_layout_through(const ws_shape *base, const ws_layout *layout, const ws_shape *shape,
                       const ws_layout *window, ws_layout *result);
/* Where a VIEW's operand must lie for the view to lie at `layout`. False unless it only rearranges. */
bool ws_layout_behind(const ws_graph *graph, ws_id view, const ws_layout *layout, ws_layout *result);

/* A dense layout whose axes are ordered as `like`'s are; row-major if `like` is NULL. */
ws_layout ws_dense_layout(const ws_shape *shape, const ws_layout *like);
bool ws_layout_equal(const ws_layout *a, const ws_layout *b);
bool ws_layout_repeats(const ws_shape *shape, const ws_layout *layout); /* whether any axis is broadcast */
/* True only if no two elements share an address. */
bool ws_layout_distinct(const ws_shape *shape, const ws_layout *layout);
int64_t ws_layout_reach(const ws_shape *shape, const ws_layout *layout); /* one past the greatest address */

/* Fills `order` with the axes by falling magnitude of `keys`; ties keep their order. */
void ws_sort_axes(int rank, const int64_t *keys, int *order);
