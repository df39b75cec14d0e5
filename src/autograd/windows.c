#include "autograd/windows.h"

#include <stdlib.h>

/* A window's axes without those of size 1, flipped to run forwards, and sorted from the widest stride. */
typedef struct {
    ws_shape shape;
    ws_layout places, values; /* in the other tensor, and in the window's value */
} sorted_window;

static sorted_window sort_axes(const ws_window *window)
{
    sorted_window sorted = {.places.offset = window->layout.offset};
    ws_layout dense = ws_dense_layout(&window->shape, NULL);
    int order[WS_MAX_RANK];
    ws_sort_axes(window->shape.rank, window->layout.strides, order);
    for (int at = 0; at < window->shape.rank; at++) {
        int64_t size = window->shape.sizes[order[at]], stride = window->layout.strides[order[at]];
        if (size == 1) continue;
        if (stride < 0) {
            sorted.places.offset += (size - 1) * stride;
            sorted.values.offset += (size - 1) * dense.strides[order[at]];
        }
        sorted.places.strides[sorted.shape.rank] = llabs(stride);
        sorted.values.strides[sorted.shape.rank] = (stride < 0 ? -1 : 1) * dense.strides[order[at]];
        sorted.shape.sizes[sorted.shape.rank++] = size;
    }
    return sorted;
}

int64_t ws_window_overlapping_axes(const ws_window *window, int64_t *combinations)
{
    int64_t best = 0;
    *combinations = INT64_MAX;
    for (int64_t axes = 0; axes < 1 << window->shape.rank && *combinations > 1; axes++) {
        ws_shape rest = window->shape;
        for (int axis = 0; axis < rest.rank; axis++)
            if (axes >> axis & 1) rest.sizes[axis] = 1;
        int64_t count = ws_shape_elements(&window->shape) / ws_shape_elements(&rest);
        if (count >= *combinations || !ws_layout_distinct(&rest, &window->layout)) continue;
        best = axes;
        *combinations = count;
    }
    return best;
}

ws_window ws_window_part(ws_graph *graph, const ws_window *window, int64_t axes, int64_t combination)
{
    ws_window part = *window;
    int64_t dense[WS_MAX_RANK], value_offset = 0;
    ws_row_major(&window->shape, dense);
    for (int axis = 0; axis < window->shape.rank; axis++) {
        if (!(axes >> axis & 1)) continue;
        int64_t position = combination % window->shape.sizes[axis];
        combination /= window->shape.sizes[axis];
        part.shape.sizes[axis] = 1;
        part.layout.offset += position * window->layout.strides[axis];
        value_offset += position * dense[axis];
    }
    part.value = ws_view(graph, window->value, &part.shape, value_offset, dense);
    return part;
}

ws_id ws_window_places(ws_graph *graph, const ws_window *window)
{
    ws_id places = ws_const(graph, WS_I64, (double)window->layout.offset);
    for (int axis = 0; axis < window->shape.rank; axis++) {
        int64_t along_axis[WS_MAX_RANK] = {0};
        along_axis[axis] = 1;
        ws_id iota =
            ws_shaped(graph, WS_IOTA, WS_I64, &(ws_shape){1, {window->shape.sizes[axis]}}, 0, NULL, NULL);
        ws_id steps =
            ws_binary(graph, WS_MUL, iota, ws_const(graph, WS_I64, (double)window->layout.strides[axis]));
        places = ws_binary(graph, WS_ADD, places, ws_view(graph, steps, &window->shape, 0, along_axis));
    }
    return ws_reshape(graph, places, &(ws_shape){1, {ws_shape_elements(&window->shape)}});
}

bool ws_window_is_range(const ws_window *window, const ws_shape *whole, int axis, int64_t *start,
                        int64_t *length)
{
    sorted_window sorted = sort_axes(window);
    int64_t dense[WS_MAX_RANK] = {0};
    ws_row_major(whole, dense);
    int64_t cross_section = ws_shape_elements(whole) / whole->sizes[axis];
    int64_t elements = ws_shape_elements(&window->shape);
    if (elements % cross_section || sorted.places.offset % dense[axis]) return false;
    *start = sorted.places.offset / dense[axis];
    *length = elements / cross_section;
    ws_shape range = *whole;
    range.sizes[axis] = *length;
    ws_layout in_order = ws_dense_layout(&range, NULL), found;
    if (*start + *length > whole->sizes[axis] ||
        !ws_layout_through(&sorted.shape, &sorted.places, &range, &in_order, &found))
        return false;
    for (int i = 0; i < range.rank; i++)
        if (range.sizes[i] != 1 && found.strides[i] != dense[i]) return false;
    return true;
}

ws_id ws_window_in_order(ws_graph *graph, const ws_window *window, const ws_shape *shape)
{
    sorted_window sorted = sort_axes(window);
    ws_layout in_order = ws_dense_layout(shape, NULL), found;
    if (ws_layout_through(&sorted.shape, &sorted.values, shape, &in_order, &found))
        return ws_view(graph, window->value, shape, found.offset, found.strides);
    ws_id permuted =
        ws_view(graph, window->value, &sorted.shape, sorted.values.offset, sorted.values.strides);
    return ws_reshape(graph, permuted, shape);
}
