/* Rebuilds a graph through constructors that rewrite and share as they go. A rewrite keeps dtype and shape,
 * and keeps values bit for bit, except that dropping a sum with padding zeros keeps a -0.0 that it would
 * clear, and that very long sums are regrouped. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ir/build.h"
#include "passes/graph/passes.h"
#include "support/table.h"

enum {
    PLACES_SEARCHED = 8,
    VIEWS_COMPOSED = 8,
    LONGEST_SUM = 1 << 16,
    LONGEST_VARYING_SUM = 4 * LONGEST_SUM,
    SHORTEST_STAGE = 64,
    PRODUCT_STAGE = 1 << 13
};

typedef struct {
    ws_graph *graph;
    const ws_target *target;
    ws_table table;
    ws_id shared; /* the nodes before this are in the table */
} builder;

static bool same_node(const void *context, ws_id a, ws_id b)
{
    const ws_graph *graph = context;
    const ws_node *x = ws_at(graph, a), *y = ws_at(graph, b);
    if (x->op != y->op || x->dtype != y->dtype || x->rank != y->rank || x->attr_count != y->attr_count ||
        x->operand_count != y->operand_count)
        return false;
    for (int i = 0; i < x->rank + x->attr_count; i++)
        if (ws_sizes(graph, a)[i] != ws_sizes(graph, b)[i]) return false;
    if (ws_ops[x->op].commutes && ws_operand(graph, a, 0) == ws_operand(graph, b, 1) &&
        ws_operand(graph, a, 1) == ws_operand(graph, b, 0))
        return true;
    for (int i = 0; i < (int)x->operand_count; i++)
        if (ws_operand(graph, a, i) != ws_operand(graph, b, i)) return false;
    return true;
}

/* Takes back the node just appended if an equal one exists. */
static ws_id share(builder *build, ws_id id)
{
    ws_graph *graph = build->graph;
    if (id < build->shared || graph->failed) return id;
    const ws_node *node = ws_at(graph, id);
    uint64_t hash = ws_hash_bytes(node->op * 256U + node->dtype, ws_sizes(graph, id),
                                  (size_t)(node->rank + node->attr_count) * sizeof(int64_t));
    for (int i = 0; i < (int)node->operand_count; i++) {
        ws_id operand = ws_operand(graph, id, i);
        hash += ws_hash_bytes(ws_ops[node->op].commutes ? 0 : (uint64_t)i << 32U, &operand, sizeof operand);
    }
    ws_id found = node->op == WS_DELEGATE ? id : ws_table_intern(&build->table, hash, id, same_node, graph);
    if (found < 0) {
        graph->failed = true;
        return id;
    }
    if (found != id) {
        graph->operands.count = node->operands_at;
        graph->numbers.count = node->numbers_at;
        graph->nodes.count--;
    }
    build->shared = ws_count(graph);
    return found;
}

static ws_id constant(builder *build, ws_dtype dtype, double value)
{
    return share(build, ws_const(build->graph, dtype, dtype == WS_F32 ? (float)value : value));
}

/* The CONST that fills `id`, or WS_NONE. */
static ws_id filling(const ws_graph *graph, ws_id id)
{
    if (ws_op_of(graph, id) == WS_VIEW) id = ws_operand(graph, id, 0);
    return ws_op_of(graph, id) == WS_CONST ? id : WS_NONE;
}

static bool is_filled_with(const ws_graph *graph, ws_id id, double value)
{
    ws_id source = filling(graph, id);
    return source != WS_NONE && ws_const_value(graph, source) == value &&
           !signbit(ws_const_value(graph, source)) == !signbit(value);
}

/* Views. */

/* True only if no element is in both windows: along some axis of the base, their ranges do not meet. */
static bool are_apart(const ws_shape *base, const ws_shape shapes[2], const ws_layout windows[2])
{
    for (int axis = 0; axis < base->rank; axis++) {
        ws_layout coordinate = {0}, along = {0};
        coordinate.strides[axis] = base->sizes[axis] > 1;
        int64_t low[2] = {0}, high[2] = {0};
        int found = 0;
        for (int i = 0; i < 2 && ws_layout_through(base, &coordinate, &shapes[i], &windows[i], &along); i++) {
            low[i] = high[i] = along.offset;
            for (int own = 0; own < shapes[i].rank; own++) {
                int64_t *end = along.strides[own] < 0 ? &low[i] : &high[i];
                *end = ws_plus(*end, ws_extent(shapes[i].sizes[own], along.strides[own]));
            }
            found++;
        }
        if (found == 2 && (ws_is_surely_below(high[0], low[1]) || ws_is_surely_below(high[1], low[0])))
            return true;
    }
    return false;
}

/* Forwards a store to a load: gives the part that a recent PLACE put at this window, or the constant beneath
 * it, or WS_NONE. It never gives an earlier PLACE, since a reader of that would make the later ones copy. */
static ws_id under_places(const ws_graph *graph, ws_id source, const ws_shape *shape, const ws_layout *window)
{
    ws_shape base = ws_shape_of(graph, source);
    for (int searched = 0; searched < PLACES_SEARCHED && ws_op_of(graph, source) == WS_PLACE; searched++) {
        ws_id part = ws_operand(graph, source, 1);
        const ws_shape shapes[] = {*shape, ws_shape_of(graph, part)};
        const ws_layout windows[] = {*window, ws_window_of(graph, source)};
        if (ws_shape_equal(shapes, shapes + 1) && ws_layout_equal(windows, windows + 1)) return part;
        if (!are_apart(&base, shapes, windows)) break;
        source = ws_operand(graph, source, 0);
    }
    return filling(graph, source);
}

static ws_id view(builder *build, ws_id source, const ws_shape *shape, ws_layout window)
{
    ws_graph *graph = build->graph;
    for (int depth = 0; depth < VIEWS_COMPOSED && ws_op_of(graph, source) == WS_VIEW; depth++) {
        ws_shape base = ws_shape_of(graph, source);
        ws_layout inner = ws_window_of(graph, source);
        if (!ws_layout_through(&base, &inner, shape, &window, &window)) break;
        source = ws_operand(graph, source, 0);
    }
    ws_id shown = under_places(graph, source, shape, &window);
    if (shown == WS_NONE) return share(build, ws_view(graph, source, shape, window.offset, window.strides));
    if (ws_op_of(graph, shown) != WS_CONST) return shown;
    return share(build, ws_view(graph, shown, shape, 0, (int64_t[WS_MAX_RANK]){0}));
}

static ws_id expand(builder *build, ws_id source, const ws_shape *shape)
{
    ws_shape from = ws_shape_of(build->graph, source);
    if (ws_shape_equal(&from, shape)) return source;
    ws_layout dense = ws_dense_layout(&from, NULL), window = {0};
    memcpy(window.strides + shape->rank - from.rank, dense.strides, (size_t)from.rank * sizeof(int64_t));
    return view(build, source, shape, window);
}

static ws_id zeros(builder *build, ws_dtype dtype, const ws_shape *shape)
{
    return expand(build, constant(build, dtype, 0), shape);
}

/* The smallest value that broadcasts to `id`. */
static ws_id unexpanded(builder *build, ws_id id)
{
    ws_graph *graph = build->graph;
    if (ws_op_of(graph, id) != WS_VIEW) return id;
    ws_id source = ws_operand(graph, id, 0);
    ws_layout window = ws_window_of(graph, id), narrow = {.offset = window.offset};
    ws_shape shape = {0};
    int rank = ws_at(graph, id)->rank;
    for (int axis = 0; axis < rank; axis++) {
        if (!window.strides[axis] && !shape.rank && rank - axis > ws_at(graph, source)->rank) continue;
        narrow.strides[shape.rank] = window.strides[axis];
        shape.sizes[shape.rank++] = window.strides[axis] ? ws_sizes(graph, id)[axis] : 1;
    }
    return view(build, source, &shape, narrow);
}

/* Pointwise operators. */

static ws_id fold(builder *build, ws_op op, const ws_id *operands)
{
    ws_dtype dtype = ws_dtype_of(build->graph, operands[0]);
    double x[3] = {0};
    for (int i = 0; i < ws_ops[op].operands; i++) {
        if (ws_op_of(build->graph, operands[i]) != WS_CONST || !ws_is_float(dtype)) return WS_NONE;
        x[i] = ws_const_value(build->graph, operands[i]);
    }
    switch (op) {
    case WS_ADD: return constant(build, dtype, x[0] + x[1]);
    case WS_SUB: return constant(build, dtype, x[0] - x[1]);
    case WS_MUL: return constant(build, dtype, x[0] * x[1]);
    case WS_DIV: return constant(build, dtype, x[0] / x[1]);
    case WS_NEG: return constant(build, dtype, -x[0]);
    case WS_SQRT: return constant(build, dtype, sqrt(x[0]));
    case WS_EQ: return constant(build, WS_BOOL, x[0] == x[1]);
    default: return WS_NONE;
    }
}

/* The operand, or operand's operand, that the operator would give back; or WS_NONE. */
static ws_id passed_through(const ws_graph *graph, ws_op op, const ws_id *operands)
{
    ws_id a = operands[0], b = operands[1];
    ws_dtype dtype = ws_dtype_of(graph, a);
    double neutral = 1;
    switch (op) {
    case WS_NEG:
    case WS_NOT: return ws_op_of(graph, a) == op ? ws_operand(graph, a, 0) : WS_NONE;
    case WS_WHERE:
        if (ws_op_of(graph, a) == WS_CONST) return ws_const_value(graph, a) != 0 ? b : operands[2];
        return b == operands[2] ? b : WS_NONE;
    case WS_MUL:
    case WS_DIV:
    case WS_POW: break;
    case WS_AND: neutral = dtype == WS_BOOL ? 1 : -1; break;
    case WS_ADD: neutral = ws_is_float(dtype) ? -0.0 : 0; break;
    case WS_SUB:
    case WS_OR: neutral = 0; break;
    default: return WS_NONE;
    }
    if (is_filled_with(graph, b, neutral)) return a;
    return ws_ops[op].commutes && is_filled_with(graph, a, neutral) ? b : WS_NONE;
}

static ws_id pointwise(builder *build, ws_op op, const ws_id *given, const ws_shape *shape)
{
    ws_graph *graph = build->graph;
    ws_id operands[3] = {0};
    for (int i = 0; i < ws_ops[op].operands; i++)
        operands[i] = unexpanded(build, given[i]);
    if (op == WS_POW && is_filled_with(graph, operands[1], 2)) {
        op = WS_MUL;
        operands[1] = operands[0];
    }
    ws_id result = fold(build, op, operands);
    if (result == WS_NONE) result = passed_through(graph, op, operands);
    if (result == WS_NONE) result = share(build, ws_pointwise(graph, op, operands));
    return expand(build, result, shape);
}

static ws_id cast(builder *build, ws_id source, ws_dtype dtype)
{
    ws_graph *graph = build->graph;
    ws_shape shape = ws_shape_of(graph, source);
    source = unexpanded(build, source);
    ws_dtype from = ws_dtype_of(graph, source);
    bool exact = from != WS_I64 ||
                 (ws_op_of(graph, source) == WS_CONST && fabs(ws_const_value(graph, source)) < 0x1p53);
    if (ws_op_of(graph, source) == WS_CONST && (dtype == WS_F32 || dtype == WS_F64) && !ws_is_half(from) &&
        exact)
        return expand(build, constant(build, dtype, ws_const_value(graph, source)), &shape);
    if (ws_op_of(graph, source) == WS_CAST && from == WS_F64 && dtype == WS_F32 &&
        ws_dtype_of(graph, ws_operand(graph, source, 0)) == WS_F32)
        source = ws_operand(graph, source, 0);
    return expand(build, share(build, ws_cast(graph, source, dtype)), &shape);
}

static ws_id bitcast(builder *build, ws_id source, ws_dtype dtype)
{
    ws_graph *graph = build->graph;
    ws_shape shape = ws_shape_of(graph, source);
    source = unexpanded(build, source);
    if (ws_op_of(graph, source) == WS_BITCAST) source = ws_operand(graph, source, 0);
    return expand(build, share(build, ws_bitcast(graph, source, dtype)), &shape);
}

/* The gradient of a slice is that slice placed in zeros. Adding it touches only the slice. */
static ws_id add_placed(builder *build, ws_id other, ws_id placed, const ws_shape *shape)
{
    ws_graph *graph = build->graph;
    ws_shape own = ws_shape_of(graph, placed);
    if (ws_op_of(graph, placed) != WS_PLACE || !is_filled_with(graph, ws_operand(graph, placed, 0), 0) ||
        !ws_shape_equal(&own, shape))
        return WS_NONE;
    ws_id part = ws_operand(graph, placed, 1), base = expand(build, other, shape);
    ws_shape inner = ws_shape_of(graph, part);
    ws_layout window = ws_window_of(graph, placed);
    ws_id under = view(build, base, &inner, window);
    if (!is_filled_with(graph, under, 0)) part = pointwise(build, WS_ADD, (ws_id[]){under, part}, &inner);
    return share(build, ws_place(graph, base, part, window.offset, window.strides));
}

static ws_id add(builder *build, const ws_id *operands, const ws_shape *shape)
{
    ws_id result = add_placed(build, operands[0], operands[1], shape);
    if (result == WS_NONE) result = add_placed(build, operands[1], operands[0], shape);
    return result == WS_NONE ? pointwise(build, WS_ADD, operands, shape) : result;
}

/* Only at sizes far beyond the typical does a sum grow too long, and the program then does not fit. */
static bool has_few_terms(int64_t terms)
{
    return ws_typical(terms) <= LONGEST_SUM && ws_assume_at_most(terms, LONGEST_VARYING_SUM);
}

/* An f32 total stops growing properly once it dwarfs its terms. A GPU, which is not tiled for a cache,
 * spreads a long sum over many totals anyway. */
static bool is_long_sum(const builder *build, ws_dtype dtype, int64_t terms)
{
    return dtype == WS_F32 && build->target->cache_bytes && !has_few_terms(terms);
}

/* A long sum takes its last axes first, or else is taken in f64. One that gives a single number needs
 * neither, since the emitter takes that in stretches. */
static ws_id sum(builder *build, ws_id source, int64_t axes) /* NOLINT(misc-no-recursion): axes run out */
{
    ws_graph *graph = build->graph;
    ws_shape shape = ws_shape_of(graph, source);
    int64_t terms = 1, first_terms = 1, first_axes = 0;
    for (int axis = 0; axis < shape.rank; axis++)
        if (axes >> axis & 1) terms = ws_times(terms, shape.sizes[axis]);
    if (terms == ws_shape_elements(&shape) || !is_long_sum(build, ws_dtype_of(graph, source), terms))
        return share(build, ws_reduce(graph, WS_SUM, source, axes));
    for (int axis = shape.rank - 1; axis >= 0; axis--) {
        if (!(axes >> axis & 1)) continue;
        if (!has_few_terms(ws_times(first_terms, shape.sizes[axis]))) break;
        first_terms = ws_times(first_terms, shape.sizes[axis]);
        first_axes |= 1 << axis;
    }
    if (ws_typical(first_terms) >= SHORTEST_STAGE)
        return sum(build, sum(build, source, first_axes), axes & ~first_axes);
    return cast(build, sum(build, cast(build, source, WS_F64), axes), WS_F32);
}

/* Products. */

static ws_id reshape(builder *build, ws_id source, const ws_shape *shape)
{
    return view(build, source, shape, ws_dense_layout(shape, NULL));
}

/* Tiles cut only one axis. Where a slice along one batch axis would overflow the cache, as long attention's
 * does, the batch axes are made one, at the price of copying the small matrices. */
static bool should_flatten_batch(const builder *build, const ws_id *operands, ws_dtype dtype,
                                 const ws_shape *shape)
{
    const int64_t sizes[] = {ws_typical_elements(build->graph, operands[0]),
                             ws_typical_elements(build->graph, operands[1]),
                             ws_typical(ws_shape_elements(shape))};
    int64_t largest = 0, outermost = 1, batch = 1;
    for (int i = 0; i < 3; i++)
        if (sizes[i] > largest) largest = sizes[i];
    for (int axis = 0; axis < shape->rank - 2; axis++) {
        batch *= ws_typical(shape->sizes[axis]);
        if (outermost == 1) outermost = ws_typical(shape->sizes[axis]);
    }
    return batch > outermost && 2 * (sizes[0] + sizes[1] + sizes[2] - largest) <= largest &&
           build->target->cache_bytes &&
           largest / outermost * ws_dtype_bytes(dtype) > 2 * build->target->cache_bytes;
}

/* `count` stretches of an operand's summed axis, each `length` long, along a new first axis. */
static ws_id stretches(builder *build, ws_id operand, int axis, int64_t start, int64_t count, int64_t length)
{
    ws_shape whole = ws_shape_of(build->graph, operand), shape = {whole.rank + 1, {count}};
    ws_layout dense = ws_dense_layout(&whole, NULL);
    ws_layout window = {ws_times(start, dense.strides[axis]),
                        {count > 1 ? ws_times(length, dense.strides[axis]) : 0}};
    whole.sizes[axis] = length;
    for (int at = 0; at < whole.rank; at++) {
        shape.sizes[at + 1] = whole.sizes[at];
        window.strides[at + 1] = whole.sizes[at] > 1 ? dense.strides[at] : 0;
    }
    return view(build, operand, &shape, window);
}

static ws_id partial_product(builder *build, const ws_id *operands, const ws_shape *shape, int64_t start,
                             int64_t count, int64_t length)
{
    ws_id a = stretches(build, operands[0], shape->rank - 1, start, count, length);
    ws_id b = stretches(build, operands[1], shape->rank - 2, start, count, length);
    return reshape(build, sum(build, share(build, ws_matmul(build->graph, a, b)), 1), shape);
}

/* A sum of shorter products; or, since a length that varies cannot be cut evenly, one in f64. */
static ws_id long_product(builder *build, const ws_id *operands, const ws_shape *shape, int64_t k)
{
    if (ws_varies(k)) {
        ws_id a = cast(build, operands[0], WS_F64), b = cast(build, operands[1], WS_F64);
        return cast(build, share(build, ws_matmul(build->graph, a, b)), WS_F32);
    }
    int64_t rest = k % PRODUCT_STAGE;
    ws_id most = partial_product(build, operands, shape, 0, k / PRODUCT_STAGE, PRODUCT_STAGE);
    if (!rest) return most;
    ws_id last = partial_product(build, operands, shape, k - rest, 1, rest);
    return pointwise(build, WS_ADD, (ws_id[]){most, last}, shape);
}

static ws_id product(builder *build, const ws_id *operands, ws_dtype dtype, const ws_shape *shape)
{
    int64_t m = shape->sizes[shape->rank - 2], n = shape->sizes[shape->rank - 1];
    int64_t k = ws_sizes(build->graph, operands[0])[shape->rank - 1],
            batch = ws_quotient(ws_shape_elements(shape), ws_times(m, n));
    if (k == 0) return zeros(build, dtype, shape);
    if (k == 1) return pointwise(build, WS_MUL, operands, shape);
    bool is_narrow =
        ws_typical(m) * ws_typical(n) <= PRODUCT_STAGE * (ws_typical(m) + ws_typical(n)) / SHORTEST_STAGE;
    if (is_narrow && shape->rank < WS_MAX_RANK && is_long_sum(build, dtype, k))
        return long_product(build, operands, shape, k);
    if (!should_flatten_batch(build, operands, dtype, shape)) return WS_NONE;
    ws_id a = reshape(build, operands[0], &(ws_shape){3, {batch, m, k}});
    ws_id b = reshape(build, operands[1], &(ws_shape){3, {batch, k, n}});
    return reshape(build, share(build, ws_matmul(build->graph, a, b)), shape);
}

static ws_id widened_product(builder *build, const ws_id *operands, const ws_shape *shape)
{
    const ws_id wide[] = {cast(build, operands[0], WS_F32), cast(build, operands[1], WS_F32)};
    const ws_id result = product(build, wide, WS_F32, shape);
    return result == WS_NONE ? share(build, ws_matmul(build->graph, wide[0], wide[1])) : result;
}

/* Returns WS_NONE if the node is to be copied as it is. `operands` are its first three, renamed. */
static ws_id rewrite(builder *build, const ws_graph *from, ws_id id, const ws_id *operands)
{
    ws_graph *graph = build->graph;
    ws_op op = ws_op_of(from, id);
    ws_dtype dtype = ws_dtype_of(from, id);
    ws_shape shape = ws_shape_of(from, id);
    if (op == WS_INPUT || op == WS_OUTPUT || op == WS_DELEGATE || op == WS_RESULT || op == WS_CHECK)
        return WS_NONE;
    if (!ws_shape_elements(&shape)) return zeros(build, dtype, &shape);
    if (ws_ops[op].kind == WS_KIND_MARKER) return operands[0];
    if (op == WS_ADD) return add(build, operands, &shape);
    if (ws_ops[op].kind == WS_KIND_POINTWISE) return pointwise(build, op, operands, &shape);
    switch (op) {
    case WS_CONST: return dtype == WS_F32 ? constant(build, dtype, ws_const_value(from, id)) : WS_NONE;
    case WS_IOTA:
        if (!ws_is_varying_const(from, id)) return WS_NONE;
        return cast(build,
                    share(build, ws_shaped(graph, WS_IOTA, WS_I64, &shape, 0, NULL, ws_attrs(from, id))),
                    dtype);
    case WS_CAST: return cast(build, operands[0], dtype);
    case WS_BITCAST: return bitcast(build, operands[0], dtype);
    case WS_VIEW: return view(build, operands[0], &shape, ws_window_of(from, id));
    case WS_PLACE: return ws_elements(graph, operands[1]) ? WS_NONE : operands[0];
    case WS_SCATTER:
    case WS_SCATTER_MAX:
    case WS_SCATTER_ADD: return ws_elements(graph, operands[2]) ? WS_NONE : operands[0];
    case WS_CONCAT: return ws_operand_count(from, id) == 1 ? operands[0] : WS_NONE;
    case WS_SUM:
    case WS_MAX:
    case WS_MIN:
        if (!ws_elements(graph, operands[0])) return zeros(build, dtype, &shape);
        if (op == WS_SUM) return sum(build, operands[0], ws_attrs(from, id)[0]);
        return share(build, ws_reduce(graph, op, operands[0], ws_attrs(from, id)[0]));
    case WS_MATMUL:
        /* narrow.c decides which stay narrow. */
        if (ws_dtype_of(graph, operands[0]) == dtype) return product(build, operands, dtype, &shape);
        return widened_product(build, operands, &shape);
    default: return WS_NONE;
    }
}

bool ws_simplify(const ws_graph *graph, const ws_target *target, ws_graph *simple, ws_id *renamed)
{
    builder build = {.graph = simple, .target = target};
    for (ws_id id = 0; id < ws_count(graph) && !simple->failed; id++) {
        ws_id operands[3] = {0};
        for (int i = 0; i < 3 && i < ws_operand_count(graph, id); i++)
            operands[i] = renamed[ws_operand(graph, id, i)];
        if (ws_op_of(graph, id) == WS_CHECK && ws_elements(simple, operands[0])) {
            ws_id checked = unexpanded(&build, operands[0]);
            renamed[id] = share(&build, ws_append(simple, &(ws_spec){WS_CHECK, WS_BOOL, 0, 1, 3, NULL,
                                                                     &checked, ws_attrs(graph, id)}));
            continue;
        }
        renamed[id] = rewrite(&build, graph, id, operands);
        if (renamed[id] == WS_NONE) renamed[id] = share(&build, ws_append_copy(simple, graph, id, renamed));
    }
    free(build.table.entries);
    return !simple->failed;
}
