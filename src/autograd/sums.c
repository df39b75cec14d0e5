#include "autograd/sums.h"

#include <stdlib.h>

bool ws_sums_start(ws_sums *sums, ws_graph *graph, ws_id first, ws_id last)
{
    size_t count = last < first ? 0 : (size_t)(last - first) + 1;
    *sums = (ws_sums){graph, first, last, .by_node = calloc(count + 1, sizeof(ws_sum))};
    for (size_t i = 0; sums->by_node && i < count; i++)
        sums->by_node[i] = (ws_sum){.whole = WS_NONE, .last_part = WS_NONE, .last_product = WS_NONE};
    return sums->by_node != NULL;
}

void ws_sums_free(ws_sums *sums)
{
    free(sums->by_node);
    free(sums->parts.items);
    free(sums->products.items);
}

bool ws_is_wanted(const ws_sums *sums, ws_id id)
{
    return id >= sums->first && id <= sums->last && ws_sum_of(sums, id)->wanted;
}

ws_id ws_broadcast_with(ws_graph *graph, ws_id value, const ws_shape *shape)
{
    ws_shape from = ws_shape_of(graph, value), both = ws_broadcast_shapes(&from, shape);
    return ws_shape_equal(&from, &both) ? value : ws_expand(graph, value, &both);
}

ws_id ws_zeros(ws_graph *graph, ws_id like, const ws_shape *shape)
{
    ws_dtype dtype = ws_dtype_of(graph, like);
    return ws_broadcast_with(graph, ws_cast(graph, ws_const(graph, ws_arithmetic_dtype(dtype), 0), dtype),
                             shape);
}

/* Either may be WS_NONE. Halves are added as f32 and rounded, as in eager. */
static ws_id add(ws_graph *graph, ws_id a, ws_id b)
{
    if (a == WS_NONE || b == WS_NONE) return a == WS_NONE ? b : a;
    ws_id left = ws_widen(graph, a), right = ws_widen(graph, b);
    return ws_cast(graph, ws_binary(graph, WS_ADD, left, right), ws_dtype_of(graph, a));
}

static ws_id sum_to_shape(ws_graph *graph, ws_id term, const ws_shape *shape)
{
    term = ws_broadcast_with(graph, term, shape);
    ws_shape from = ws_shape_of(graph, term);
    int64_t axes = 0;
    for (int axis = 0, leading = from.rank - shape->rank; axis < from.rank; axis++)
        if (from.sizes[axis] != 1 && (axis < leading || shape->sizes[axis - leading] == 1)) axes |= 1 << axis;
    return ws_reshape(graph, axes ? ws_reduce(graph, WS_SUM, ws_widen(graph, term), axes) : term, shape);
}

void ws_add_term(ws_sums *sums, ws_id id, ws_id term)
{
    ws_graph *graph = sums->graph;
    ws_shape shape = ws_shape_of(graph, id);
    term = ws_cast(graph, sum_to_shape(graph, term, &shape), ws_dtype_of(graph, id));
    ws_sum_of(sums, id)->whole = add(graph, ws_sum_of(sums, id)->whole, term);
}

void ws_add_window(ws_sums *sums, ws_id id, const ws_window *window)
{
    ws_shape shape = ws_shape_of(sums->graph, id);
    if (ws_shape_elements(&window->shape) == ws_shape_elements(&shape))
        ws_add_term(sums, id, ws_window_in_order(sums->graph, window, &shape));
    else if (WS_PUSH(sums->parts, (ws_part){*window, ws_sum_of(sums, id)->last_part}))
        ws_sum_of(sums, id)->last_part = (int32_t)sums->parts.count - 1;
    else
        sums->graph->failed = true;
}

ws_id ws_take_sum(ws_sums *sums, ws_id id)
{
    ws_shape shape = ws_shape_of(sums->graph, id);
    ws_id whole = ws_sum_of(sums, id)->whole;
    ws_sum_of(sums, id)->whole = WS_NONE;
    return whole == WS_NONE ? ws_zeros(sums->graph, id, &shape) : whole;
}

/* A part that is a range along one axis. */
typedef struct {
    int64_t start, length;
    const ws_window *window;
} slab;

typedef WS_ARRAY(slab) slab_list;

static int by_start(const void *left, const void *right)
{
    const slab *a = left, *b = right;
    if (a->start != b->start) return a->start < b->start ? -1 : 1;
    return (a->window < b->window) - (a->window > b->window);
}

/* Succeeds if the parts are ranges along `axis`, any two of them equal or disjoint. */
static bool list_slabs(const ws_sums *sums, ws_id id, int axis, slab_list *slabs)
{
    ws_shape shape = ws_shape_of(sums->graph, id);
    slabs->count = 0;
    for (int32_t at = ws_sum_of(sums, id)->last_part; at != WS_NONE; at = sums->parts.items[at].previous) {
        slab next = {.window = &sums->parts.items[at].window};
        if (!ws_window_is_range(next.window, &shape, axis, &next.start, &next.length) ||
            !WS_PUSH(*slabs, next))
            return false;
    }
    if (slabs->count < 2) return false;
    qsort(slabs->items, slabs->count, sizeof(slab), by_start);
    for (size_t i = 1; i < slabs->count; i++) {
        const slab *a = &slabs->items[i - 1], *b = &slabs->items[i];
        if (a->start + a->length > b->start && (a->start != b->start || a->length != b->length)) return false;
    }
    return true;
}

static ws_id concatenate(ws_graph *graph, ws_id id, int axis, const slab_list *slabs)
{
    ws_id *pieces = calloc(2 * slabs->count + 1, sizeof *pieces);
    if (!pieces) {
        graph->failed = true;
        return id;
    }
    ws_shape whole = ws_shape_of(graph, id), shape = whole;
    int count = 0;
    int64_t covered = 0;
    for (const slab *next = slabs->items; next < slabs->items + slabs->count; next++) {
        shape.sizes[axis] = next->start - covered;
        if (shape.sizes[axis] > 0) pieces[count++] = ws_zeros(graph, id, &shape);
        shape.sizes[axis] = next->length;
        ws_id piece = ws_window_in_order(graph, next->window, &shape);
        if (next->start < covered)
            pieces[count - 1] = add(graph, pieces[count - 1], piece);
        else
            pieces[count++] = piece;
        covered = next->start + next->length;
    }
    shape.sizes[axis] = whole.sizes[axis] - covered;
    if (shape.sizes[axis] > 0) pieces[count++] = ws_zeros(graph, id, &shape);
    ws_id joined =
        ws_shaped(graph, WS_CONCAT, ws_dtype_of(graph, id), &whole, count, pieces, &(int64_t){axis});
    free(pieces);
    return joined;
}

/* Each PLACE touches only its window, so the back end can update one buffer in place. */
static ws_id place_in_turn(ws_sums *sums, ws_id id)
{
    ws_graph *graph = sums->graph;
    bool is_zero = ws_sum_of(sums, id)->whole == WS_NONE;
    ws_id total = ws_take_sum(sums, id);
    for (int32_t at = ws_sum_of(sums, id)->last_part; at != WS_NONE; at = sums->parts.items[at].previous) {
        const ws_window *window = &sums->parts.items[at].window;
        ws_id old =
            is_zero ? WS_NONE
                    : ws_view(graph, total, &window->shape, window->layout.offset, window->layout.strides);
        total = ws_place(graph, total, add(graph, old, window->value), window->layout.offset,
                         window->layout.strides);
        is_zero = false;
    }
    return total;
}

ws_id ws_total(ws_sums *sums, ws_id id)
{
    if (!ws_is_wanted(sums, id)) return WS_NONE;
    ws_sum *sum = ws_sum_of(sums, id);
    if (sum->last_part == WS_NONE) return sum->whole;
    slab_list slabs = {0};
    int axis = ws_at(sums->graph, id)->rank - 1;
    while (axis >= 0 && !list_slabs(sums, id, axis, &slabs))
        axis--;
    sum->whole = axis < 0 ? place_in_turn(sums, id)
                          : add(sums->graph, sum->whole, concatenate(sums->graph, id, axis, &slabs));
    sum->last_part = WS_NONE;
    free(slabs.items);
    return sum->whole;
}
