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
        for (; at > 0 && llabs(ws_typical(keys[order[at - 1]])) < llabs(ws_typical(keys[axis])); at--)
            order[at] = order[at - 1];
        order[at] = axis;
    }
}

/* Takes the lowest digit off a number. A digit of an offset is not negative, as in n * radix - 1. */
static int64_t take_digit(int64_t *number, int64_t radix, bool of_offset)
{
    int64_t digit = ws_remainder(*number, radix);
    bool borrows = of_offset && digit < 0 && ws_varies(*number);
    *number = ws_minus(ws_quotient(*number, radix), borrows);
    return borrows ? ws_plus(digit, radix) : digit;
}

/* Takes the lowest digits off a window. False unless walking it never carries from there. */
static bool take_digits(const ws_shape *shape, ws_layout *window, int64_t radix, ws_layout *digits)
{
    digits->offset = take_digit(&window->offset, radix, true);
    int64_t ends[2] = {digits->offset, digits->offset};
    for (int axis = 0; axis < shape->rank; axis++) {
        if (shape->sizes[axis] <= 1) continue;
        int64_t digit = digits->strides[axis] = take_digit(&window->strides[axis], radix, false);
        if (!ws_is_surely_below(-1, llabs(digit))) return false;
        ends[digit > 0] = ws_plus(ends[digit > 0], ws_extent(shape->sizes[axis], digit));
    }
    return ws_is_surely_below(-1, ends[0]) && ws_is_surely_below(ends[1], radix);
}

static bool window_varies(const ws_shape *shape, const ws_layout *window)
{
    bool varies = ws_varies(window->offset);
    for (int axis = 0; axis < shape->rank; axis++)
        varies |= ws_either_varies(shape->sizes[axis], window->strides[axis]);
    return varies;
}

/* A row-major position is a number whose digits are the base's contiguous runs of axes. The window has
 * strides in memory exactly when walking it never carries from one digit into the next. That it stays within
 * the highest digit needs no proof, since it lies inside the base. */
bool ws_layout_through(const ws_shape *base, const ws_layout *layout, const ws_shape *shape,
                       const ws_layout *window, ws_layout *result)
{
    ws_layout found = {.offset = layout->offset}, rest = *window;
    for (int axis = base->rank - 1; axis >= 0 && ws_shape_elements(shape);) {
        int64_t radix = 1, stride = 0;
        for (; axis >= 0; axis--) {
            if (radix == 1) stride = layout->strides[axis];
            if (base->sizes[axis] > 1 && layout->strides[axis] != ws_times(stride, radix)) break;
            radix = ws_times(radix, base->sizes[axis]);
        }
        ws_layout digits = rest;
        bool is_highest = axis < 0 && (ws_varies(radix) || window_varies(shape, &rest));
        if (!is_highest && !take_digits(shape, &rest, radix, &digits)) return false;
        found.offset = ws_plus(found.offset, ws_times(digits.offset, stride));
        for (int own = 0; own < shape->rank; own++)
            if (shape->sizes[own] > 1)
                found.strides[own] = ws_plus(found.strides[own], ws_times(digits.strides[own], stride));
    }
    for (int own = 0; own < shape->rank; own++)
        if (ws_varies(found.strides[own])) ws_assume_sign(found.strides[own]);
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
        stride = ws_times(stride, shape->sizes[order[at]]);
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
        if (!ws_is_surely_below(reach, stride)) return false;
        reach = ws_plus(reach, ws_extent(size, stride));
    }
    return true;
}

int64_t ws_layout_reach(const ws_shape *shape, const ws_layout *layout)
{
    int64_t reach = ws_plus(layout->offset, 1);
    for (int axis = 0; axis < shape->rank; axis++)
        if (layout->strides[axis] > 0)
            reach = ws_plus(reach, ws_extent(shape->sizes[axis], layout->strides[axis]));
    return ws_shape_elements(shape) ? reach : 0;
}
