/* Generated code against the reference. */
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "ir/build.h"
#include "random_graph.h"
#include "suite.h"

static ws_target host(void)
{
    ws_target target;
    CU_ASSERT_EQUAL(ws_host_target(&target, NULL), WS_OK);
    return target;
}

static void check_and_free(trial *test, ws_target target)
{
    ws_program_free(trial_compile(test, &target));
    ws_graph_free(&test->graph);
}

static void computes_every_operator_in_every_dtype(void)
{
    trial test = {.seed = 1};
    ws_graph *graph = &test.graph;
    for (ws_dtype dtype = 0; dtype < WS_DTYPE_COUNT; dtype++) {
        ws_id a = trial_input(&test, dtype, SHAPE(3, 19)), b = trial_input(&test, dtype, SHAPE(3, 19));
        ws_id mask = trial_input(&test, WS_BOOL, SHAPE(3, 19));
        for (ws_op op = 0; ws_ops[op].kind == WS_KIND_POINTWISE; op++)
            if (ws_is_accepted(ws_ops[op].accepts, dtype))
                trial_output(&test, ws_pointwise(graph, op, (ws_id[]){op == WS_WHERE ? mask : a, b, a}),
                             WS_FRESH);
        for (ws_dtype to = 0; to < WS_DTYPE_COUNT; to++) {
            trial_output(&test, ws_cast(graph, a, to), WS_FRESH);
            if (ws_dtypes[to].bytes == ws_dtypes[dtype].bytes)
                trial_output(&test, ws_bitcast(graph, a, to), WS_FRESH);
        }
        trial_output(&test, ws_transpose(graph, b), WS_FRESH);
        trial_output(&test, ws_const(graph, dtype, dtype == WS_BOOL ? 1 : 2.75), WS_FRESH);
    }
    check_and_free(&test, host());
}

static void reduces_and_indexes_every_dtype(void)
{
    trial test = {.seed = 2, .exact = true};
    ws_graph *graph = &test.graph;
    ws_id index = trial_input(&test, WS_I64, SHAPE(3, 1));
    for (ws_dtype dtype = 0; dtype < WS_DTYPE_COUNT; dtype++) {
        ws_id a = trial_input(&test, dtype, SHAPE(3, 19));
        trial_output(&test, ws_scatter(graph, WS_SCATTER, a, index, ws_gather(graph, a, index, 0), 0),
                     WS_FRESH);
        if (!ws_is_accepted(ws_ops[WS_ADD].accepts, dtype)) continue;
        for (ws_op op = WS_SUM; op <= WS_MIN; op++)
            trial_output(&test, ws_reduce(graph, op, a, 1 + dtype % 2), WS_FRESH);
        trial_output(&test, ws_shaped(graph, WS_ARGMAX, WS_I64, SHAPE(3, 1), 1, &a, &(int64_t){1}), WS_FRESH);
        trial_output(&test, ws_shaped(graph, WS_CUMSUM, dtype, SHAPE(3, 19), 1, &a, &(int64_t){1}), WS_FRESH);
    }
    check_and_free(&test, host());
}

static void keeps_special_values(void)
{
    trial test = {.seed = 3, .exact = true};
    ws_graph *graph = &test.graph;
    ws_id x = trial_input(&test, WS_F32, SHAPE(40, 5));
    ws_id special = ws_binary(graph, WS_DIV, x, ws_unary(graph, WS_RELU, x)); /* 1, NaN or minus infinity */
    for (int64_t axes = 1; axes < 3; axes++)
        for (ws_op op = WS_SUM; op <= WS_MIN; op++)
            trial_output(&test, ws_reduce(graph, op, special, axes), WS_FRESH);
    trial_output(&test, ws_shaped(graph, WS_ARGMAX, WS_I64, SHAPE(40, 1), 1, &special, &(int64_t){1}),
                 WS_FRESH);
    const double constants[] = {-0.0, INFINITY, -INFINITY, NAN, 0x1p-1074, 1e300, 0.1};
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++)
        trial_output(
            &test, ws_binary(graph, WS_DIV, ws_cast(graph, x, WS_F64), ws_const(graph, WS_F64, constants[i])),
            WS_FRESH);
    check_and_free(&test, host());
}

static void sums_long_runs_accurately(void)
{
    trial test = {.seed = 4};
    ws_graph *graph = &test.graph;
    ws_id x = ws_binary(graph, WS_ADD, trial_input(&test, WS_F32, SHAPE(20001, 1)),
                        ws_full(graph, WS_F32, SHAPE(1, 20), 0.1));
    ws_id y = ws_binary(graph, WS_MUL, x, trial_input(&test, WS_F32, SHAPE(20)));
    trial_output(&test, ws_reduce(graph, WS_SUM, y, 1), WS_FRESH);
    trial_output(&test, ws_reduce(graph, WS_SUM, ws_unary(graph, WS_SQRT, y), 3), WS_FRESH);
    ws_id short_rows = ws_slice(graph, trial_input(&test, WS_F32, SHAPE(2000, 13)), 1, 0, 12, 1);
    trial_output(&test, ws_reduce(graph, WS_SUM, short_rows, 3), WS_FRESH);
    check_and_free(&test, host());
}

static void reduces_long_rows_and_wide_columns(void)
{
    trial test = {.seed = 7, .exact = true};
    ws_graph *graph = &test.graph;
    for (ws_dtype dtype = WS_F32; dtype <= WS_F64; dtype++) {
        ws_id x = trial_input(&test, dtype, SHAPE(7, 301)), y = trial_input(&test, dtype, SHAPE(2, 9001));
        x = ws_binary(graph, WS_MUL, x,
                      ws_cast(graph, ws_shaped(graph, WS_IOTA, WS_I64, SHAPE(301), 0, NULL, NULL), dtype));
        for (ws_op op = WS_SUM; op <= WS_MIN; op++)
            trial_output(&test, ws_reduce(graph, op, x, 1 + op % 2), WS_FRESH);
        trial_output(&test, ws_reduce(graph, WS_SUM, y, 2), WS_FRESH);
        trial_output(&test, ws_reduce(graph, WS_MAX, trial_input(&test, dtype, SHAPE(3, 259)), 2), WS_FRESH);
    }
    check_and_free(&test, host());
}

/* Some indices are out of range, and there are more than one list holds. */
static void scatters_into_tiles(void)
{
    trial test = {.seed = 8, .exact = true};
    ws_graph *graph = &test.graph;
    ws_id place =
        ws_reshape(graph, ws_shaped(graph, WS_IOTA, WS_I64, SHAPE(1100), 0, NULL, NULL), SHAPE(1100, 1));
    ws_id index = ws_binary(graph, WS_MUL, place, trial_input(&test, WS_I64, SHAPE(1100, 1)));
    for (ws_op op = WS_SCATTER; op <= WS_SCATTER_ADD; op++) {
        ws_id rows = trial_input(&test, WS_F32, SHAPE(1100, 12)),
              zeros = ws_full(graph, WS_F32, SHAPE(3001, 12), 0);
        trial_output(&test, ws_unary(graph, WS_ABS, ws_scatter(graph, op, zeros, index, rows, 0)), WS_FRESH);
    }
    ws_program *program =
        trial_compile(&test, &(ws_target){.threads = 2, .cache_bytes = 16384, .barrier_cost = 100});
    CU_ASSERT_PTR_NOT_NULL(strstr(ws_program_source(program), "listed["));
    ws_program_free(program);
    ws_graph_free(graph);
}

static void runs_random_graphs(void)
{
    for (uint64_t seed = 0; seed < 6; seed++) {
        trial test = random_graph(seed, 30);
        check_and_free(&test, random_target(&test));
    }
}

static trial doubling(int64_t size)
{
    trial test = {.seed = 5};
    ws_id x = trial_input(&test, WS_F32, SHAPE(size));
    ws_id total = ws_reduce(&test.graph, WS_SUM, x, 1);
    trial_output(&test, ws_binary(&test.graph, WS_ADD, x, total), WS_FRESH);
    return test;
}

enum { LENGTH = 1 << 18 };

static void *run_repeatedly(void *program)
{
    float *x = malloc(LENGTH * sizeof *x), *y = malloc(LENGTH * sizeof *y);
    bool right = true;
    for (int round = 0; round < 8; round++) {
        for (int i = 0; i < LENGTH; i++)
            x[i] = (float)round;
        ws_bindings bindings = {.buffers = (void *[]){x, y}, .threads = 1 + round % 3};
        right &= ws_program_run(program, &bindings) == WS_OK && y[LENGTH - 1] == (float)round * (LENGTH + 1);
    }
    free(x);
    free(y);
    return right ? program : NULL;
}

static void runs_on_several_threads_at_once(void)
{
    trial test = doubling(LENGTH);
    ws_program *program = NULL;
    ws_target target = host();
    CU_ASSERT_EQUAL_FATAL(ws_program_compile_for(&test.graph, NULL, &target, &program, NULL), WS_OK);
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, run_repeatedly, program);
    for (int i = 0; i < 3; i++) {
        void *result = NULL;
        pthread_join(threads[i], &result);
        CU_ASSERT_PTR_NOT_NULL(result);
    }
    ws_program_free(program);
    ws_graph_free(&test.graph);
}

static void refuses_a_bad_graph_and_an_unknown_fusion(void)
{
    trial test = doubling(4);
    ws_program *program = NULL;
    ws_error error = {""};
    setenv("WHOLESTEP_DISABLE_FUSIONS", "loops,lops", 1);
    ws_target target;
    CU_ASSERT_EQUAL(ws_host_target(&target, &error), WS_INVALID);
    CU_ASSERT_PTR_NOT_NULL(strstr(error.message, "\"lops\""));
    unsetenv("WHOLESTEP_DISABLE_FUSIONS");
    ws_binary(&test.graph, WS_ADD, 0, trial_input(&test, WS_F64, SHAPE(4)));
    CU_ASSERT_EQUAL(ws_program_compile_for(&test.graph, NULL, &target, &program, &error), WS_INVALID);
    CU_ASSERT_PTR_NULL(program);
    ws_graph_free(&test.graph);
}

/* Each operator is alone in its program, so a wrong `needs` in its row cannot hide behind another's. */
static void pastes_only_the_parts_of_the_prelude_in_use(void)
{
    ws_target target = host();
    for (ws_op op = 0; ws_ops[op].kind == WS_KIND_POINTWISE; op++) {
        if (ws_ops[op].accepts != WS_ACCEPTS_FLOAT) continue;
        trial test = {.seed = 1};
        ws_id x = trial_input(&test, WS_F32, SHAPE(19));
        trial_output(&test, ws_pointwise(&test.graph, op, (ws_id[]){x, x, x}), WS_FRESH);
        ws_program *program = trial_compile(&test, &target);
        const char *source = ws_program_source(program);
        CU_ASSERT_PTR_NULL(strstr(source, "WS_PRELUDE_NARROW_H"));
        CU_ASSERT_EQUAL(!strstr(source, "WS_PRELUDE_ELEMENTARY_H"), !ws_ops[op].needs);
        ws_program_free(program);
        ws_graph_free(&test.graph);
    }
}

/* Each loop has a constant of its own, and so a function. */
static void builds_a_long_program_in_parts(void)
{
    trial test = {.seed = 6};
    for (int i = 0; i < 40; i++)
        trial_output(&test,
                     ws_binary(&test.graph, WS_ADD, trial_input(&test, WS_F32, SHAPE(16)),
                               ws_const(&test.graph, WS_F32, i + 1)),
                     WS_FRESH);
    ws_target target = host();
    ws_program *program = trial_compile(&test, &target);
    CU_ASSERT_PTR_NOT_NULL(strstr(ws_program_source(program), "#if WS_IN_PART(39)"));
    ws_program_free(program);
    ws_graph_free(&test.graph);
}

static void runs_an_empty_graph(void)
{
    check_and_free(&(trial){0}, host());
}

WS_SUITE("program", WS_TEST(computes_every_operator_in_every_dtype), WS_TEST(reduces_and_indexes_every_dtype),
         WS_TEST(keeps_special_values), WS_TEST(sums_long_runs_accurately),
         WS_TEST(reduces_long_rows_and_wide_columns), WS_TEST(scatters_into_tiles),
         WS_TEST(runs_random_graphs), WS_TEST(runs_on_several_threads_at_once),
         WS_TEST(refuses_a_bad_graph_and_an_unknown_fusion),
         WS_TEST(pastes_only_the_parts_of_the_prelude_in_use), WS_TEST(builds_a_long_program_in_parts),
         WS_TEST(runs_an_empty_graph))
