/* The geometry of running a VIEW backwards: from values, and where each belongs, to the viewed tensor. */
#pragma once

#include "ir/build.h"
#include "ir/strides.h"

/* Element i of `value` belongs where `layout` says, in another tensor's row-major order. Never empty. */
typedef struct {
    ws_id value;
    ws_shape shape;
    ws_layout layout;
} ws_window;

/* The axes, as a mask, to hold fixed so that the rest are one-to-one: those with the fewest combinations. */
int64_t ws_window_overlapping_axes(const ws_window *window, int64_t *combinations);

/* The part of the window with those axes fixed at one of their combinations. */
ws_window ws_window_part(ws_graph *graph, const ws_window *window, int64_t axes, int64_t combination);

/* The place of every element, as a 1-d index. */
ws_id ws_window_places(ws_graph *graph, const ws_window *window);

/* The next two take a one-to-one window. */

/* Whether it covers exactly a range along one axis of a tensor of shape `whole`. */
bool ws_window_is_range(const ws_window *window, const ws_shape *whole, int axis, int64_t *start,
                        int64_t *length);

/* Its values in the order of their places, in the given shape. */
ws_id ws_window_in_order(ws_graph *graph, const ws_window *window, const ws_shape *shape);
