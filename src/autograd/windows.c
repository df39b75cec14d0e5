#include "autograd/windows.h"

#include <stdlib.h>

/* A window's axes without those of size 1, flipped to run forwards, and sorted from the widest stride. */
typedef struct {
    ws_shape shape;
    int64_t offset, strides[WS_MAX_RANK];             /* of the places */
    int64_t value_offset, value_strides[WS_MAX_RANK]; /* into the value */
} sorted_window;

static sorted_window sort_axes(const ws_window *window, int64_t ignored_axes)
{
    sorted_window sorted = {.offset = window->offset};
    int64_t dense[WS_MAX_RANK];
    ws_row_major(&window->shape, dense);
    for (int axis = 0; axis < window->shape.rank; axis++) {
        int64_t size = window->shape.sizes[axis], stride = window->strides[axis];
        if (size == 1 || ignored_axes >> axis & 1) continue;
        if (stride < 0) {
            sorted.offset += (size - 1) * stride;
            sorted.value_offset += (size - 1) * dense[axis];
        }
        int at = sorted.shape.rank++;
        for (; at > 0 && sorted.strides[at - 1] < llabs(stride); at--) {
            sorted.shape.sizes[at] = sorted.shape.sizes[at - 1];
            sorted.strides[at] = sorted.strides[at - 1];
            sorted.value_strides[at] = sorted.value_strides[at - 1];
        }
        sorted.shape.sizes[at] = size;
        sorted.strides[at] = llabs(stride);
        sorted.value_strides[at] = stride < 0 ? -dense[axis] : dense[axis];
    }
    return sorted;
}

/* Sufficient for being one-to-one: each stride clears all that the narrower ones reach. */
static bool is_nested(const sorted_window *sorted)
{
    int64_t reach = 0;
    for (int axis = sorted->shape.rank - 1; axis >= 0; axis--) {
        if (sorted->strides[axis] <= reach) return false;
        reach += (sorted->shape.sizes[axis] - 1) * sorted->strides[axis];
    }
    return true;
}

int64_t ws_window_overlapping_axes(const ws_window *window, int64_t *combinations)
{
    int64_t best = 0;
    *combinations = INT64_MAX;
    for (int64_t axes = 0; axes < 1 << window->shape.rank && *combinations > 1; axes++) {
        int64_t count = 1;
        for (int axis = 0; axis < window->shape.rank; axis++)
            if (axes >> axis & 1) count *= window->shape.sizes[axis];
        sorted_window rest = sort_axes(window, axes);
        if (count >= *combinations || !is_nested(&rest)) continue;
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
        part.offset += position * window->strides[axis];
        value_offset += position * dense[axis];
    }
    part.value = ws_view(graph, window->value, &part.shape, value_offset, dense);
    return part;
}

ws_id ws_window_places(ws_graph *graph, const ws_window *window)
{
    ws_id places = ws_const(graph, WS_I64, (double)window->offset);
    for (int axis = 0; axis < window->shape.rank; axis++) {
        int64_t along_axis[WS_MAX_RANK] = {0};
        along_axis[axis] = 1;
        ws_id iota =
            ws_shaped(graph, WS_IOTA, WS_I64, &(ws_shape){1, {window->shape.sizes[axis]}}, 0, NULL, NULL);
        ws_id steps = ws_binary(graph, WS_MUL, iota, ws_const(graph, WS_I64, (double)window->strides[axis]));
        places = ws_binary(graph, WS_ADD, places, ws_view(graph, steps, &window->shape, 0, along_axis));
    }
    return ws_reshape(graph, places, &(ws_shape){1, {ws_shape_elements(&window->shape)}});
}

/* Finds the strides with which `shape` visits the same elements, in order, as `from` does with its own. */
static bool restride(const ws_shape *from, const int64_t *from_strides, const ws_shape *shape,
                     int64_t *strides)
{
    int next = from->rank - 1;
    int64_t run = 1, stride = 0; /* evenly spaced elements that are not yet given to an axis */
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        int64_t size = shape->sizes[axis];
        for (; run % size; next--) {
            if (next < 0 || (run > 1 && from_strides[next] != run * stride)) return false;
            if (run == 1) stride = from_strides[next];
            run *= from->sizes[next];
        }
        strides[axis] = stride;
        stride *= size;
        run /= size;
    }
    return true;
}

bool ws_window_is_range(const ws_window *window, const ws_shape *whole, int axis, int64_t *start,
                        int64_t *length)
{
    sorted_window sorted = sort_axes(window, 0);
    int64_t dense[WS_MAX_RANK] = {0}, strides[WS_MAX_RANK] = {0};
    ws_row_major(whole, dense);
    int64_t cross_section = ws_shape_elements(whole) / whole->sizes[axis];
    int64_t elements = ws_shape_elements(&window->shape);
    if (elements % cross_section || sorted.offset % dense[axis]) return false;
    *start = sorted.offset / dense[axis];
    *length = elements / cross_section;
    ws_shape range = *whole;
    range.sizes[axis] = *length;
    if (*start + *length > whole->sizes[axis] || !restride(&sorted.shape, sorted.strides, &range, strides))
        return false;
    for (int i = 0; i < range.rank; i++)
        if (range.sizes[i] != 1 && strides[i] != dense[i]) return false;
    return true;
}

ws_id ws_window_in_order(ws_graph *graph, const ws_window *window, const ws_shape *shape)
{
    sorted_window sorted = sort_axes(window, 0);
    int64_t strides[WS_MAX_RANK] = {0};
    if (restride(&sorted.shape, sorted.value_strides, shape, strides))
        return ws_view(graph, window->value, shape, sorted.value_offset, strides);
    ws_id permuted = ws_view(graph, window->value, &sorted.shape, sorted.value_offset, sorted.value_strides);
    return ws_reshape(graph, permuted, shape);
}
