#include "autograd/rules.h"

#include "autograd/products.h"
#include "ir/attention.h"
#include "ir/sliding.h"

/* Up to this many overlapping windows are added one by one, which vectorises. More are scattered. */
enum { MAX_WINDOWS = 32 };

static void sum_broadcast_axes(ws_graph *graph, ws_window *window)
{
    int64_t axes = 0;
    for (int axis = 0; axis < window->shape.rank; axis++) {
        if (window->layout.strides[axis] || window->shape.sizes[axis] == 1) continue;
        axes |= 1 << axis;
        window->shape.sizes[axis] = 1;
    }
    if (!axes) return;
    ws_id sum = ws_reduce(graph, WS_SUM, ws_widen(graph, window->value), axes);
    window->value = ws_cast(graph, sum, ws_dtype_of(graph, window->value));
}

static void scatter_window(ws_sums *sums, ws_id source, const ws_window *window)
{
    ws_graph *graph = sums->graph;
    ws_shape shape = ws_shape_of(graph, source);
    ws_id base = ws_reshape(graph, ws_take_sum(sums, source), &(ws_shape){1, {ws_shape_elements(&shape)}});
    base = ws_widen(graph, base);
    ws_id places = ws_window_places(graph, window);
    ws_id values = ws_reshape(graph, window->value, &(ws_shape){1, {ws_shape_elements(&window->shape)}});
    ws_id sum = ws_scatter(graph, WS_SCATTER_ADD, base, places, ws_widen(graph, values), 0);
    ws_add_term(sums, source, ws_reshape(graph, sum, &shape));
}

static void view_rule(ws_sums *sums, ws_id id, ws_id gradient)
{
    ws_graph *graph = sums->graph;
    ws_id source = ws_operand(graph, id, 0);
    if (!ws_elements(graph, id)) {
        ws_add_term(sums, source, ws_take_sum(sums, source)); /* zeros still count as a gradient */
        return;
    }
    ws_window window = {gradient, ws_shape_of(graph, id), ws_window_of(graph, id)};
    sum_broadcast_axes(graph, &window);
    int64_t count = 0, axes = ws_window_overlapping_axes(&window, &count);
    if (count > MAX_WINDOWS) {
        scatter_window(sums, source, &window);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        ws_window part = ws_window_part(graph, &window, axes, i);
        ws_add_window(sums, source, &part);
    }
}

static void place_rule(ws_sums *sums, ws_id id, ws_id gradient)
{
    ws_graph *graph = sums->graph;
    ws_id base = ws_operand(graph, id, 0), part = ws_operand(graph, id, 1);
    ws_shape shape = ws_shape_of(graph, part);
    ws_layout window = ws_window_of(graph, id);
    if (ws_is_wanted(sums, part))
        ws_add_term(sums, part, ws_view(graph, gradient, &shape, window.offset, window.strides));
    if (ws_is_wanted(sums, base)) {
        ws_id zeros = ws_zeros(graph, part, &shape);
        ws_add_term(sums, base, ws_place(graph, gradient, zeros, window.offset, window.strides));
    }
}

static void concat_rule(ws_sums *sums, ws_id id, ws_id gradient)
{
    ws_graph *graph = sums->graph;
    int axis = (int)ws_attrs(graph, id)[0];
    int64_t start = 0;
    for (int i = 0; i < ws_operand_count(graph, id); i++) {
        ws_id part = ws_operand(graph, id, i);
        int64_t length = ws_sizes(graph, part)[axis];
        if (ws_is_wanted(sums, part))
            ws_add_term(sums, part, ws_slice(graph, gradient, axis, start, length, 1));
        start += length;
    }
}

static ws_id flip(ws_graph *graph, ws_id value, int axis)
{
    int64_t size = ws_shape_of(graph, value).sizes[axis];
    return size ? ws_slice(graph, value, axis, size - 1, size, -1) : value;
}

static void cumsum_rule(ws_sums *sums, ws_id id, ws_id gradient)
{
    ws_graph *graph = sums->graph;
    int64_t axis = ws_attrs(graph, id)[0];
    ws_shape shape = ws_shape_of(graph, id);
    ws_id flipped = flip(graph, gradient, (int)axis);
    ws_id sum = ws_shaped(graph, WS_CUMSUM, ws_dtype_of(graph, id), &shape, 1, &flipped, &axis);
    ws_add_term(sums, ws_operand(graph, id, 0), flip(graph, sum, (int)axis));
}

/* The three convolutions are the partial derivatives of one sum over x, w and y. */
static void convolution_rule(ws_sums *sums, ws_id id, ws_id gradient)
{
    static const ws_op giving[] = {
        [WS_ROLE_X] = WS_CONV_TO_INPUT, [WS_ROLE_W] = WS_CONV_TO_WEIGHT, [WS_ROLE_Y] = WS_CONV};
    ws_graph *graph = sums->graph;
    ws_sliding sliding = ws_sliding_of(graph, id);
    ws_op op = sliding.op;
    ws_id values[3] = {0};
    for (int place = 0; place < 3; place++)
        values[ws_sliding_role_of(op, place)] = place < 2 ? ws_operand(graph, id, place) : gradient;
    for (int place = 0; place < 2; place++) {
        if (!ws_is_wanted(sums, ws_operand(graph, id, place))) continue;
        sliding.op = giving[ws_sliding_role_of(op, place)];
        ws_id a = values[ws_sliding_role_of(sliding.op, 0)], b = values[ws_sliding_role_of(sliding.op, 1)];
        ws_add_term(sums, ws_operand(graph, id, place), ws_slide(graph, &sliding, a, b));
    }
}

/* The first operand only chooses the places. */
static void pooling_rule(ws_sums *sums, ws_id id, ws_id gradient)
{
    ws_graph *graph = sums->graph;
    ws_id chooser = ws_operand(graph, id, 0), moved = ws_operand(graph, id, 1);
    ws_sliding sliding = ws_sliding_of(graph, id);
    sliding.op = sliding.op == WS_MAX_POOL ? WS_MAX_UNPOOL : WS_MAX_POOL;
    if (ws_is_wanted(sums, moved)) ws_add_term(sums, moved, ws_slide(graph, &sliding, chooser, gradient));
}

static void gather_rule(ws_sums *sums, ws_id id, ws_id gradient)
{
    ws_graph *graph = sums->graph;
    ws_id source = ws_operand(graph, id, 0), index = ws_operand(graph, id, 1);
    int64_t axis = ws_attrs(graph, id)[0];
    ws_id base = ws_widen(graph, ws_take_sum(sums, source));
    ws_add_term(sums, source,
                ws_scatter(graph, WS_SCATTER_ADD, base, index, ws_widen(graph, gradient), axis));
}

/* As in eager, a source element that a later one overwrote still gets its place's gradient. */
static void scatter_rule(ws_sums *sums, ws_id id, ws_id gradient)
{
    ws_graph *graph = sums->graph;
    ws_id base = ws_operand(graph, id, 0), index = ws_operand(graph, id, 1),
          source = ws_operand(graph, id, 2);
    int64_t axis = ws_attrs(graph, id)[0];
    if (ws_is_wanted(sums, source)) ws_add_term(sums, source, ws_gather(graph, gradient, index, axis));
    if (!ws_is_wanted(sums, base)) return;
    if (ws_op_of(graph, id) == WS_SCATTER) {
        ws_shape shape = ws_shape_of(graph, source);
        gradient = ws_scatter(graph, WS_SCATTER, gradient, index, ws_zeros(graph, source, &shape), axis);
    }
    ws_add_term(sums, base, gradient);
}

static void attention_rule(ws_sums *sums, ws_id id, ws_id gradient)
{
    ws_graph *graph = sums->graph;
    const ws_shape shape = ws_shape_of(graph, id);
    const ws_id back = ws_attend_back(graph, id, ws_broadcast_with(graph, gradient, &shape));
    int64_t start = 0;
    for (int i = 0; i < 3; i++) {
        const ws_id operand = ws_operand(graph, id, i);
        const int64_t rows = ws_sizes(graph, operand)[2];
        if (ws_is_wanted(sums, operand)) ws_add_term(sums, operand, ws_slice(graph, back, 2, start, rows, 1));
        start += rows;
    }
}

const ws_rule ws_rules[WS_OP_COUNT] = {
    [WS_VIEW] = view_rule,
    [WS_PLACE] = place_rule,
    [WS_CONCAT] = concat_rule,
    [WS_CUMSUM] = cumsum_rule,
    [WS_MATMUL] = ws_matmul_rule,
    [WS_ATTEND] = attention_rule,
    [WS_GATHER] = gather_rule,
    [WS_SCATTER] = scatter_rule,
    [WS_SCATTER_ADD] = scatter_rule,
    [WS_CONV] = convolution_rule,
    [WS_CONV_TO_INPUT] = convolution_rule,
    [WS_CONV_TO_WEIGHT] = convolution_rule,
    [WS_MAX_POOL] = pooling_rule,
    [WS_MAX_UNPOOL] = pooling_rule,
};
