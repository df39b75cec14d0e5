#include "ir/strides.h"

#include <stdlib.h>
#include <string.h>

static ws_layout layout_from(const ws_graph *graph, ws_id shaped, int64_t offset, const int64_t *strides)
{
    ws_layout layout = {.offset = offset};
    for (int axis = 0; axis < ws_at(graph, shaped)->rank; axis++)
        layout.strides[axis] = ws_sizes(graph, shaped)[axis] > 1 ? strides[axis] : 0;
    return layout;
}

ws_layout ws_window_of(const ws_graph *graph, ws_id id)
{
    ws_id shaped = ws_op_of(graph, id) == WS_PLACE ? ws_operand(graph, id, 1) : id;
    return layout_from(graph, shaped, ws_attrs(graph, id)[0], ws_attrs(graph, id) + 1);
}

ws_layout ws_slot_layout(const ws_graph *graph, ws_id id)
{
    return layout_from(graph, id, 0, ws_attrs(graph, id) + (ws_op_of(graph, id) == WS_OUTPUT ? 2 : 1));
}

void ws_sort_axes(int rank, const int64_t *keys, int *order)
{
    for (int axis = 0; axis < rank; axis++) {
        int at = axis;
        for (; at > 0 && llabs(keys[order[at - 1]]) < llabs(keys[axis]); at--)
            order[at] = order[at - 1];
        order[at] = axis;
    }
}

/* A row-major position is a number whose digits are the base's contiguous runs of axes. The window has
 * strides in memory exactly when walking it never carries from one digit into the next. */
bool ws_layout_through(const ws_shape *base, const ws_layout *layout, const ws_shape *shape,
                       const ws_layout *window, ws_layout *result)
{
    ws_layout found = {.offset = layout->offset}, rest = *window;
    for (int axis = base->rank - 1; axis >= 0 && ws_shape_elements(shape);) {
        int64_t radix = 1, stride = 0;
        for (; axis >= 0; axis--) {
            if (radix == 1) stride = layout->strides[axis];
            if (base->sizes[axis] > 1 && layout->strides[axis] != stride * radix) break;
            radix *= base->sizes[axis];
        }
        int64_t ends[2] = {rest.offset % radix, rest.offset % radix};
        found.offset += ends[0] * stride;
        rest.offset /= radix;
        for (int own = 0; own < shape->rank; own++) {
            int64_t digit = shape->sizes[own] > 1 ? rest.strides[own] % radix : 0;
            ends[digit > 0] += digit * (shape->sizes[own] - 1);
            found.strides[own] += digit * stride;
            rest.strides[own] /= radix;
        }
        if (ends[0] < 0 || ends[1] >= radix) return false;
    }
    *result = found;
    return true;
}

bool ws_layout_behind(const ws_graph *graph, ws_id view, const ws_layout *layout, ws_layout *result)
{
    ws_shape shape = ws_shape_of(graph, view), base = ws_shape_of(graph, ws_operand(graph, view, 0));
    ws_layout window = ws_window_of(graph, view), dense = ws_dense_layout(&shape, &window);
    if (ws_shape_elements(&shape) != ws_shape_elements(&base) || !ws_layout_equal(&window, &dense))
        return false;

    /* With its axes in the operand's order, the view is a reshape of it. */
    int order[WS_MAX_RANK];
    ws_sort_axes(shape.rank, window.strides, order);
    ws_shape sorted = {.rank = shape.rank};
    ws_layout placed = {.offset = layout->offset}, reshape = ws_dense_layout(&base, NULL);
    for (int axis = 0; axis < shape.rank; axis++) {
        sorted.sizes[axis] = shape.sizes[order[axis]];
        placed.strides[axis] = layout->strides[order[axis]];
    }
    return ws_layout_through(&sorted, &placed, &base, &reshape, result);
}

ws_layout ws_dense_layout(const ws_shape *shape, const ws_layout *like)
{
    /* An axis that `like` says nothing about stays just outside the one after it. */
    int64_t keys[WS_MAX_RANK + 1] = {0};
    for (int axis = shape->rank - 1; like && axis >= 0; axis--)
        keys[axis] = like->strides[axis] ? like->strides[axis] : keys[axis + 1];
    int order[WS_MAX_RANK];
    ws_sort_axes(shape->rank, keys, order);
    ws_layout dense = {0};
    int64_t stride = 1;
    for (int at = shape->rank - 1; at >= 0; at--) {
        if (shape->sizes[order[at]] <= 1) continue;
        dense.strides[order[at]] = stride;
        stride *= shape->sizes[order[at]];
    }
    return dense;
}

bool ws_layout_equal(const ws_layout *a, const ws_layout *b)
{
    return !memcmp(a, b, sizeof *a);
}

bool ws_layout_repeats(const ws_shape *shape, const ws_layout *layout)
{
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->sizes[axis] > 1 && !layout->strides[axis]) return true;
    return false;
}

bool ws_layout_distinct(const ws_shape *shape, const ws_layout *layout)
{
    int order[WS_MAX_RANK] = {0};
    ws_sort_axes(shape->rank, layout->strides, order);
    int64_t reach = 0;
    for (int at = shape->rank - 1; at >= 0; at--) {
        int64_t size = shape->sizes[order[at]], stride = llabs(layout->strides[order[at]]);
        if (size <= 1) continue;
        if (stride <= reach) return false;
        reach += stride * (size - 1);
    }
    return true;
}

int64_t ws_layout_reach(const ws_shape *shape, const ws_layout *layout)
{
    int64_t reach = layout->offset + 1;
    for (int axis = 0; axis < shape->rank; axis++)
        if (layout->strides[axis] > 0) reach += layout->strides[axis] * (shape->sizes[axis] - 1);
    return ws_shape_elements(shape) ? reach : 0;
}
