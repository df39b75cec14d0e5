/* Generated CUDA against the reference. WHOLESTEP_CUDA_GRAPHS says how many random graphs to try. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "gpu_trial.h"
#include "ir/build.h"
#include "random_graph.h"
#include "suite.h"

static void check_and_free(gpu_trial *gpu)
{
    gpu_trial_check(gpu);
    gpu_trial_free(gpu);
}

static ws_id scan(ws_graph *graph, ws_op op, ws_id x, int64_t axis)
{
    ws_shape shape = ws_shape_of(graph, x);
    if (op == WS_ARGMAX) shape.sizes[axis] = 1;
    return ws_shaped(graph, op, op == WS_ARGMAX ? WS_I64 : ws_dtype_of(graph, x), &shape, 1, &x, &axis);
}

static void computes_every_operator_in_every_dtype(void)
{
    gpu_trial gpu = {.test.seed = 1};
    trial *test = &gpu.test;
    ws_graph *graph = &test->graph;
    ws_id mask = trial_input(test, WS_BOOL, SHAPE(57));
    for (ws_dtype dtype = 0; dtype < WS_DTYPE_COUNT; dtype++) {
        ws_id a = trial_input(test, dtype, SHAPE(57)), b = trial_input(test, dtype, SHAPE(57));
        for (ws_op op = 0; ws_ops[op].kind == WS_KIND_POINTWISE; op++)
            if (ws_is_accepted(ws_ops[op].accepts, dtype))
                trial_output(test, ws_pointwise(graph, op, (ws_id[]){op == WS_WHERE ? mask : a, b, a}),
                             WS_FRESH);
        for (ws_dtype to = 0; to < WS_DTYPE_COUNT; to++) {
            trial_output(test, ws_cast(graph, a, to), WS_FRESH);
            if (ws_dtypes[to].bytes == ws_dtypes[dtype].bytes)
                trial_output(test, ws_bitcast(graph, a, to), WS_FRESH);
        }
        trial_output(test, ws_const(graph, dtype, dtype == WS_BOOL ? 1 : 2.75), WS_FRESH);
    }
    check_and_free(&gpu);
}

static void reduces_and_indexes_every_dtype(void)
{
    gpu_trial gpu = {.test = {.seed = 2, .exact = true}};
    trial *test = &gpu.test;
    ws_graph *graph = &test->graph;
    ws_id index = trial_input(test, WS_I64, SHAPE(20, 1));
    for (ws_dtype dtype = 0; dtype < WS_DTYPE_COUNT; dtype++) {
        ws_id a = trial_input(test, dtype, SHAPE(20, 36)), rows = ws_gather(graph, a, index, 0);
        trial_output(test,
                     ws_is_accepted(ws_ops[WS_ADD].accepts, dtype)
                         ? ws_scatter(graph, WS_SCATTER_ADD, a, index, rows, 0)
                         : rows,
                     WS_FRESH);
        if (!ws_is_accepted(ws_ops[WS_ADD].accepts, dtype)) continue;
        for (ws_op op = WS_SUM; op <= WS_MIN; op++)
            trial_output(test, ws_reduce(graph, op, a, 1 + dtype % 2), WS_FRESH);
        trial_output(test, scan(graph, WS_ARGMAX, a, dtype % 2), WS_FRESH);
        trial_output(test, scan(graph, WS_CUMSUM, a, dtype % 2), WS_FRESH);
    }
    check_and_free(&gpu);
}

static void keeps_special_values(void)
{
    gpu_trial gpu = {.test = {.seed = 3, .exact = true}};
    trial *test = &gpu.test;
    ws_graph *graph = &test->graph;
    ws_id x = trial_input(test, WS_F32, SHAPE(40, 5));
    ws_id special = ws_binary(graph, WS_DIV, x, ws_unary(graph, WS_RELU, x)); /* 1, NaN or minus infinity */
    for (int64_t axis = 0; axis < 2; axis++) {
        for (ws_op op = WS_SUM; op <= WS_MIN; op++)
            trial_output(test, ws_reduce(graph, op, special, 1 << axis), WS_FRESH);
        trial_output(test, scan(graph, WS_ARGMAX, special, axis), WS_FRESH);
    }
    const double constants[] = {-0.0, INFINITY, NAN, 0x1p-1074, 0.1, 3e-5, 1.3e4, 7e6};
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++) {
        ws_id value =
            ws_binary(graph, WS_DIV, ws_cast(graph, x, WS_F64), ws_const(graph, WS_F64, constants[i]));
        trial_output(test, value, WS_FRESH);
        for (ws_dtype half = WS_F16; half <= WS_BF16; half++)
            trial_output(test, ws_cast(graph, ws_cast(graph, value, half), WS_F32), WS_FRESH);
    }
    check_and_free(&gpu);
}

static void reduces_along_rows_and_columns_of_many_sizes(void)
{
    gpu_trial gpu = {.test = {.seed = 4, .exact = true}};
    trial *test = &gpu.test;
    static const int64_t shapes[][3] = {
        {1, 1, 131072}, {3, 1, 5003}, {700, 1, 3}, {2048, 1, 40}, {32, 6, 400}};
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        ws_id x = trial_input(test, WS_F32, SHAPE(shapes[i][0], shapes[i][1], shapes[i][2]));
        trial_output(test, ws_reduce(&test->graph, WS_SUM, x, 4), WS_FRESH);
        trial_output(test, ws_reduce(&test->graph, WS_SUM, x, i < 4 ? 1 : 5), WS_FRESH);
        if (i == 1) trial_output(test, scan(&test->graph, WS_ARGMAX, x, 2), WS_FRESH);
        if (i == 1) trial_output(test, scan(&test->graph, WS_CUMSUM, x, 2), WS_FRESH);
    }
    const ws_gpu_report *report = gpu_trial_check(&gpu);
    CU_ASSERT_EQUAL(report->kernels, 2); /* all at once, and then the totals of those that were split */
    CU_ASSERT_PTR_NOT_NULL(strstr(report->source, "= ws_load_pack<4>(p0"));
    gpu_trial_free(&gpu);
}

static void takes_a_softmax_in_one_kernel(void)
{
    gpu_trial gpu = {.test.seed = 5};
    ws_graph *graph = &gpu.test.graph;
    ws_id x = trial_input(&gpu.test, WS_F32, SHAPE(301, 200));
    ws_id e = ws_unary(graph, WS_EXP, ws_binary(graph, WS_SUB, x, ws_reduce(graph, WS_MAX, x, 2)));
    trial_output(&gpu.test, ws_binary(graph, WS_DIV, e, ws_reduce(graph, WS_SUM, e, 2)), x);
    CU_ASSERT_EQUAL(gpu_trial_check(&gpu)->kernels, 1);
    gpu_trial_free(&gpu);
}

/* It compiles, though no test has the memory to run it. */
static void counts_past_32_bits(void)
{
    gpu_trial gpu = {0};
    ws_id x = trial_input(&gpu.test, WS_F32, SHAPE(1 << 17, 1 << 16));
    trial_output(&gpu.test, ws_reduce(&gpu.test.graph, WS_SUM, x, 1), WS_FRESH);
    trial_output(&gpu.test, ws_unary(&gpu.test.graph, WS_NEG, x), WS_FRESH);
    CU_ASSERT_PTR_NULL(strstr(gpu_trial_compile(&gpu)->source, "const int i0"));
    gpu_trial_free(&gpu);
}

static void runs_random_graphs(void)
{
    const char *wanted = getenv("WHOLESTEP_CUDA_GRAPHS");
    for (uint64_t seed = 0; seed < (wanted ? strtoull(wanted, NULL, 10) : 4); seed++) {
        gpu_trial gpu = {.test = random_graph(seed, 30),
                         .settings = {.deterministic = true, .blocking_checks = true},
                         .restless = seed % 2,
                         .misaligned = seed % 5 == 2};
        gpu_trial_compile(&gpu);
        for (int run = 0; run < 6; run++) {
            bool agrees = gpu_trial_agrees(&gpu);
            if (!agrees) printf("seed %lu, run %d\n", (unsigned long)seed, run);
            CU_ASSERT_FATAL(agrees);
        }
        gpu_trial_free(&gpu);
    }
}

static void runs_random_graphs_whose_sizes_vary(void)
{
    const char *wanted = getenv("WHOLESTEP_CUDA_GRAPHS");
    for (uint64_t seed = 0; seed < (wanted ? strtoull(wanted, NULL, 10) : 3); seed++) {
        sized_trial sized;
        random_sized_graph(&sized, seed, 30);
        gpu_trial gpu = {
            .test = sized.test,
            .settings = {.deterministic = true, .blocking_checks = true, .sizing = &sized.sizing},
            .restless = true,
            .misaligned = seed % 5 == 2};
        const ws_gpu_report *report = gpu_trial_compile(&gpu);
        for (int run = 0; run < 8; run++) {
            int64_t symbols[SYMBOLS];
            random_symbols(&sized.test, symbols);
            sized_move(&sized, symbols);
            bool agrees = ws_gpu_fits(gpu.program, symbols) && gpu_trial_agrees(&gpu);
            if (!agrees) printf("seed %lu, run %d\n", (unsigned long)seed, run);
            CU_ASSERT_FATAL(agrees);
        }
        CU_ASSERT_EQUAL(report->captures, 0);
        gpu_trial_free(&gpu);
        sized.test.graph = (ws_graph){0};
        sized_free(&sized);
    }
}

WS_SUITE("CUDA kernels", WS_TEST(computes_every_operator_in_every_dtype),
         WS_TEST(reduces_and_indexes_every_dtype), WS_TEST(keeps_special_values),
         WS_TEST(reduces_along_rows_and_columns_of_many_sizes), WS_TEST(takes_a_softmax_in_one_kernel),
         WS_TEST(counts_past_32_bits), WS_TEST(runs_random_graphs),
         WS_TEST(runs_random_graphs_whose_sizes_vary))
