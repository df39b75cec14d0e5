/* Numbers that vary, and the passes over graphs that have them, checked through the simulator. */
#include <stdlib.h>
#include <string.h>

#include "ir/build.h"
#include "ir/formulas.h"
#include "passes/pipeline.h"
#include "passes/schedule/passes.h"
#include "random_graph.h"
#include "simulator.h"
#include "suite.h"

static const ws_target small_machine = {.threads = 2, .cache_bytes = 16384, .barrier_cost = 100};

static void does_arithmetic_on_handles(void)
{
    sized_trial sized = {.sizing.example = {5, 5, 1}};
    sized_begin(&sized);
    const int64_t a = sized.n[0], b = sized.n[1], ab = ws_times(a, b), more = ws_plus(a, 1);
    CU_ASSERT(a != b && ab == ws_times(b, a) && ws_minus(more, a) == 1 && ws_minus(a, ws_times(2, a)) == -a);
    CU_ASSERT_EQUAL(ws_times(more, ws_minus(a, 1)), ws_minus(ws_times(a, a), 1));
    CU_ASSERT_EQUAL(ws_quotient(ws_times(ab, more), ws_times(b, more)), a);
    CU_ASSERT_EQUAL(ws_remainder(ws_plus(ws_times(16, a), 3), 8), 3);
    CU_ASSERT_EQUAL(ws_remainder(a, 8), a);
    CU_ASSERT_EQUAL(ws_common_factor(ws_times(12, ab), ws_times(8, ws_times(a, more))), ws_times(4, a));
    CU_ASSERT_EQUAL(ws_common_factor(ws_times(b, more), ws_times(2, more)), more);
    CU_ASSERT_EQUAL(ws_common_factor(a, b), 1);
    CU_ASSERT(ws_is_surely_below(ws_minus(ws_plus(a, b), 2), ab) && ws_is_surely_below(1, more));
    CU_ASSERT_FALSE(ws_is_surely_below(1, a) || ws_is_surely_below(a, ws_plus(b, 100)));
    CU_ASSERT(ws_is_multiple(ws_padded(a, 48), 16) && !ws_is_multiple(ws_stand_in(32), 16));
    CU_ASSERT(ws_typical(sized.n[2]) > 1 && ws_at_example(-ab) == -25);
    CU_ASSERT_FALSE(ws_varies(ws_at_example(a)) || ws_varies(INT64_MAX) || ws_varies(INT64_MIN));
    sized_end(&sized);
    CU_ASSERT_FALSE(ws_varies(a));
    sized_free(&sized);
}

static void evaluates_formulas(void)
{
    sized_trial sized = {.sizing.example = {5, 9}};
    sized_begin(&sized);
    const int64_t a = sized.n[0], b = sized.n[1], tile = ws_stand_in(8), tiles = ws_parts(a, tile);
    const int64_t numbers[] = {
        7, -a, ws_larger(a, b), ws_smaller(ws_padded(a, 4), b), tiles, ws_replace(tiles, tile, b)};
    ws_formulas formulas = {0};
    CU_ASSERT_FATAL(ws_make_formulas(&formulas, sized.algebra, numbers, 6));
    sized_end(&sized);
    int64_t values[64] = {0};
    CU_ASSERT_FATAL(formulas.values.count <= 64 && ws_evaluate_formulas(&formulas, AT(17, 30), values));
    CU_ASSERT_FALSE(memcmp(values, (int64_t[]){7, -17, 30, 20, 3, 1}, sizeof numbers));
    CU_ASSERT_FALSE(ws_evaluate_formulas(&formulas, AT(INT64_MAX, 1), values));
    ws_formulas_free(&formulas);
    sized_free(&sized);
}

/* Schedules the graph for its example, and then gives the schedule the numbers that it has at `symbols`.
 * Returns whether its guards hold there. */
static bool schedule_for(sized_trial *sized, const ws_target *target, const int64_t *symbols,
                         ws_schedule *schedule)
{
    ws_algebra *algebra = ws_open_algebra(&sized->sizing, sized->sizing.example);
    ws_error error = {""};
    if (ws_schedule_sized_graph(&sized->test.graph, &sized->sizing, target, schedule, &error) != WS_OK)
        printf("\n%s\n", error.message);
    CU_ASSERT_FALSE_FATAL(*error.message);
    WS_EACH (own, algebra->definitions) {
        if (own->op == WS_POLYNOMIAL)
            ws_evaluate(&algebra->polynomials.items[own->operands[0]], symbols, &own->example);
        else
            ws_apply_arithmetic(own->op, ws_at_example(own->operands[0]), ws_at_example(own->operands[1]),
                                &own->example);
    }
    bool fits = true;
    WS_EACH (guard, algebra->guards)
        fits &= ws_at_example(*guard) >= 0;
    ws_settle_schedule(schedule);
    ws_close_algebra(algebra);
    return fits;
}

/* Returns the fusions that the schedule has. */
static unsigned check_at(sized_trial *sized, const ws_target *target, const int64_t *example,
                         const int64_t *symbols)
{
    ws_schedule schedule;
    sized_move(sized, example);
    CU_ASSERT(schedule_for(sized, target, symbols, &schedule));
    sized_move(sized, symbols);
    CU_ASSERT_EQUAL(ws_verify(&schedule.graph, NULL), WS_OK);
    CU_ASSERT_EQUAL(ws_verify_schedule(&schedule, false, NULL), WS_OK);
    CU_ASSERT(trial_agrees(&sized->test, simulator_run, &schedule, 1));
    unsigned fusions = 0;
    WS_EACH (nest, schedule.nests)
        fusions |= nest->fusions;
    ws_schedule_free(&schedule);
    return fusions;
}

static void schedules_random_graphs(void)
{
    unsigned fusions = 1U << WS_FUSE_WINOGRAD | 1U << WS_FUSE_ACCUMULATE;
    for (uint64_t seed = 0; seed < 250; seed++) {
        sized_trial sized;
        random_sized_graph(&sized, seed, 2 + (int)(seed % 40));
        const ws_target target = random_target(&sized.test);
        int64_t example[SYMBOLS], symbols[SYMBOLS];
        random_symbols(&sized.test, example);
        for (int round = 0; round < 3; round++) {
            random_symbols(&sized.test, symbols);
            fusions |= check_at(&sized, &target, example, symbols);
        }
        sized_free(&sized);
    }
    CU_ASSERT_EQUAL(fusions, (1U << WS_FUSION_COUNT) - 1);
}

/* Heads are split off the channels, as in a transformer, with the batch and the length varying. */
static void never_stores_all_the_attention_scores(void)
{
    sized_trial sized = {.test.seed = 1, .sizing.example = {16, 32}};
    sized_begin(&sized);
    ws_graph *graph = &sized.test.graph;
    const int64_t batch = sized.n[0], length = sized.n[1];
    ws_id rows = trial_input(&sized.test, WS_F32, SHAPE(ws_times(batch, length), 8));
    ws_id q = ws_permute(graph, ws_reshape(graph, rows, SHAPE(batch, length, 2, 4)), (int[]){0, 2, 1, 3});
    ws_id scores = ws_matmul(graph, q, ws_transpose(graph, q));
    scores = ws_binary(graph, WS_DIV, scores, ws_reduce(graph, WS_SUM, scores, 8));
    trial_output(&sized.test, ws_matmul(graph, scores, q), WS_FRESH);
    sized_end(&sized);
    ws_schedule schedule;
    CU_ASSERT(schedule_for(&sized, &small_machine, AT(50, 20), &schedule));
    CU_ASSERT_EQUAL(schedule.kernels.count, 1);
    CU_ASSERT_EQUAL(schedule.nests.items->varying, 1 | 4 | 8);
    CU_ASSERT(schedule.arena_bytes + schedule.scratch_bytes < 50 * 2 * 20 * 20 * 4 / 4);
    ws_schedule_free(&schedule);
    check_at(&sized, &small_machine, AT(16, 32, 1), AT(50, 20, 1));
    sized_free(&sized);
}

/* A large product, an all-reduce if it `shares`, and then the norm of a small gradient. */
static bool shares_the_norm(bool shares)
{
    sized_trial sized = {.sizing.example = {1024}};
    sized_begin(&sized);
    ws_graph *graph = &sized.test.graph;
    ws_id x = trial_input(&sized.test, WS_F32, SHAPE(sized.n[0], 64));
    ws_id gradient = ws_matmul(graph, ws_transpose(graph, x), x);
    if (shares)
        ws_append(graph, &(ws_spec){WS_DELEGATE, WS_BOOL, 0, 1, 2, NULL, &gradient, (int64_t[]){0, 0}});
    ws_id wait =
        ws_append(graph, &(ws_spec){WS_DELEGATE, WS_BOOL, 0, 1, 2, NULL, &gradient, (int64_t[]){2, 1}});
    gradient = ws_shaped(graph, WS_RESULT, WS_F32, SHAPE(64, 64), 1, &wait, &(int64_t){0});
    trial_output(&sized.test, ws_reduce(graph, WS_SUM, ws_binary(graph, WS_MUL, gradient, gradient), 3),
                 WS_FRESH);
    sized_end(&sized);
    bool parallel[2];
    for (int large = 0; large < 2; large++) {
        ws_schedule schedule;
        CU_ASSERT(schedule_for(&sized, &small_machine, AT(large ? 1000 : 1), &schedule));
        CU_ASSERT_EQUAL(schedule.kernels.items->parallel, large);
        parallel[large] = schedule.kernels.items[schedule.kernels.count - 1].parallel;
        ws_schedule_free(&schedule);
    }
    sized_free(&sized);
    CU_ASSERT_EQUAL(parallel[0], parallel[1]);
    return parallel[0];
}

static void wakes_threads_by_size_but_sums_a_norm_alike(void)
{
    CU_ASSERT(shares_the_norm(false));
    CU_ASSERT_FALSE(shares_the_norm(true));
}

static bool is_refused(sized_trial *sized, ws_status status, const char *words)
{
    ws_program *program = NULL;
    ws_error error = {""};
    bool refused = ws_program_compile_for(&sized->test.graph, &sized->sizing, &small_machine, &program,
                                          &error) == status;
    sized_free(sized);
    return refused && !program && strstr(error.message, words);
}

static sized_trial sum_of(int first, int second)
{
    sized_trial sized = {.sizing.example = {5, 5}};
    sized_begin(&sized);
    ws_id a = trial_input(&sized.test, WS_F32, SHAPE(sized.n[first]));
    trial_output(
        &sized.test,
        ws_binary(&sized.test.graph, WS_ADD, a, trial_input(&sized.test, WS_F32, SHAPE(sized.n[second]))),
        WS_FRESH);
    sized_end(&sized);
    return sized;
}

static void refuses_what_cannot_vary(void)
{
    sized_trial sized = sum_of(0, 1);
    CU_ASSERT(is_refused(&sized, WS_UNSUPPORTED, "by chance"));
    sized = sum_of(0, 0);
    sized_move(&sized, AT(0));
    CU_ASSERT(is_refused(&sized, WS_UNSUPPORTED, "is 0"));
    sized = sum_of(0, 0);
    sized.sizing.example[0]++;
    CU_ASSERT(is_refused(&sized, WS_INVALID, "example"));
    sized = sum_of(0, 0);
    sized.sizing.variables.items[1].at = 1000;
    CU_ASSERT(is_refused(&sized, WS_INVALID, "not one of"));
    sized = sum_of(0, 0);
    sized.test.graph.numbers.items[1] = 5;
    sized.sizing.variables.items[0].at = 1; /* an INPUT's slot */
    CU_ASSERT(is_refused(&sized, WS_UNSUPPORTED, "an attribute"));
}

WS_SUITE("sized schedules", WS_TEST(does_arithmetic_on_handles), WS_TEST(evaluates_formulas),
         WS_TEST(schedules_random_graphs), WS_TEST(never_stores_all_the_attention_scores),
         WS_TEST(wakes_threads_by_size_but_sums_a_norm_alike), WS_TEST(refuses_what_cannot_vary))
