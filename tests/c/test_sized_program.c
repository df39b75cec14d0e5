/* Generated code for sizes that vary, against the reference. */
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "ir/build.h"
#include "kernels/cpu/onednn.h"
#include "random_graph.h"
#include "random_layer.h"
#include "suite.h"

static const ws_target small_machine = {.threads = 2, .cache_bytes = 16384, .barrier_cost = 100};

#define CHECK_AT(sized, target, ...) \
    check_at(sized, target, (const int64_t[][SYMBOLS]){__VA_ARGS__}, \
             sizeof((int64_t[][SYMBOLS]){__VA_ARGS__}) / sizeof AT(0))

/* Ends the trial, compiles it once, runs it at each of the symbols and frees it. */
static void check_at(sized_trial *sized, const ws_target *target, const int64_t (*symbols)[SYMBOLS],
                     size_t count)
{
    sized_end(sized);
    ws_program *program = sized_compile(sized, target);
    for (size_t i = 0; i < count; i++)
        CU_ASSERT(sized_agrees(sized, program, symbols[i], 1 + (int)(i % 3)));
    ws_program_free(program);
    sized_free(sized);
}

static void check_at_random_symbols(sized_trial *sized)
{
    const ws_target target = random_target(&sized->test);
    int64_t symbols[SYMBOLS];
    random_symbols(&sized->test, symbols);
    sized_move(sized, symbols);
    ws_program *program = sized_compile(sized, &target);
    for (int round = 0; round < 10; round++) {
        random_symbols(&sized->test, symbols);
        CU_ASSERT(sized_agrees(sized, program, symbols, 1 + round % 2));
    }
    ws_program_free(program);
    sized_free(sized);
}

static void runs_random_graphs(void)
{
    for (uint64_t seed = 0; seed < 4; seed++) {
        sized_trial sized;
        random_sized_graph(&sized, seed, 30);
        check_at_random_symbols(&sized);
    }
}

static ws_id matrix(trial *test, ws_dtype dtype, int64_t rows, int64_t columns, bool transposed)
{
    if (!transposed) return trial_input(test, dtype, SHAPE(rows, columns));
    return ws_transpose(&test->graph, trial_input(test, dtype, SHAPE(columns, rows)));
}

/* Wide ones take outer products, and narrow ones dot products. */
static void multiplies_with_any_size_varying(void)
{
    sized_trial sized = {.test = {.seed = 1, .exact = true}, .sizing.example = {40, 40, 100}};
    sized_begin(&sized);
    const int64_t m = sized.n[0], n = sized.n[1], k = sized.n[2];
    const int64_t sizes[][3] = {{m, n, k}, {m, n, k},  {m, n, k}, {m, 20, 9},
                                {7, n, 9}, {7, 20, k}, {m, 1, k}, {2, n, 67}};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        const ws_dtype dtype = i == 2 ? WS_F64 : WS_F32;
        ws_id a = matrix(&sized.test, dtype, sizes[i][0], sizes[i][2], i == 1 || i == 5);
        ws_id b = matrix(&sized.test, dtype, sizes[i][2], sizes[i][1], i == 2 || i > 5);
        trial_output(&sized.test, ws_matmul(&sized.test.graph, a, b), WS_FRESH);
    }
    CHECK_AT(&sized, &small_machine, {1, 1, 1}, {2, 2, 2}, {40, 40, 100}, {48, 48, 48}, {5, 9, 7},
             {13, 17, 8}, {23, 31, 129}, {7, 700, 33}, {4000, 3, 5}, {3, 5, 4001});
}

static void multiplies_through_onednn(void)
{
    (void)ws_onednn_open(getenv("WHOLESTEP_ONEDNN"), NULL);
    sized_trial sized = {.test = {.seed = 5, .exact = true}, .sizing.example = {100, 100}};
    sized_begin(&sized);
    ws_id a = matrix(&sized.test, WS_F32, sized.n[0], sized.n[1], false);
    trial_output(&sized.test,
                 ws_matmul(&sized.test.graph, a, matrix(&sized.test, WS_F32, sized.n[1], 38, true)),
                 WS_FRESH);
    const ws_target target = {.threads = 2, .engine = &greedy_engine};
    CHECK_AT(&sized, &target, {3, 500, 1}, {85, 1, 1}, {1, 87, 1});
}

/* The mean of ten million tenths, along a row and down columns, from an example of a hundred thousand. */
static void sums_far_more_terms_than_the_example_has(void)
{
    for (int64_t columns = 1; columns <= 2; columns++) {
        sized_trial sized = {.test.seed = 2, .sizing.example = {140000}};
        sized_begin(&sized);
        ws_graph *graph = &sized.test.graph;
        ws_id x =
            ws_expand(graph, trial_input(&sized.test, WS_F32, SHAPE(1, columns)), SHAPE(sized.n[0], columns));
        ws_id mean =
            ws_binary(graph, WS_DIV, ws_reduce(graph, WS_SUM, x, 1), sized_const(graph, WS_F32, sized.n[0]));
        trial_output(&sized.test, mean, WS_FRESH);
        sized_end(&sized);
        ws_program *program = sized_compile(&sized, &(ws_target){.threads = 1, .cache_bytes = 1 << 18});
        float terms[] = {0.1F, 0.1F}, means[2] = {0};
        ws_bindings bindings = {.buffers = (void *[]){terms, means}, .symbols = AT(10000000, 1, 1)};
        CU_ASSERT_EQUAL(ws_program_run(program, &bindings), WS_OK);
        CU_ASSERT(fabs(means[columns - 1] - 0.1) < 1e-6);
        ws_program_free(program);
        sized_free(&sized);
    }
}

/* x + sum(x) down its two columns. */
static ws_program *compile_column_sums(int64_t example)
{
    sized_trial sized = {.sizing.example = {example}};
    sized_begin(&sized);
    ws_graph *graph = &sized.test.graph;
    ws_id x = trial_input(&sized.test, WS_F32, SHAPE(sized.n[0], 2));
    trial_output(&sized.test, ws_binary(graph, WS_ADD, x, ws_reduce(graph, WS_SUM, x, 1)), WS_FRESH);
    sized_end(&sized);
    ws_program *program = sized_compile(&sized, &small_machine);
    sized_free(&sized);
    return program;
}

static void says_which_sizes_it_serves(void)
{
    ws_program *program = compile_column_sums(900), *similar = compile_column_sums(1100);
    CU_ASSERT_STRING_EQUAL(ws_program_source(program), ws_program_source(similar));
    CU_ASSERT_EQUAL(ws_program_schedule(program)->nests.items->sizes[0], 900);
    CU_ASSERT(ws_program_fits(program, AT(1)) && ws_program_fits(program, AT(90000)));
    CU_ASSERT_FALSE(ws_program_fits(program, AT(0)) || ws_program_fits(program, AT(100000000)));
    CU_ASSERT(ws_program_is_tuned_for(program, AT(1)) && ws_program_is_tuned_for(program, AT(3000)));
    CU_ASSERT_FALSE(ws_program_is_tuned_for(program, AT(9000)));
    CU_ASSERT_EQUAL(ws_program_run(program, &(ws_bindings){.symbols = AT(0)}), WS_INVALID);
    CU_ASSERT_EQUAL(ws_program_run(program, &(ws_bindings){0}), WS_INVALID);
    ws_program_free(program);
    ws_program_free(similar);
}

static void builds_one_small_program_for_many_examples(void)
{
    ws_program *program = compile_column_sums(3), *larger = compile_column_sums(200);
    CU_ASSERT_STRING_EQUAL(ws_program_source(program), ws_program_source(larger));
    CU_ASSERT(ws_program_is_tuned_for(program, AT(500)));
    ws_program_free(program);
    ws_program_free(larger);
}

enum { MOST_ROWS = 5000 };

static void *run_at_many_sizes(void *program)
{
    float *x = malloc(2 * sizeof *x * MOST_ROWS), *y = malloc(2 * sizeof *y * MOST_ROWS);
    for (int i = 0; i < 2 * MOST_ROWS; i++)
        x[i] = 1;
    bool right = true;
    for (int64_t rows = 1; rows < MOST_ROWS; rows += 37) {
        ws_bindings bindings = {
            .buffers = (void *[]){x, y}, .symbols = AT(rows), .threads = 1 + (rows % 32 == 0)};
        right &= ws_program_run(program, &bindings) == WS_OK && y[2 * rows - 1] == (float)(rows + 1);
    }
    free(x);
    free(y);
    return right ? program : NULL;
}

static void runs_at_several_sizes_at_once(void)
{
    ws_program *program = compile_column_sums(900);
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, run_at_many_sizes, program);
    for (int i = 0; i < 3; i++) {
        void *result = NULL;
        pthread_join(threads[i], &result);
        CU_ASSERT_PTR_NOT_NULL(result);
    }
    ws_program_free(program);
}

static void slides_over_any_number_of_images(void)
{
    sized_trial sized = {.test = {.seed = 3, .exact = true}, .sizing.example = {12}};
    sized_begin(&sized);
    const int64_t images = sized.n[0];
    const ws_sliding_axis same = {3, 1, 1, 1, 6, 6}, halving = {2, 2, 0, 1, 6, 3},
                          single = {1, 1, 0, 1, 6, 6};
    add_layer(&sized.test, false, (ws_sliding){WS_CONV, WS_F32, images, 3, 8, 1, {same, halving}});
    add_layer(&sized.test, false, (ws_sliding){WS_CONV, WS_F32, images, 8, 8, 1, {single, single}});
    add_layer(&sized.test, false, (ws_sliding){WS_MAX_POOL, WS_F32, images, 8, 8, 8, {halving, halving}});
    CHECK_AT(&sized, &small_machine, {1, 1, 1}, {2, 1, 1}, {12, 1, 1}, {5, 1, 1}, {71, 1, 1});
}

/* The length of a strided result is a symbol of its own. The third layer takes Winograd's form. */
static void slides_over_any_height_and_width(void)
{
    sized_trial sized = {.test = {.seed = 4, .exact = true}, .sizing.example = {20, 10, 20}};
    sized_begin(&sized);
    const int64_t *n = sized.n;
    const ws_sliding_axis down = {3, 1, 1, 1, n[0], n[0]}, across = {3, 1, 1, 1, n[2], n[2]};
    const ws_sliding_axis strided = {3, 2, 1, 1, n[0], n[1]}, none = {1, 1, 0, 1, 1, 1};
    add_layer(&sized.test, false, (ws_sliding){WS_CONV, WS_F32, 1, 3, 8, 1, {across, strided}});
    add_layer(&sized.test, false, (ws_sliding){WS_CONV, WS_F32, n[2], 5, 16, 1, {strided, none}});
    add_layer(&sized.test, false, (ws_sliding){WS_CONV, WS_F32, 1, 32, 32, 1, {down, across}});
    add_layer(&sized.test, false, (ws_sliding){WS_MAX_POOL, WS_F32, 2, 8, 8, 8, {strided, across}});
    CHECK_AT(&sized, &(ws_target){.threads = 1}, {1, 1, 1}, {2, 1, 2}, {20, 10, 3}, {7, 4, 7}, {3, 2, 41},
             {75, 38, 1});
}

static void runs_random_layers(void)
{
    for (uint64_t seed = 0; seed < 2; seed++) {
        sized_trial sized;
        random_layer(&sized, seed);
        check_at_random_symbols(&sized);
    }
}

WS_SUITE("sized programs", WS_TEST(runs_random_graphs), WS_TEST(multiplies_with_any_size_varying),
         WS_TEST(multiplies_through_onednn), WS_TEST(sums_far_more_terms_than_the_example_has),
         WS_TEST(says_which_sizes_it_serves), WS_TEST(builds_one_small_program_for_many_examples),
         WS_TEST(runs_at_several_sizes_at_once), WS_TEST(slides_over_any_number_of_images),
         WS_TEST(slides_over_any_height_and_width), WS_TEST(runs_random_layers))
