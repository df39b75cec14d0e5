#include "capture/torch/layout.h"

#include "ir/build.h"

size_t ws_span(const ws_tensor_desc *layout)
{
    int64_t last = 0;
    for (int axis = 0; axis < layout->shape.rank; axis++) {
        if (!layout->shape.sizes[axis]) return 0;
        last += (layout->shape.sizes[axis] - 1) * layout->strides[axis];
    }
    return (size_t)(last + 1) * ws_dtypes[layout->dtype].bytes;
}

/* Lists the axes from the largest stride to the smallest. Those of size 1 keep their places. */
static void sort_axes(const ws_tensor_desc *layout, int *order)
{
    const int64_t *sizes = layout->shape.sizes;
    for (int i = 0; i < layout->shape.rank; i++) {
        order[i] = i;
        for (int at = i, j = i - 1; j >= 0 && sizes[i] != 1; j--) {
            if (sizes[order[j]] == 1) continue;
            if (layout->strides[order[j]] >= layout->strides[i]) break;
            order[at] = order[j];
            order[at = j] = i;
        }
    }
}

bool ws_is_dense(const ws_tensor_desc *layout)
{
    int order[WS_MAX_RANK];
    sort_axes(layout, order);
    int64_t expected = 1;
    for (int i = layout->shape.rank - 1; i >= 0; i--) {
        int64_t size = layout->shape.sizes[order[i]];
        if (size != 1 && layout->strides[order[i]] != expected) return false;
        expected *= size;
    }
    return true;
}

bool ws_is_aligned(const ws_tensor_desc *layout)
{
    return ((uintptr_t)layout->data & (ws_dtypes[layout->dtype].bytes - 1)) == 0;
}

bool ws_same_layout(const ws_tensor_desc *a, const ws_tensor_desc *b)
{
    if (a->data != b->data || a->device != b->device || a->dtype != b->dtype ||
        !ws_shape_equal(&a->shape, &b->shape))
        return false;
    for (int axis = 0; axis < a->shape.rank; axis++)
        if (a->shape.sizes[axis] != 1 && a->strides[axis] != b->strides[axis]) return false;
    return true;
}

bool ws_spans_overlap(const ws_tensor_desc *a, const ws_tensor_desc *b)
{
    uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
    return first < second + ws_span(b) && second < first + ws_span(a);
}

bool ws_span_contains(const ws_tensor_desc *outer, const ws_tensor_desc *inner)
{
    uintptr_t first = (uintptr_t)outer->data, second = (uintptr_t)inner->data;
    return first <= second && second + ws_span(inner) <= first + ws_span(outer);
}

static int64_t offset_in(const ws_tensor_desc *whole, const ws_tensor_desc *part)
{
    return ((char *)part->data - (char *)whole->data) / (int64_t)ws_dtypes[whole->dtype].bytes;
}

/* How many columns the layout takes, in memory folded into rows of `period` elements. */
static int64_t width_within(const ws_tensor_desc *layout, int64_t period)
{
    int64_t width = 1;
    for (int axis = 0; axis < layout->shape.rank; axis++)
        width += (layout->shape.sizes[axis] - 1) * (layout->strides[axis] % period);
    return width;
}

bool ws_are_interleaved(const ws_tensor_desc *a, const ws_tensor_desc *b)
{
    for (int axis = 0; a->dtype == b->dtype && axis < a->shape.rank; axis++) {
        int64_t period = a->strides[axis];
        if (period < 2) continue;
        int64_t shift = (offset_in(a, b) % period + period) % period;
        if (width_within(a, period) <= shift && shift + width_within(b, period) <= period) return true;
    }
    return false;
}

ws_tensor_desc ws_layout_like(const ws_tensor_desc *layout)
{
    ws_tensor_desc like = *layout;
    like.is_conjugate = false;
    if (!ws_is_dense(layout)) ws_row_major(&like.shape, like.strides);
    return like;
}

static ws_id in_memory_order(ws_graph *graph, const ws_tensor_desc *layout, ws_id value)
{
    int order[WS_MAX_RANK] = {0};
    sort_axes(layout, order);
    return ws_permute(graph, value, order);
}

ws_id ws_read_part(ws_graph *graph, const ws_tensor_desc *whole, ws_id value, const ws_tensor_desc *part)
{
    if (ws_same_layout(whole, part)) return value;
    return ws_view(graph, in_memory_order(graph, whole, value), &part->shape, offset_in(whole, part),
                   part->strides);
}

ws_id ws_write_part(ws_graph *graph, const ws_tensor_desc *whole, ws_id value, const ws_tensor_desc *part,
                    ws_id written)
{
    ws_id placed =
        ws_place(graph, in_memory_order(graph, whole, value), written, offset_in(whole, part), part->strides);
    return ws_view(graph, placed, &whole->shape, 0, whole->strides);
}
