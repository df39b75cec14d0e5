/* Every operator's first and second derivatives, against finite differences. */
#include <stdio.h>

#include "autograd/formula.h"
#include "derivatives.h"
#include "suite.h"

static ws_id marker(ws_graph *graph, ws_op op, const ws_id *operands, int64_t axes)
{
    ws_shape shape = ws_shape_of(graph, operands[0]);
    return ws_shaped(graph, op, WS_F64, &shape, ws_ops[op].operands, operands, &axes);
}

static void every_formula_parses(void)
{
    for (int op = 0; op < WS_OP_COUNT; op++) {
        int operand = 0;
        bool written = false;
        for (const char *next = ws_ops[op].derivative;; next++) {
            if (*next && *next != ';') {
                written |= *next != ' ';
                continue;
            }
            CU_ASSERT_EQUAL(ws_has_formula((ws_op)op, operand++), written);
            written = false;
            if (!*next) break;
        }
    }
}

static void pointwise_operators(void)
{
    const ws_shape shapes[][2] = {{{2, {2, 3}}, {2, {2, 3}}}, {{3, {2, 1, 3}}, {2, {2, 1}}}, {{0}, {1, {3}}}};
    for (int op = 0; op < WS_OP_COUNT; op++) {
        const ws_op_info *info = &ws_ops[op];
        if (info->kind != WS_KIND_POINTWISE || info->accepts == WS_ACCEPTS_BITS ||
            info->accepts == WS_ACCEPTS_INTEGER || info->gives == WS_GIVES_BOOL)
            continue;
        bool positive = op == WS_SQRT || op == WS_RSQRT || op == WS_LOG || op == WS_LOG1P || op == WS_LOG2 ||
                        op == WS_LOG10 || op == WS_POW || op == WS_DIV || op == WS_RECIPROCAL;
        for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
            sample test = {.seed = i};
            ws_id a = sample_random(&test, &shapes[i][0], positive ? 0.5 : -1.5, 1.5);
            ws_id b = sample_random(&test, &shapes[i][1], positive ? 0.5 : -1.5, 1.5);
            ws_id result = op == WS_WHERE ? ws_where(&test.graph, ws_binary(&test.graph, WS_LT, a, b), a, b)
                                          : ws_pointwise(&test.graph, (ws_op)op, (ws_id[]){a, b, a});
            bool holds = derivatives_hold(&test, result);
            if (!holds) printf("in %s\n", info->name);
            CU_ASSERT(holds);
        }
    }
}

static void reductions(void)
{
    const ws_op ops[] = {WS_SUM, WS_MAX, WS_MIN};
    for (int i = 0; i < 3; i++)
        for (int64_t axes = 1; axes < 8; axes++) {
            sample test = {0};
            ws_id x = sample_random(&test, SIZES(2, 3, 2), -1, 1);
            CU_ASSERT(derivatives_hold(&test, ws_reduce(&test.graph, ops[i], x, axes)));
        }
}

static void softmax_markers(void)
{
    for (int logarithm = 0; logarithm < 2; logarithm++) {
        sample test = {0};
        ws_graph *graph = &test.graph;
        ws_id x = sample_random(&test, SIZES(3, 4), -1, 1), powers = ws_unary(graph, WS_EXP, x);
        ws_id y = ws_binary(graph, WS_DIV, powers, ws_reduce(graph, WS_SUM, powers, 2));
        y = marker(graph, WS_AS_SOFTMAX, (ws_id[]){y, x}, 2);
        if (logarithm) y = marker(graph, WS_AS_LOG_SOFTMAX, (ws_id[]){ws_unary(graph, WS_LOG, y), x, y}, 2);
        CU_ASSERT(derivatives_hold(&test, y));
    }
}

static ws_id mean_of_four(ws_graph *graph, ws_id x)
{
    return ws_binary(graph, WS_DIV, ws_reduce(graph, WS_SUM, x, 2), ws_const(graph, WS_F64, 4));
}

static void normalized_marker(void)
{
    sample test = {0};
    ws_graph *graph = &test.graph;
    ws_id x = sample_random(&test, SIZES(3, 4), -2, 2);
    ws_id centred = ws_binary(graph, WS_SUB, x, mean_of_four(graph, x));
    ws_id variance = mean_of_four(graph, ws_binary(graph, WS_MUL, centred, centred));
    ws_id scale = ws_unary(graph, WS_RSQRT, ws_binary(graph, WS_ADD, variance, ws_const(graph, WS_F64, 0.1)));
    ws_id y =
        marker(graph, WS_AS_NORMALIZED, (ws_id[]){ws_binary(graph, WS_MUL, centred, scale), x, scale}, 2);
    CU_ASSERT(derivatives_hold(&test, y));
}

static void slope_and_gate_markers(void)
{
    sample test = {0};
    ws_graph *graph = &test.graph;
    ws_id x = sample_random(&test, SIZES(6), -1, 1);
    ws_id sine =
        marker(graph, WS_WITH_SLOPE, (ws_id[]){ws_unary(graph, WS_SIN, x), x, ws_unary(graph, WS_COS, x)}, 0);
    ws_id positive = ws_binary(graph, WS_LT, ws_const(graph, WS_F64, 0), x);
    ws_id gated = marker(graph, WS_WITH_GATE, (ws_id[]){ws_unary(graph, WS_RELU, x), x, positive}, 0);
    CU_ASSERT(derivatives_hold(&test, ws_binary(graph, WS_ADD, sine, gated)));
}

static void marker_smaller_than_its_argument(void)
{
    sample test = {0};
    ws_graph *graph = &test.graph;
    ws_id x = sample_random(&test, SIZES(2, 3), -1, 1), powers = ws_unary(graph, WS_EXP, x);
    ws_id total = ws_reduce(graph, WS_SUM, powers, 2);
    CU_ASSERT(derivatives_hold(&test, marker(graph, WS_WITH_SLOPE, (ws_id[]){total, x, powers}, 0)));
}

static int64_t pick(sample *test, int low, int high)
{
    return low + (int64_t)sample_uniform(test, 0, high - low + 1);
}

/* Any strides at all: negative, zero, overlapping. */
static ws_id random_view(sample *test, ws_id x)
{
    for (;;) {
        ws_shape shape = {.rank = (int)pick(test, 0, 3)};
        int64_t strides[WS_MAX_RANK], ends[2] = {0, 0}, limit = ws_elements(&test->graph, x);
        for (int axis = 0; axis < shape.rank; axis++) {
            shape.sizes[axis] = pick(test, 1, 4);
            strides[axis] = pick(test, -4, 6);
            ends[strides[axis] > 0] += (shape.sizes[axis] - 1) * strides[axis];
        }
        if (ends[1] - ends[0] < limit)
            return ws_view(&test->graph, x, &shape, pick(test, (int)-ends[0], (int)(limit - 1 - ends[1])),
                           strides);
    }
}

static ws_id flattened_together(ws_graph *graph, ws_id *parts, int count)
{
    ws_shape whole = {1, {0}};
    for (int i = 0; i < count; i++) {
        whole.sizes[0] += ws_elements(graph, parts[i]);
        parts[i] = ws_reshape(graph, parts[i], SIZES(ws_elements(graph, parts[i])));
    }
    return ws_shaped(graph, WS_CONCAT, WS_F64, &whole, count, parts, &(int64_t){0});
}

static void random_views(void)
{
    for (uint64_t seed = 0; seed < 300; seed++) {
        sample test = {.seed = seed};
        ws_id x = sample_random(&test, seed % 2 ? SIZES(2, 3, 2) : SIZES(3, 4), -1, 1), views[3];
        int count = 1 + (int)(seed % 3);
        for (int i = 0; i < count; i++)
            views[i] = random_view(&test, x);
        CU_ASSERT(derivatives_hold(&test, flattened_together(&test.graph, views, count)));
    }
}

/* Ranges that are disjoint, equal or overlapping, each seen through a permutation. */
static void random_slices(void)
{
    const int orders[][3] = {{0, 1, 2}, {2, 1, 0}, {1, 0, 2}, {1, 2, 0}};
    for (uint64_t seed = 0; seed < 100; seed++) {
        sample test = {.seed = seed};
        ws_id x = sample_random(&test, SIZES(2, 4, 3), -1, 1), views[3];
        int axis = (int)(seed % 3);
        for (int i = 0; i < 3; i++) {
            ws_shape sliced = ws_shape_of(&test.graph, x), shape = sliced;
            int64_t dense[WS_MAX_RANK], strides[WS_MAX_RANK],
                start = pick(&test, 0, (int)sliced.sizes[axis] - 1);
            ws_row_major(&sliced, dense);
            sliced.sizes[axis] = pick(&test, 1, start + 1 < sliced.sizes[axis] ? 2 : 1);
            const int *order = orders[pick(&test, 0, 3)];
            for (int k = 0; k < 3; k++) {
                shape.sizes[k] = sliced.sizes[order[k]];
                strides[k] = dense[order[k]];
            }
            views[i] = ws_view(&test.graph, x, &shape, start * dense[axis], strides);
        }
        CU_ASSERT(derivatives_hold(&test, flattened_together(&test.graph, views, 3)));
    }
}

static void many_overlapping_windows(void)
{
    sample test = {0};
    ws_id x = sample_random(&test, SIZES(2, 7), -1, 1);
    ws_id windows = ws_view(&test.graph, x, SIZES(4, 4, 4, 4), 3, (int64_t[]){1, -1, 1, 1});
    CU_ASSERT(derivatives_hold(&test, windows));
}

static void place(void)
{
    sample test = {0};
    ws_id base = sample_random(&test, SIZES(3, 4), -1, 1), part = sample_random(&test, SIZES(2, 2), -1, 1);
    CU_ASSERT(derivatives_hold(&test, ws_place(&test.graph, base, part, 3, (int64_t[]){-2, 4})));
}

static void concat_with_repeated_and_empty_parts(void)
{
    sample test = {0};
    ws_id a = sample_random(&test, SIZES(2, 2), -1, 1), b = sample_random(&test, SIZES(2, 3), -1, 1);
    ws_id parts[] = {a, sample_random(&test, SIZES(2, 0), -1, 1), b, a};
    CU_ASSERT(derivatives_hold(
        &test, ws_shaped(&test.graph, WS_CONCAT, WS_F64, SIZES(2, 7), 4, parts, &(int64_t){1})));
}

static void cumsum(void)
{
    for (int64_t axis = 0; axis < 2; axis++) {
        sample test = {0};
        ws_id x = sample_random(&test, SIZES(3, 4), -1, 1);
        CU_ASSERT(
            derivatives_hold(&test, ws_shaped(&test.graph, WS_CUMSUM, WS_F64, SIZES(3, 4), 1, &x, &axis)));
    }
}

static ws_id matrices(sample *test, int64_t rows, int64_t columns, bool transposed)
{
    if (!transposed) return sample_random(test, SIZES(2, rows, columns), -1, 1);
    return ws_transpose(&test->graph, sample_random(test, SIZES(2, columns, rows), -1, 1));
}

static void matmul_in_each_orientation(void)
{
    for (int transposed = 0; transposed < 4; transposed++) {
        sample test = {0};
        ws_id left = matrices(&test, 2, 3, transposed & 1), right = matrices(&test, 3, 4, transposed & 2);
        CU_ASSERT(derivatives_hold(&test, ws_matmul(&test.graph, left, right)));
    }
}

static void one_weight_in_many_products(void)
{
    sample test = {0};
    ws_graph *graph = &test.graph;
    ws_id weight = sample_random(&test, SIZES(4, 3), -1, 1), state = sample_random(&test, SIZES(2, 3), -1, 1);
    for (int step = 0; step < 2; step++) {
        ws_id wide = ws_unary(graph, WS_TANH, ws_matmul(graph, state, ws_transpose(graph, weight)));
        state = ws_transpose(graph,
                             ws_matmul(graph, weight, ws_transpose(graph, ws_matmul(graph, wide, weight))));
        state =
            ws_transpose(graph, ws_matmul(graph, ws_transpose(graph, weight), ws_transpose(graph, state)));
    }
    CU_ASSERT(derivatives_hold(&test, state));
}

/* Multiples of `step`, modulo 4, along axis 0. */
static ws_id rows(ws_graph *graph, int64_t count, int step)
{
    ws_id iota = ws_shaped(graph, WS_IOTA, WS_I64, SIZES(count), 0, NULL, NULL);
    ws_id multiples = ws_binary(graph, WS_MUL, iota, ws_const(graph, WS_I64, step));
    return ws_reshape(graph, ws_binary(graph, WS_AND, multiples, ws_const(graph, WS_I64, 3)),
                      SIZES(count, 1));
}

static void gather_twice_with_repeats(void)
{
    sample test = {0};
    ws_graph *graph = &test.graph;
    ws_id x = sample_random(&test, SIZES(4, 2), -1, 1);
    ws_id first = ws_gather(graph, x, rows(graph, 5, 2), 0),
          second = ws_gather(graph, x, rows(graph, 5, 3), 0);
    CU_ASSERT(derivatives_hold(&test, ws_binary(graph, WS_MUL, first, second)));
}

static void scatters(void)
{
    for (int adds = 0; adds < 2; adds++) {
        sample test = {0};
        ws_id base = sample_random(&test, SIZES(4, 2), -1, 1),
              source = sample_random(&test, SIZES(3, 2), -1, 1);
        ws_id index = rows(&test.graph, 3, adds ? 2 : 3);
        ws_id result = ws_scatter(&test.graph, adds ? WS_SCATTER_ADD : WS_SCATTER, base, index, source, 0);
        CU_ASSERT(derivatives_hold(&test, result));
    }
}

WS_SUITE("derivatives", WS_TEST(every_formula_parses), WS_TEST(pointwise_operators), WS_TEST(reductions),
         WS_TEST(softmax_markers), WS_TEST(normalized_marker), WS_TEST(slope_and_gate_markers),
         WS_TEST(marker_smaller_than_its_argument), WS_TEST(random_views), WS_TEST(random_slices),
         WS_TEST(many_overlapping_windows), WS_TEST(place), WS_TEST(concat_with_repeated_and_empty_parts),
         WS_TEST(cumsum), WS_TEST(one_weight_in_many_products), WS_TEST(matmul_in_each_orientation),
         WS_TEST(gather_twice_with_repeats), WS_TEST(scatters))
