/* What ws_differentiate promises beyond the value of each derivative. */
#include "autograd/autograd.h"
#include "sample.h"
#include "suite.h"

/* Of the sum of `output`. */
static ws_id gradient_of(ws_graph *graph, ws_id output, ws_id input)
{
    ws_id one = ws_const(graph, WS_F64, 1), gradient = 0;
    CU_ASSERT_EQUAL_FATAL(ws_differentiate(graph, 1, &output, &one, 1, &input, &gradient, NULL), WS_OK);
    return gradient;
}

static int count_since(const ws_graph *graph, ws_id start, ws_op op)
{
    int count = 0;
    for (ws_id id = start; id < ws_count(graph); id++)
        count += ws_op_of(graph, id) == op;
    return count;
}

static void outputs_may_repeat_be_absent_or_be_inputs(void)
{
    sample test = {0};
    ws_graph *graph = &test.graph;
    ws_id x = sample_given(&test, SIZES(2), (double[]){3, 5}), square = ws_binary(graph, WS_MUL, x, x);
    ws_id cube = ws_binary(graph, WS_MUL, square, x), one = ws_const(graph, WS_F32, 1), gradients[4];
    CU_ASSERT_EQUAL(ws_differentiate(graph, 4, (ws_id[]){square, x, cube, square},
                                     (ws_id[]){one, one, WS_NONE, x}, 4, (ws_id[]){x, square, cube, x},
                                     gradients, NULL),
                    WS_OK);
    CU_ASSERT(sample_near(&test, gradients[0], (double[]){25, 61}, 0));
    CU_ASSERT(sample_near(&test, gradients[1], (double[]){4, 6}, 0));
    CU_ASSERT_EQUAL(gradients[2], WS_NONE);
    CU_ASSERT_EQUAL(gradients[3], gradients[0]);
    ws_graph_free(graph);
}

static void a_missing_gradient_differs_from_zeros(void)
{
    sample test = {0};
    ws_graph *graph = &test.graph;
    ws_id x = sample_random(&test, SIZES(2), -1, 1), whole = ws_cast(graph, x, WS_I64);
    ws_id detached = ws_shaped(graph, WS_DETACH, WS_F64, SIZES(2), 1, &x, &(int64_t){0});
    CU_ASSERT_EQUAL(gradient_of(graph, detached, x), WS_NONE);
    CU_ASSERT_EQUAL(gradient_of(graph, ws_cast(graph, whole, WS_F64), x), WS_NONE);
    CU_ASSERT_EQUAL(gradient_of(graph, ws_cast(graph, whole, WS_F64), whole), WS_NONE);
    CU_ASSERT(sample_near(&test, gradient_of(graph, ws_unary(graph, WS_FLOOR, x), x), (double[]){0, 0}, 0));
    CU_ASSERT(sample_near(&test, gradient_of(graph, ws_slice(graph, x, 0, 0, 0, 1), x), (double[]){0, 0}, 0));
    ws_graph_free(graph);
}

static void ties_are_shared_as_in_eager(void)
{
    sample test = {0};
    ws_graph *graph = &test.graph;
    ws_id x = sample_given(&test, SIZES(3), (double[]){0, -1, 0}), zero = ws_const(graph, WS_F64, 0);
    CU_ASSERT(
        sample_near(&test, gradient_of(graph, ws_reduce(graph, WS_MAX, x, 1), x), (double[]){.5, 0, .5}, 0));
    CU_ASSERT(sample_near(&test, gradient_of(graph, ws_binary(graph, WS_MINIMUM, x, zero), x),
                          (double[]){.5, 1, .5}, 0));
    CU_ASSERT(sample_near(&test, gradient_of(graph, ws_unary(graph, WS_RELU, x), x), (double[]){0, 0, 0}, 0));
    CU_ASSERT(sample_near(&test, gradient_of(graph, ws_unary(graph, WS_ABS, x), x), (double[]){0, -1, 0}, 0));
    ws_graph_free(graph);
}

/* Counting in bf16 would stop at 256. */
static void halves_are_summed_as_f32(void)
{
    sample test = {0};
    ws_graph *graph = &test.graph;
    ws_id half = ws_cast(graph, sample_random(&test, SIZES(1), -1, 1), WS_BF16);
    ws_id zeros = ws_full(graph, WS_I64, SIZES(320), 0);
    ws_id parts[] = {ws_expand(graph, half, SIZES(320)), ws_gather(graph, half, zeros, 0)};
    ws_id gradient =
        gradient_of(graph, ws_shaped(graph, WS_CONCAT, WS_BF16, SIZES(640), 2, parts, &(int64_t){0}), half);
    CU_ASSERT_EQUAL(ws_dtype_of(graph, gradient), WS_BF16);
    CU_ASSERT(sample_near(&test, gradient, (double[]){640}, 0));
    ws_graph_free(graph);
}

static void only_a_delegate_on_the_path_is_unsupported(void)
{
    ws_graph graph = {0};
    ws_id x = ws_input(&graph, 0, WS_F32, SIZES(2), NULL),
          other = ws_input(&graph, 1, WS_F32, SIZES(2), NULL);
    ws_id call = ws_append(&graph, &(ws_spec){WS_DELEGATE, WS_BOOL, 0, 1, 2, NULL, &x, (int64_t[]){0, 1}});
    ws_id result = ws_shaped(&graph, WS_RESULT, WS_F32, SIZES(2), 1, &call, &(int64_t){0});
    ws_id product = ws_binary(&graph, WS_MUL, result, other), gradient = 0;
    CU_ASSERT_NOT_EQUAL(gradient_of(&graph, product, other), WS_NONE);
    CU_ASSERT_NOT_EQUAL(gradient_of(&graph, product, result), WS_NONE);
    CU_ASSERT_EQUAL(ws_differentiate(&graph, 1, &product, &other, 1, &x, &gradient, NULL), WS_UNSUPPORTED);
    ws_graph_free(&graph);
}

static void bad_arguments_are_refused(void)
{
    ws_graph graph = {0};
    ws_id x = ws_input(&graph, 0, WS_F32, SIZES(2), NULL),
          wrong = ws_input(&graph, 1, WS_F32, SIZES(3), NULL);
    ws_id missing = 7, gradient = 0;
    CU_ASSERT_EQUAL(ws_differentiate(&graph, 1, &x, &wrong, 1, &x, &gradient, NULL), WS_INVALID);
    CU_ASSERT_EQUAL(ws_differentiate(&graph, 1, &missing, &x, 1, &x, &gradient, NULL), WS_INVALID);
    CU_ASSERT_EQUAL(ws_differentiate(&graph, 1, &x, &x, 1, &missing, &gradient, NULL), WS_INVALID);
    ws_graph_free(&graph);
}

static void a_permutation_costs_one_view(void)
{
    ws_graph graph = {0};
    ws_id x = ws_input(&graph, 0, WS_F32, SIZES(2, 3, 1, 4), NULL),
          y = ws_permute(&graph, x, (int[]){3, 0, 2, 1});
    ws_id gradient = 0, start = ws_count(&graph);
    CU_ASSERT_EQUAL(ws_differentiate(&graph, 1, &y, &y, 1, &x, &gradient, NULL), WS_OK);
    CU_ASSERT(gradient == start && ws_op_of(&graph, gradient) == WS_VIEW);
    ws_graph_free(&graph);
}

static void slices_of_a_long_sequence_join_in_one_concat(void)
{
    enum { STEPS = 30000 };
    ws_graph graph = {0};
    ws_id x = ws_input(&graph, 0, WS_F32, SIZES(2, STEPS, 3), NULL), state = ws_const(&graph, WS_F32, 0);
    for (int step = 0; step < STEPS; step++)
        state =
            ws_unary(&graph, WS_TANH, ws_binary(&graph, WS_ADD, state, ws_slice(&graph, x, 1, step, 1, 1)));
    ws_id start = ws_count(&graph), gradient = gradient_of(&graph, state, x);
    CU_ASSERT_EQUAL(ws_op_of(&graph, gradient), WS_CONCAT);
    CU_ASSERT_EQUAL(count_since(&graph, start, WS_PLACE), 0);
    CU_ASSERT(ws_count(&graph) < 3 * start);
    CU_ASSERT_EQUAL(ws_verify(&graph, NULL), WS_OK);
    ws_graph_free(&graph);
}

static void sliding_windows_need_no_scatter(void)
{
    ws_graph graph = {0};
    ws_id x = ws_input(&graph, 0, WS_F32, SIZES(2, 8, 8), NULL);
    ws_id windows = ws_view(&graph, x, SIZES(2, 6, 6, 3, 3), 0, (int64_t[]){64, 8, 1, 8, 1});
    gradient_of(&graph, windows, x);
    CU_ASSERT_EQUAL(count_since(&graph, 0, WS_PLACE), 9);
    CU_ASSERT_EQUAL(count_since(&graph, 0, WS_SCATTER_ADD), 0);
    ws_graph_free(&graph);
}

static void unwanted_gradients_are_not_built(void)
{
    ws_graph graph = {0};
    ws_id x = ws_input(&graph, 0, WS_F32, SIZES(2, 3), NULL),
          weight = ws_input(&graph, 1, WS_F32, SIZES(3, 4), NULL);
    gradient_of(&graph, ws_matmul(&graph, x, weight), weight);
    CU_ASSERT_EQUAL(count_since(&graph, 0, WS_MATMUL), 2);
    ws_graph_free(&graph);
}

static void a_recurrent_weight_gets_one_product(void)
{
    ws_graph graph = {0};
    ws_id state = ws_input(&graph, 0, WS_F32, SIZES(2, 8), NULL),
          weight = ws_input(&graph, 1, WS_F32, SIZES(8, 8), NULL);
    ws_id transposed = WS_NONE;
    for (int step = 0; step < 10; step++) {
        transposed = ws_transpose(&graph, weight);
        state = ws_matmul(&graph, state, transposed);
    }
    ws_id start = ws_count(&graph), gradients[2];
    CU_ASSERT_EQUAL(ws_op_of(&graph, gradient_of(&graph, state, weight)), WS_MATMUL);
    CU_ASSERT_EQUAL(count_since(&graph, start, WS_MATMUL), 9 + 1);
    CU_ASSERT_EQUAL(
        ws_differentiate(&graph, 1, &state, &state, 2, (ws_id[]){weight, transposed}, gradients, NULL),
        WS_OK);
    CU_ASSERT_NOT_EQUAL(gradients[1], WS_NONE);
    ws_graph_free(&graph);
}

WS_SUITE("autograd", WS_TEST(outputs_may_repeat_be_absent_or_be_inputs),
         WS_TEST(a_missing_gradient_differs_from_zeros), WS_TEST(ties_are_shared_as_in_eager),
         WS_TEST(halves_are_summed_as_f32), WS_TEST(only_a_delegate_on_the_path_is_unsupported),
         WS_TEST(bad_arguments_are_refused), WS_TEST(a_recurrent_weight_gets_one_product),
         WS_TEST(a_permutation_costs_one_view), WS_TEST(slices_of_a_long_sequence_join_in_one_concat),
         WS_TEST(sliding_windows_need_no_scatter), WS_TEST(unwanted_gradients_are_not_built))
