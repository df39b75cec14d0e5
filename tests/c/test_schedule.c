/* The passes, checked through the simulator: that schedules are right, and that each fusion fires where it
 * should. */
#include <stdlib.h>
#include <string.h>

#include "ir/build.h"
#include "passes/pipeline.h"
#include "passes/schedule/passes.h"
#include "random_graph.h"
#include "simulator.h"
#include "suite.h"

static const ws_target small_machine = {.threads = 2, .cache_bytes = 16384, .barrier_cost = 100};

typedef struct {
    unsigned fusions;
    size_t kernels;
    int nests[WS_NEST_KIND_COUNT];
    int64_t bytes; /* of arena and scratch */
    bool parallel, strided;
} summary;

static summary summarise(trial *test, ws_target target, bool simulate)
{
    ws_schedule schedule;
    CU_ASSERT_EQUAL_FATAL(ws_verify(&test->graph, NULL), WS_OK);
    CU_ASSERT_EQUAL_FATAL(ws_schedule_graph(&test->graph, &target, &schedule, NULL), WS_OK);
    CU_ASSERT_EQUAL(ws_verify(&schedule.graph, NULL), WS_OK);
    if (simulate) CU_ASSERT(trial_agrees(test, simulator_run, &schedule, 1));
    summary found = {.kernels = schedule.kernels.count,
                     .bytes = schedule.arena_bytes + schedule.scratch_bytes};
    WS_EACH (kernel, schedule.kernels)
        found.parallel |= kernel->parallel;
    WS_EACH (nest, schedule.nests) {
        found.fusions |= nest->fusions;
        found.nests[nest->kind]++;
        WS_EACH (access, nest->accesses)
            found.strided |= nest->kind == WS_NEST_LOOP && nest->rank && access->strides[nest->rank - 1] > 1;
    }
    ws_schedule_free(&schedule);
    return found;
}

static summary finish(trial *test)
{
    summary found = summarise(test, small_machine, true);
    ws_graph_free(&test->graph);
    return found;
}

/* The fusion fires unless it is switched off, and the results are right both ways. */
static summary check_fusion(trial test, ws_fusion fusion)
{
    ws_target without = small_machine;
    without.disabled = 1U << fusion;
    CU_ASSERT_FALSE(summarise(&test, without, true).fusions >> fusion & 1);
    summary found = finish(&test);
    CU_ASSERT(found.fusions >> fusion & 1);
    return found;
}

static void schedules_random_graphs(void)
{
    unsigned fusions = 0;
    for (uint64_t seed = 0; seed < 1500; seed++) {
        trial test = random_graph(seed, 2 + (int)(seed % 40));
        fusions |= summarise(&test, random_target(&test), true).fusions;
        ws_graph_free(&test.graph);
    }
    fusions |= 1U << WS_FUSE_WINOGRAD;   /* test_sliding_programs.c has layers wide enough */
    fusions |= 1U << WS_FUSE_ACCUMULATE; /* and test_library.c has updates */
    CU_ASSERT_EQUAL(fusions, (1U << WS_FUSION_COUNT) - 1);
}

/* Momentum and weight, both in place. */
static void descend(trial *test, ws_id weight, ws_id gradient)
{
    ws_graph *graph = &test->graph;
    ws_shape shape = ws_shape_of(graph, weight);
    ws_id old = trial_input(test, WS_F32, &shape), rate = ws_cast(graph, ws_scalar(graph, 0), WS_F32);
    ws_id momentum = ws_binary(graph, WS_ADD, ws_binary(graph, WS_MUL, old, rate), gradient);
    trial_output(test, momentum, old);
    trial_output(test, ws_binary(graph, WS_SUB, weight, ws_binary(graph, WS_MUL, momentum, rate)), weight);
}

enum { WIDTH = 128, WEIGHT_BYTES = WIDTH * WIDTH * 4 };

/* The backward pass of a linear layer with a small batch. */
static trial layer_update(bool with_input_gradient)
{
    trial test = {.seed = 1};
    ws_graph *graph = &test.graph;
    ws_id x = trial_input(&test, WS_F32, SHAPE(2, WIDTH)), g = trial_input(&test, WS_F32, SHAPE(2, WIDTH));
    ws_id w = trial_input(&test, WS_F32, SHAPE(WIDTH, WIDTH));
    ws_id gradient = ws_transpose(graph, ws_matmul(graph, ws_transpose(graph, x), g));
    if (with_input_gradient) trial_output(&test, ws_matmul(graph, g, w), WS_FRESH);
    descend(&test, w, gradient);
    return test;
}

static void updates_a_weight_panel_by_panel(void)
{
    summary found = check_fusion(layer_update(false), WS_FUSE_PANEL_UPDATE);
    CU_ASSERT(found.bytes < WEIGHT_BYTES / 4);
    CU_ASSERT_EQUAL(found.nests[WS_NEST_LOOP], 2); /* the rate's cast, and the update */
    CU_ASSERT_FALSE(found.strided);                /* the gradient is made in the weight's layout */
}

static void reads_and_updates_a_weight_in_one_sweep(void)
{
    CU_ASSERT(check_fusion(layer_update(true), WS_FUSE_SHARED_SWEEP).bytes < WEIGHT_BYTES / 4);
}

static void keeps_an_embedding_gradient_as_rows(void)
{
    trial test = {.seed = 2};
    ws_graph *graph = &test.graph;
    ws_id table = trial_input(&test, WS_F32, SHAPE(1024, 16)),
          index = trial_input(&test, WS_I64, SHAPE(8, 1));
    index = ws_binary(graph, WS_MUL, index, ws_const(graph, WS_I64, 300));
    ws_id zeros = ws_full(graph, WS_F32, SHAPE(1024, 16), 0);
    descend(&test, table,
            ws_scatter(graph, WS_SCATTER_ADD, zeros, index, ws_gather(graph, table, index, 0), 0));
    CU_ASSERT(check_fusion(test, WS_FUSE_EMBEDDING_ROWS).bytes < WEIGHT_BYTES / 4);
}

static ws_id softmax(ws_graph *graph, ws_id x)
{
    int64_t last = (1 << ws_at(graph, x)->rank) / 2;
    ws_id raised = ws_unary(graph, WS_EXP, ws_binary(graph, WS_SUB, x, ws_reduce(graph, WS_MAX, x, last)));
    return ws_binary(graph, WS_DIV, raised, ws_reduce(graph, WS_SUM, raised, last));
}

static trial attention(void)
{
    trial test = {.seed = 3};
    ws_graph *graph = &test.graph;
    ws_id q = trial_input(&test, WS_F32, SHAPE(16, 32, 4)), k = trial_input(&test, WS_F32, SHAPE(16, 32, 4));
    trial_output(&test, ws_matmul(graph, softmax(graph, ws_matmul(graph, q, ws_transpose(graph, k))), k),
                 WS_FRESH);
    return test;
}

static void never_stores_all_the_attention_scores(void)
{
    CU_ASSERT(check_fusion(attention(), WS_FUSE_EPILOGUE).bytes < 16 * 32 * 32 * 4 / 2);
    check_fusion(attention(), WS_FUSE_CHAIN);
    check_fusion(attention(), WS_FUSE_IN_PLACE);
    CU_ASSERT_EQUAL(check_fusion(attention(), WS_FUSE_LOOPS).nests[WS_NEST_LOOP], 3);
}

static void runs_dependent_reductions_row_by_row(void)
{
    trial test = {.seed = 4};
    trial_output(&test, softmax(&test.graph, trial_input(&test, WS_F32, SHAPE(128, 100))), WS_FRESH);
    CU_ASSERT(check_fusion(test, WS_FUSE_ROWS).parallel);
}

static void sums_a_norm_as_the_gradient_is_produced(void)
{
    trial test = {.seed = 5};
    ws_graph *graph = &test.graph;
    ws_id gradient = ws_matmul(graph, trial_input(&test, WS_F32, SHAPE(WIDTH, 4)),
                               trial_input(&test, WS_F32, SHAPE(4, WIDTH)));
    trial_output(&test, ws_reduce(graph, WS_SUM, ws_binary(graph, WS_MUL, gradient, gradient), 3), WS_FRESH);
    CU_ASSERT(check_fusion(test, WS_FUSE_RUNNING_SUM).bytes < WEIGHT_BYTES / 2);
}

static ws_id outer_gradient(trial *test)
{
    return ws_matmul(&test->graph, trial_input(test, WS_F32, SHAPE(WIDTH, 2)),
                     trial_input(test, WS_F32, SHAPE(2, WIDTH)));
}

static void builds_a_gradient_again_after_its_norm(void)
{
    trial test = {.seed = 10};
    ws_graph *graph = &test.graph;
    ws_id weight = trial_input(&test, WS_F32, SHAPE(WIDTH, WIDTH)), gradient = outer_gradient(&test);
    ws_id scale =
        ws_unary(graph, WS_RSQRT, ws_reduce(graph, WS_SUM, ws_binary(graph, WS_MUL, gradient, gradient), 3));
    descend(&test, weight, ws_binary(graph, WS_MUL, gradient, scale));
    summary found = check_fusion(test, WS_FUSE_REBUILD);
    CU_ASSERT(found.fusions >> WS_FUSE_PANEL_UPDATE & 1);
    CU_ASSERT(found.bytes < WEIGHT_BYTES / 2);
}

static void adds_up_micro_batches_in_the_panel(void)
{
    trial test = {.seed = 11};
    ws_id weight = trial_input(&test, WS_F32, SHAPE(WIDTH, WIDTH)), gradient = outer_gradient(&test);
    for (int i = 0; i < 3; i++)
        gradient = ws_binary(&test.graph, WS_ADD, gradient, outer_gradient(&test));
    descend(&test, weight, gradient);
    CU_ASSERT(check_fusion(test, WS_FUSE_PANEL_UPDATE).bytes < WEIGHT_BYTES / 2);
}

static void updates_small_parameters_in_one_kernel(void)
{
    trial test = {.seed = 12};
    for (int i = 0; i < 6; i++) {
        ws_id bias = trial_input(&test, WS_F32, SHAPE(5 + i));
        descend(&test, bias, trial_input(&test, WS_F32, SHAPE(5 + i)));
    }
    CU_ASSERT_EQUAL(check_fusion(test, WS_FUSE_SMALL_STEPS).kernels, 1);
}

static void cuts_long_attention_by_heads(void)
{
    trial test = {.seed = 13};
    ws_graph *graph = &test.graph;
    ws_id q = ws_permute(graph, trial_input(&test, WS_F32, SHAPE(2, 48, 8, 4)), (int[]){0, 2, 1, 3});
    trial_output(&test, ws_matmul(graph, softmax(graph, ws_matmul(graph, q, ws_transpose(graph, q))), q),
                 WS_FRESH);
    CU_ASSERT(finish(&test).bytes < 8L * 48 * 48 * 4);
}

static void starts_background_work_early(void)
{
    trial test = {.seed = 14};
    ws_graph *graph = &test.graph;
    ws_id first = outer_gradient(&test);
    trial_output(&test, outer_gradient(&test), WS_FRESH);
    ws_append(graph, &(ws_spec){WS_DELEGATE, WS_BOOL, 0, 1, 2, NULL, &first, (int64_t[]){0, 0}});
    ws_schedule schedule;
    CU_ASSERT_EQUAL_FATAL(ws_schedule_graph(graph, &small_machine, &schedule, NULL), WS_OK);
    CU_ASSERT_EQUAL(schedule.nests.items[1].kind, WS_NEST_DELEGATE);
    ws_schedule_free(&schedule);
    ws_graph_free(graph);
}

/* As cross entropy does, with the labels' check and count between its forward and backward loops. */
static void keeps_a_kernel_whole_around_a_check_and_a_count(void)
{
    trial test = {.seed = 15};
    ws_graph *graph = &test.graph;
    ws_id x = trial_input(&test, WS_F32, SHAPE(128, 256)), labels = trial_input(&test, WS_I64, SHAPE(128, 1));
    ws_id raised = softmax(graph, x);
    ws_append(graph, &(ws_spec){WS_CHECK, WS_BOOL, 0, 1, 3, NULL, &labels, (int64_t[]){0, 4, -1}});
    ws_id count = ws_reduce(graph, WS_SUM, ws_cast(graph, labels, WS_F32), 1);
    trial_output(&test, ws_binary(graph, WS_SUB, x, ws_binary(graph, WS_DIV, raised, count)), x);
    CU_ASSERT(finish(&test).bytes < WEIGHT_BYTES / 2);
}

static void recomputes_a_cheap_value(void)
{
    trial test = {.seed = 6};
    ws_graph *graph = &test.graph;
    ws_id x = trial_input(&test, WS_F32, SHAPE(WIDTH, WIDTH));
    ws_id centred = ws_binary(graph, WS_SUB, x, ws_reduce(graph, WS_SUM, x, 1));
    trial_output(&test, ws_binary(graph, WS_MUL, centred, ws_reduce(graph, WS_MAX, centred, 3)), WS_FRESH);
    CU_ASSERT(check_fusion(test, WS_FUSE_RECOMPUTE).bytes < WEIGHT_BYTES / 4);
}

static void follows_the_layout_of_its_inputs(void)
{
    trial test = {.seed = 7};
    ws_graph *graph = &test.graph;
    const int64_t channels_last[] = {256, 1, 64, 16};
    ws_id x = ws_input(graph, test.slots++, WS_F32, SHAPE(2, 16, 4, 4), channels_last);
    ws_id y = ws_unary(graph, WS_TANH, ws_binary(graph, WS_SUB, x, ws_reduce(graph, WS_SUM, x, 13)));
    trial_output(&test,
                 ws_reduce(graph, WS_SUM, ws_binary(graph, WS_DIV, y, ws_reduce(graph, WS_MIN, y, 13)), 13),
                 WS_FRESH);
    CU_ASSERT_FALSE(finish(&test).strided);
}

static void keeps_a_small_program_on_one_thread(void)
{
    trial test = attention();
    ws_target target = small_machine;
    target.barrier_cost = 2500;
    CU_ASSERT_FALSE(summarise(&test, target, false).parallel);
    ws_graph_free(&test.graph);
}

static void fills_slices_in_place(void)
{
    trial test = {.seed = 8, .exact = true};
    ws_graph *graph = &test.graph;
    ws_id row = trial_input(&test, WS_F32, SHAPE(16)), zeros = ws_full(graph, WS_F32, SHAPE(64, 16), 0),
          sum = zeros;
    for (int64_t i = 0; i < 64; i++)
        sum = ws_binary(graph, WS_ADD, sum, ws_place(graph, zeros, row, i * 16 % 512, (int64_t[]){1}));
    trial_output(&test, sum, WS_FRESH);
    CU_ASSERT(finish(&test).bytes < 1024);
}

static void schedules_a_very_deep_graph(void)
{
    trial test = {.seed = 9};
    ws_graph *graph = &test.graph;
    ws_id x = trial_input(&test, WS_F32, SHAPE(8, 16)), w = trial_input(&test, WS_F32, SHAPE(16, 16));
    for (int i = 0; i < 50000; i++)
        x = ws_unary(graph, WS_TANH, i < 25000 ? ws_matmul(graph, x, w) : ws_binary(graph, WS_ADD, x, x));
    trial_output(&test, x, WS_FRESH);
    CU_ASSERT(summarise(&test, small_machine, false).bytes <= 2048);
    ws_graph_free(graph);
}

static bool is_refused(const ws_schedule *schedule, const char *words)
{
    ws_error error = {""};
    return ws_verify_schedule(schedule, false, &error) == WS_INVALID && strstr(error.message, words);
}

static void swap(ws_nest *a, ws_nest *b)
{
    ws_nest other = *a;
    *a = *b;
    *b = other;
}

static void the_verifier_finds_what_a_faulty_pass_would_leave(void)
{
    trial test = {.seed = 1};
    ws_graph *graph = &test.graph;
    ws_id w = trial_input(&test, WS_F32, SHAPE(4, 4)), index = trial_input(&test, WS_I64, SHAPE(4));
    ws_append(graph, &(ws_spec){WS_CHECK, WS_BOOL, 0, 1, 3, NULL, &index, (int64_t[]){0, 4, 0}});
    trial_output(&test, ws_binary(graph, WS_SUB, w, ws_matmul(graph, w, w)), w);
    ws_schedule schedule;
    CU_ASSERT_EQUAL_FATAL(ws_schedule_graph(graph, &(ws_target){.threads = 1}, &schedule, NULL), WS_OK);
    CU_ASSERT_EQUAL_FATAL(schedule.nests.count, 3);
    ws_nest *check = schedule.nests.items, *product = check + 1, *update = check + 2;

    swap(product, update);
    CU_ASSERT(is_refused(&schedule, "before it is written"));
    swap(product, update);
    update->sizes[0]++;
    CU_ASSERT(is_refused(&schedule, "outside a buffer"));
    update->sizes[0]--;
    swap(check, product);
    swap(product, update); /* the check is now last */
    CU_ASSERT(is_refused(&schedule, "may fail after"));
    CU_ASSERT_EQUAL(ws_verify_schedule(&schedule, true, NULL), WS_OK);
    ws_schedule_free(&schedule);
    ws_graph_free(graph);
}

WS_SUITE("schedule", WS_TEST(the_verifier_finds_what_a_faulty_pass_would_leave),
         WS_TEST(schedules_random_graphs), WS_TEST(updates_a_weight_panel_by_panel),
         WS_TEST(reads_and_updates_a_weight_in_one_sweep), WS_TEST(keeps_an_embedding_gradient_as_rows),
         WS_TEST(never_stores_all_the_attention_scores), WS_TEST(runs_dependent_reductions_row_by_row),
         WS_TEST(sums_a_norm_as_the_gradient_is_produced), WS_TEST(recomputes_a_cheap_value),
         WS_TEST(keeps_a_kernel_whole_around_a_check_and_a_count), WS_TEST(starts_background_work_early),
         WS_TEST(builds_a_gradient_again_after_its_norm), WS_TEST(adds_up_micro_batches_in_the_panel),
         WS_TEST(updates_small_parameters_in_one_kernel), WS_TEST(cuts_long_attention_by_heads),
         WS_TEST(follows_the_layout_of_its_inputs), WS_TEST(keeps_a_small_program_on_one_thread),
         WS_TEST(fills_slices_in_place), WS_TEST(schedules_a_very_deep_graph))
