#include "random_graph.h"

#include <stdlib.h>
#include <string.h>

#include "ir/build.h"
#include "ir/strides.h"

enum { MOST_ELEMENTS = 3000, MOST_VALUES = 4096, LARGEST = 1 << 20, INPUT_BOUND = 3 };

static const int64_t greatest_symbols[SYMBOLS] = {45, 13, 5};

typedef struct {
    ws_id id;
    double bound; /* on its magnitude */
} value;

typedef struct {
    trial *test;
    ws_graph *graph;
    const int64_t *symbols; /* their handles, or NULL. Their example is the greatest that they may be */
    ws_dtype dtype;
    value values[MOST_VALUES];
    int count;
} maker;

static int64_t below(const maker *make, int64_t limit)
{
    return (int64_t)trial_random(make->test, (uint64_t)limit);
}

static int64_t most_elements(const ws_shape *shape)
{
    return ws_at_example(ws_shape_elements(shape));
}

static double most(int64_t size)
{
    return (double)ws_at_example(size);
}

static int64_t varying_size(const maker *make)
{
    int64_t size = make->symbols[below(make, SYMBOLS)];
    switch (below(make, 8)) {
    case 0: return ws_plus(size, 1 + below(make, 3));
    case 1: return ws_times(size, (int64_t)2 << below(make, 4));
    case 2: return ws_plus(size, make->symbols[below(make, SYMBOLS)]);
    default: return size;
    }
}

static int64_t random_size(const maker *make)
{
    if (make->symbols && below(make, 2)) return varying_size(make);
    static const int64_t sizes[] = {1, 2, 3, 4, 6, 8, 12, 16, 17, 24, 32, 40, 64};
    return below(make, 300) ? sizes[below(make, sizeof sizes / sizeof *sizes)] : 0;
}

static ws_shape random_shape(const maker *make)
{
    for (;;) {
        ws_shape shape = {.rank = below(make, 2) ? 2 : (int)below(make, 5)};
        for (int axis = 0; axis < shape.rank; axis++)
            shape.sizes[axis] = random_size(make);
        if (most_elements(&shape) <= MOST_ELEMENTS) return shape;
    }
}

static void shuffle(const maker *make, int rank, int *order)
{
    for (int axis = 0; axis < rank; axis++) {
        int other = (int)below(make, axis + 1);
        order[axis] = order[other];
        order[other] = axis;
    }
}

/* Mostly row-major; else permuted, and sometimes with gaps. */
static ws_layout random_layout(const maker *make, const ws_shape *shape)
{
    if (below(make, 3)) return ws_dense_layout(shape, NULL);
    int order[WS_MAX_RANK] = {0};
    shuffle(make, shape->rank, order);
    ws_layout layout = {0};
    int64_t stride = below(make, 8) ? 1 : 2;
    for (int at = 0; at < shape->rank; at++) {
        layout.strides[order[at]] = stride;
        stride =
            ws_plus(ws_times(stride, shape->sizes[order[at]] + !shape->sizes[order[at]]), !below(make, 6));
    }
    return layout;
}

static value keep(maker *make, ws_id id, double bound)
{
    value made = {id, bound};
    if (bound < LARGEST && ws_at_example(ws_elements(make->graph, id)) <= 2 * (int64_t)MOST_ELEMENTS &&
        make->count < MOST_VALUES)
        make->values[make->count++] = made;
    return made;
}

static ws_id input(const maker *make, ws_dtype dtype, const ws_shape *shape)
{
    ws_layout layout = random_layout(make, shape);
    return ws_input(make->graph, make->test->slots++, dtype, shape, layout.strides);
}

static value recent(const maker *make)
{
    int reach = below(make, 4) ? (below(make, 2) ? 1 : 4) : make->count;
    return make->values[make->count - 1 - below(make, reach < make->count ? reach : make->count)];
}

static value of_shape(maker *make, const ws_shape *shape)
{
    for (int tries = 0; tries < 12; tries++) {
        value found = recent(make);
        ws_shape own = ws_shape_of(make->graph, found.id);
        if (ws_shape_equal(&own, shape) || (tries > 3 && ws_shape_elements(&own) == ws_shape_elements(shape)))
            return (value){ws_reshape(make->graph, found.id, shape), found.bound};
    }
    ws_id iota = WS_NONE;
    switch (below(make, 8)) {
    case 0:
        if (make->symbols && below(make, 2)) {
            int64_t number = ws_minus(varying_size(make), 3);
            return (value){ws_expand(make->graph, sized_const(make->graph, make->dtype, number), shape),
                           most(number) + 3};
        }
        return (value){ws_full(make->graph, make->dtype, shape, (double)below(make, 3)), 2};
    case 1:
        iota = ws_shaped(make->graph, WS_IOTA, WS_I64, SHAPE(ws_shape_elements(shape)), 0, NULL, NULL);
        return (value){ws_cast(make->graph, ws_reshape(make->graph, iota, shape), make->dtype),
                       (double)most_elements(shape)};
    case 2:
        return (value){ws_expand(make->graph,
                                 ws_cast(make->graph, ws_scalar(make->graph, below(make, 4)), make->dtype),
                                 shape),
                       INPUT_BOUND};
    default: return keep(make, input(make, make->dtype, shape), INPUT_BOUND);
    }
}

static ws_shape narrowed(const maker *make, ws_shape shape)
{
    for (int axis = 0; axis < shape.rank; axis++)
        if (!below(make, 4)) shape.sizes[axis] = 1;
    return shape;
}

static void add_pointwise(maker *make, value a, ws_shape shape)
{
    static const ws_op ops[] = {WS_ADD, WS_ADD, WS_SUB,  WS_MUL,  WS_MAXIMUM,
                                WS_NEG, WS_ABS, WS_RELU, WS_SIGN, WS_WHERE};
    ws_op op = ops[below(make, sizeof ops / sizeof *ops)];
    if (ws_ops[op].operands == 1) {
        keep(make, ws_unary(make->graph, op, a.id), op == WS_SIGN ? 1 : a.bound);
        return;
    }
    shape = narrowed(make, shape);
    value b = of_shape(make, &shape);
    if (op == WS_WHERE)
        keep(make,
             ws_where(make->graph, ws_binary(make->graph, WS_LT, b.id, ws_const(make->graph, make->dtype, 1)),
                      a.id, b.id),
             a.bound + b.bound);
    else
        keep(make, ws_binary(make->graph, op, a.id, b.id),
             op == WS_MUL ? a.bound * b.bound : a.bound + b.bound);
}

/* Every other element, all but a part at one end, the last alone, or all. */
static void slice_varying(const maker *make, int64_t *start, int64_t *length, int64_t *step)
{
    int64_t size = *length, part = below(make, 2) ? 1 : make->symbols[below(make, SYMBOLS)];
    if (*step == 2 && ws_is_multiple(size, 2)) {
        *start = below(make, 2);
        *length = ws_quotient(size, 2);
        return;
    }
    *step = 1;
    if (ws_is_surely_below(part, size)) {
        *start = below(make, 2) ? part : 0;
        *length = ws_minus(size, part);
    } else if (below(make, 2)) {
        *start = ws_minus(size, 1);
        *length = 1;
    }
}

/* A one-to-one window: slices, steps and flips, on the shape or on all the elements in a line. */
static ws_layout random_window(const maker *make, ws_shape *shape)
{
    if (!below(make, 6)) *shape = *SHAPE(ws_shape_elements(shape));
    ws_layout window = ws_dense_layout(shape, NULL);
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t size = shape->sizes[axis], step = 1 + !below(make, 4);
        if (size < 2 || below(make, 2)) continue;
        int64_t start = 0, length = size;
        if (ws_varies(size))
            slice_varying(make, &start, &length, &step);
        else {
            start = below(make, size);
            length = 1 + below(make, (size - 1 - start) / step + 1);
        }
        bool flipped = !below(make, 6);
        if (flipped) start = ws_plus(start, ws_extent(length, step));
        window.offset = ws_plus(window.offset, ws_times(start, window.strides[axis]));
        window.strides[axis] = ws_times(window.strides[axis], flipped ? -step : step);
        shape->sizes[axis] = length;
    }
    return window;
}

static void add_view(maker *make, value a, ws_shape shape)
{
    int order[WS_MAX_RANK] = {0};
    int64_t elements = ws_shape_elements(&shape), factor = random_size(make);
    if (below(make, 2)) {
        shuffle(make, shape.rank, order);
        keep(make, ws_permute(make->graph, a.id, order), a.bound);
    } else if (factor && !ws_remainder(elements, factor)) {
        int64_t rest = ws_quotient(elements, factor);
        keep(make,
             ws_reshape(make->graph, a.id,
                        ws_remainder(rest, 2) ? SHAPE(factor, rest) : SHAPE(2, ws_quotient(rest, 2), factor)),
             a.bound);
    } else {
        ws_layout window = random_window(make, &shape);
        keep(make, ws_view(make->graph, a.id, &shape, window.offset, window.strides), a.bound);
    }
}

static void add_place(maker *make, value a, ws_shape shape)
{
    ws_shape inner = shape;
    ws_layout window = random_window(make, &inner);
    value part = of_shape(make, &inner);
    ws_graph *graph = make->graph;
    if (!below(make, 3))
        part.id =
            ws_binary(graph, WS_ADD, part.id, ws_view(graph, a.id, &inner, window.offset, window.strides));
    bool padded = !below(make, 3);
    ws_id placed = ws_place(graph, padded ? ws_full(graph, make->dtype, &shape, 0) : a.id, part.id,
                            window.offset, window.strides);
    keep(make, padded ? ws_binary(graph, WS_ADD, a.id, placed) : placed, 2 * a.bound + part.bound);
}

static void add_reduction(maker *make, value a, ws_shape shape)
{
    ws_op op = below(make, 3) || !ws_shape_elements(&shape) ? WS_SUM : below(make, 2) ? WS_MAX : WS_MIN;
    ws_id result = ws_reduce(make->graph, op, a.id,
                             below(make, 2) ? 1 << (shape.rank - 1) : below(make, 1 << shape.rank));
    int64_t left = ws_elements(make->graph, result),
            terms = op == WS_SUM && left ? most_elements(&shape) / ws_at_example(left) : 1;
    value made = keep(make, result, a.bound * (double)terms);
    if (below(make, 2)) keep(make, ws_binary(make->graph, WS_SUB, a.id, made.id), a.bound + made.bound);
}

static void add_product(maker *make, value a, ws_shape shape)
{
    int64_t depth = shape.sizes[shape.rank - 1];
    bool transposed = below(make, 2);
    shape.sizes[shape.rank - 1 - !transposed] = depth;
    shape.sizes[shape.rank - 1 - transposed] = random_size(make);
    if (most_elements(&shape) > 2 * (int64_t)MOST_ELEMENTS) return;
    value b = of_shape(make, &shape);
    keep(make, ws_matmul(make->graph, a.id, transposed ? ws_transpose(make->graph, b.id) : b.id),
         a.bound * b.bound * most(depth));
}

/* A large value made from small ones and read again after its sum, as a clipped gradient is. */
static void add_late_reader(maker *make)
{
    ws_graph *graph = make->graph;
    int64_t rows = 16 + below(make, 49), columns = 16 + below(make, 49);
    if (make->symbols && below(make, 2)) rows = ws_plus(make->symbols[0], 16);
    value a = of_shape(make, SHAPE(rows, 2)), b = of_shape(make, SHAPE(2, columns));
    double bound = 2 * a.bound * b.bound;
    if (bound * most(rows) * most(columns) >= LARGEST) return;
    ws_id large = ws_matmul(graph, a.id, b.id);
    if (below(make, 2)) large = ws_unary(graph, WS_RELU, large);
    keep(make, ws_binary(graph, WS_MUL, large, ws_unary(graph, WS_SIGN, ws_reduce(graph, WS_SUM, large, 3))),
         bound);
}

static void add_along_axis(maker *make, value a, ws_shape shape)
{
    ws_graph *graph = make->graph;
    int64_t axis = below(make, shape.rank), size = shape.sizes[axis], choice = below(make, 6);
    ws_shape other = shape, indexed = narrowed(make, shape);
    other.sizes[axis] = indexed.sizes[axis] = choice == 1 ? 1 : random_size(make);
    if (!size || most_elements(&other) > MOST_ELEMENTS || most_elements(&indexed) > MOST_ELEMENTS) return;
    if (choice == 0) {
        keep(make, ws_shaped(graph, WS_CUMSUM, make->dtype, &shape, 1, &a.id, &axis), a.bound * most(size));
    } else if (choice == 1) {
        keep(make, ws_cast(graph, ws_shaped(graph, WS_ARGMAX, WS_I64, &other, 1, &a.id, &axis), make->dtype),
             most(size));
    } else if (choice == 2) {
        value b = of_shape(make, &other);
        shape.sizes[axis] = ws_plus(ws_times(2, size), other.sizes[axis]);
        keep(make, ws_shaped(graph, WS_CONCAT, make->dtype, &shape, 3, (ws_id[]){a.id, b.id, a.id}, &axis),
             a.bound + b.bound);
    } else {
        ws_id index = ws_binary(graph, WS_MUL, ws_cast(graph, of_shape(make, &indexed).id, WS_I64),
                                ws_const(graph, WS_I64, 5));
        value b = of_shape(make, &other);
        keep(make,
             choice == 3
                 ? ws_gather(graph, a.id, index, axis)
                 : ws_scatter(graph, choice == 4 ? WS_SCATTER : WS_SCATTER_ADD, a.id, index, b.id, axis),
             a.bound + b.bound * most(other.sizes[axis]));
    }
}

static void add_fallible(maker *make, value a, ws_shape shape)
{
    ws_graph *graph = make->graph;
    bool fails = !below(make, 12);
    if (below(make, 2)) {
        int64_t limit = make->symbols ? ws_plus(make->symbols[2], fails ? 0 : LARGEST) : LARGEST;
        ws_id checked = ws_cast(graph, a.id, WS_I64);
        ws_append(graph, &(ws_spec){WS_CHECK, WS_BOOL, 0, 1, 3, NULL, &checked,
                                    (int64_t[]){fails ? 0 : -LARGEST, limit, -1}});
        return;
    }
    ws_id call =
        ws_append(graph, &(ws_spec){WS_DELEGATE, WS_BOOL, 0, 1, 2, NULL, &a.id, (int64_t[]){fails, 1}});
    keep(make, ws_shaped(graph, WS_RESULT, make->dtype, &shape, 1, &call, &(int64_t){0}), a.bound);
}

static void add_operation(maker *make)
{
    value a = recent(make);
    ws_shape shape = ws_shape_of(make->graph, a.id);
    int64_t choice = below(make, 40);
    if (choice < 2 || (!shape.rank && choice >= 16) || most_elements(&shape) < choice - 30) {
        shape = random_shape(make);
        keep(make, input(make, make->dtype, &shape), INPUT_BOUND);
    } else if (choice < 3) {
        add_late_reader(make);
    } else if (choice < 15) {
        add_pointwise(make, a, shape);
    } else if (choice < 16) {
        add_fallible(make, a, shape);
    } else if (choice < 22) {
        add_view(make, a, shape);
    } else if (choice < 25) {
        add_place(make, a, shape);
    } else if (choice < 30) {
        add_reduction(make, a, shape);
    } else if (choice < 35 && shape.rank > 1) {
        add_product(make, a, shape);
    } else {
        add_along_axis(make, a, shape);
    }
}

/* Many inputs are overwritten: by any value, or as an optimizer would. The first may be overlapped instead.
 */
static void add_outputs(maker *make)
{
    ws_graph *graph = make->graph;
    ws_id overwritten = WS_NONE;
    for (int i = 0, count = make->count; i < count; i++) {
        ws_id id = make->values[i].id;
        ws_shape shape = ws_shape_of(graph, id);
        if (i + 2 >= count || !below(make, 8)) {
            ws_layout layout = random_layout(make, &shape);
            ws_output(graph, make->test->slots++, id, WS_FRESH, layout.strides);
        }
        if (ws_op_of(graph, id) != WS_INPUT || id <= overwritten || (i && !id) || below(make, 2)) continue;
        overwritten = id;
        for (int64_t repeats = i ? 1 : 1 + below(make, 2); repeats--;) {
            ws_id stored = of_shape(make, &shape).id;
            trial_output(make->test, below(make, 2) ? stored : ws_binary(graph, WS_SUB, id, stored),
                         i ? id : WS_OVERLAPS);
        }
    }
}

static void make_graph(trial *test, const int64_t *symbols, uint64_t seed, int operations)
{
    *test = (trial){.seed = seed * 0x9E3779B97F4A7C15U, .exact = true};
    maker *make = calloc(1, sizeof *make);
    *make = (maker){test, &test->graph, symbols, .dtype = seed % 4 ? WS_F32 : WS_F64};
    ws_shape shape = random_shape(make);
    keep(make, trial_input(test, make->dtype, &shape), INPUT_BOUND);
    while (operations--)
        add_operation(make);
    add_outputs(make);
    free(make);
}

trial random_graph(uint64_t seed, int operations)
{
    trial test;
    make_graph(&test, NULL, seed, operations);
    return test;
}

void random_sized_graph(sized_trial *sized, uint64_t seed, int operations)
{
    *sized = (sized_trial){0};
    memcpy(sized->sizing.example, greatest_symbols, sizeof greatest_symbols);
    sized_begin(sized);
    make_graph(&sized->test, sized->n, seed, operations);
    sized_end(sized);
}

/* Often 1 or 2, or equal to the one before. */
void random_symbols(trial *test, int64_t symbols[SYMBOLS])
{
    for (int i = 0; i < SYMBOLS; i++) {
        symbols[i] =
            1 + (int64_t)trial_random(test, trial_random(test, 4) ? (uint64_t)greatest_symbols[i] : 2);
        if (i && !trial_random(test, 4)) symbols[i] = ws_min(symbols[i - 1], greatest_symbols[i]);
    }
}

static bool takes_unless_double(const ws_offered_product *product)
{
    return product->dtype != WS_F64;
}

const ws_engine greedy_engine = {.takes = takes_unless_double};

ws_target random_target(trial *test)
{
    ws_target target = {.threads = 1 + (int)trial_random(test, 4)};
    target.cache_bytes = 256 << trial_random(test, 6);
    target.barrier_cost = 60 * (double)trial_random(test, 3);
    target.disabled = trial_random(test, 4) ? 0 : 1U << trial_random(test, WS_FUSION_COUNT);
    target.engine = trial_random(test, 3) ? NULL : &greedy_engine;
    return target;
}
