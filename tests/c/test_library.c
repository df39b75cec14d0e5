/* Library calls: what the passes hand to an engine, and oneDNN's primitives. */
#include <stdlib.h>
#include <string.h>

#include "ir/build.h"
#include "kernels/cpu/onednn.h"
#include "kernels/cpu/primitives.h"
#include "optim/optim.h"
#include "passes/pipeline.h"
#include "passes/schedule/products.h"
#include "random_graph.h"
#include "simulator.h"
#include "suite.h"

enum { ROWS = 48, COLUMNS = 40, BATCH = 12 };

static const ws_target tiled = {
    .threads = 2, .cache_bytes = 4096, .barrier_cost = 100, .engine = &greedy_engine};

typedef struct {
    int calls, accumulating, with_beta, narrow, loops;
} summary;

static summary summarise(trial *test, const ws_target *target)
{
    ws_schedule schedule;
    CU_ASSERT_EQUAL_FATAL(ws_schedule_graph(&test->graph, target, &schedule, NULL), WS_OK);
    CU_ASSERT(trial_agrees(test, simulator_run, &schedule, 1));
    summary found = {0};
    WS_EACH (nest, schedule.nests) {
        found.loops += nest->kind == WS_NEST_LOOP && nest->rank;
        if (nest->kind != WS_NEST_LIBRARY) continue;
        found.calls++;
        found.accumulating += (nest->fusions >> WS_FUSE_ACCUMULATE & 1) != 0;
        found.with_beta += nest->accesses.items[WS_BETA].buffer != WS_NONE;
        found.narrow += ws_is_half(ws_storage_of(&schedule, nest->accesses.items)->dtype);
    }
    ws_schedule_free(&schedule);
    return found;
}

static trial descent(ws_sgd_options options)
{
    trial test = {.seed = 1};
    ws_graph *graph = &test.graph;
    const ws_id g = trial_input(&test, WS_F32, SHAPE(BATCH, ROWS)),
                x = trial_input(&test, WS_F32, SHAPE(BATCH, COLUMNS)),
                weight = trial_input(&test, WS_F32, SHAPE(ROWS, COLUMNS)),
                buffer = options.has_momentum ? trial_input(&test, WS_F32, SHAPE(ROWS, COLUMNS)) : WS_NONE;
    options.lr = options.weight_decay = ws_scalar(graph, 0);
    options.momentum = options.dampening = ws_scalar(graph, 1);
    ws_sgd_state state = {weight, buffer};
    ws_sgd_update(graph, &options, ws_matmul(graph, ws_transpose(graph, g), x), &state);
    trial_output(&test, state.parameter, weight);
    if (options.has_momentum) trial_output(&test, state.momentum_buffer, buffer);
    return test;
}

static void accumulates_the_kinds_of_descent_that_round_safely(void)
{
    for (unsigned bits = 0; bits < 16; bits++) {
        const ws_sgd_options options = {.has_momentum = bits & 1,
                                        .has_weight_decay = bits & 2,
                                        .nesterov = bits & 4 && bits & 1,
                                        .maximize = bits & 8};
        trial test = descent(options);
        const summary found = summarise(&test, &tiled);
        CU_ASSERT_EQUAL(found.calls, 1);
        CU_ASSERT_EQUAL(found.accumulating, !options.nesterov && !options.maximize &&
                                                (options.has_momentum || !options.has_weight_decay));
        if (!bits) CU_ASSERT_EQUAL(found.loops, 0);
        if (bits < 4) ws_program_free(trial_compile(&test, &tiled));
        ws_graph_free(&test.graph);
    }
}

static void gives_momentum_to_an_engine_that_takes_beta(void)
{
    ws_engine engine = greedy_engine;
    engine.takes_beta = true;
    trial test = descent((ws_sgd_options){.has_momentum = true, .on_gpu = true});
    const summary found = summarise(&test, &(ws_target){.threads = 1, .engine = &engine});
    CU_ASSERT(found.with_beta == 1 && found.loops == 1);
    ws_graph_free(&test.graph);
}

static void keeps_half_types_narrow_only_for_an_engine(void)
{
    for (ws_dtype dtype = WS_F16; dtype <= WS_BF16; dtype++) {
        trial test = {.seed = 2, .exact = true};
        ws_graph *graph = &test.graph;
        const ws_id a = ws_cast(graph, trial_input(&test, dtype, SHAPE(2, BATCH, ROWS)), WS_F32),
                    b = ws_cast(graph, trial_input(&test, dtype, SHAPE(2, BATCH, COLUMNS)), WS_F32);
        const ws_id every_other = ws_slice(graph, b, 2, 0, COLUMNS / 2, 2); /* which must be copied */
        trial_output(&test, ws_matmul(graph, ws_transpose(graph, a), every_other), WS_FRESH);
        CU_ASSERT_EQUAL(summarise(&test, &tiled).narrow, 1);
        CU_ASSERT_EQUAL(summarise(&test, &(ws_target){.threads = 1}).calls, 0);
        ws_program_free(trial_compile(&test, &tiled));
        ws_graph_free(graph);
    }
}

static void refuses_what_is_not_onednn(void)
{
    ws_error error;
    CU_ASSERT_EQUAL(ws_onednn_open("libm.so.6", &error), WS_UNSUPPORTED);
    CU_ASSERT_PTR_NOT_NULL(strstr(error.message, "is not oneDNN 3"));
    CU_ASSERT_EQUAL(ws_onednn_open("/missing/libdnnl.so.3", &error), WS_UNSUPPORTED);
    CU_ASSERT(!ws_onednn() && !ws_onednn_version());
    CU_ASSERT_FALSE(ws_onednn_engine.takes(&(ws_offered_product){WS_F32, 4096, 4096, 4096, true}));
}

/* More shapes than a thread keeps primitives for, in each layout. Small whole numbers make them exact. */
static void multiplies_through_primitives(void)
{
    enum { LEADING = 24, ELEMENTS = LEADING * LEADING };
    const char *path = getenv("WHOLESTEP_ONEDNN");
    if (path) CU_ASSERT_EQUAL_FATAL(ws_onednn_open(path, NULL), WS_OK);
    float a[ELEMENTS], b[ELEMENTS], c[ELEMENTS];
    trial test = {.seed = 3};
    for (int round = 0; round < 300; round++) {
        const ws_product p = {WS_F32,
                              1 + (int64_t)trial_random(&test, 20),
                              1 + (int64_t)trial_random(&test, 20),
                              1 + (int64_t)trial_random(&test, 20),
                              round & 1,
                              LEADING,
                              round >> 1 & 1,
                              LEADING,
                              LEADING,
                              round >> 2 & 1,
                              round >> 3 & 1};
        for (int i = 0; i < ELEMENTS; i++) {
            a[i] = (float)trial_random(&test, 7);
            b[i] = (float)trial_random(&test, 7);
            c[i] = 5;
        }
        ws_onednn_multiply(&p, a, b, c, &(float){-2});
        bool right = true;
        for (int at = 0; at < ELEMENTS; at++) {
            const int i = at % LEADING, j = at / LEADING;
            float sum = 0;
            for (int k = 0; k < p.k; k++)
                sum += a[p.transposes_a ? i * LEADING + k : k * LEADING + i] *
                       b[p.transposes_b ? k * LEADING + j : j * LEADING + k];
            right &= c[at] ==
                     (i >= p.m || j >= p.n ? 5 : (p.scales ? -2.f : 1.f) * sum + (p.accumulates ? 5.f : 0.f));
        }
        CU_ASSERT(right);
    }
}

/* Until the last of these opens oneDNN, plain loops stand in for it. */
WS_SUITE("library", WS_TEST(refuses_what_is_not_onednn),
         WS_TEST(accumulates_the_kinds_of_descent_that_round_safely),
         WS_TEST(gives_momentum_to_an_engine_that_takes_beta),
         WS_TEST(keeps_half_types_narrow_only_for_an_engine), WS_TEST(multiplies_through_primitives))
