/* Launching, capturing and failing, against the doubles. */
#include <stdlib.h>
#include <string.h>

#include "gpu_trial.h"
#include "ir/build.h"
#include "runtime/cuda/cubin.h"
#include "suite.h"

enum { STEP_SLOT = 3 };

/* A linear layer that is trained by SGD with momentum, and a count of steps on the host. */
static gpu_trial training(void)
{
    gpu_trial gpu = {.test.seed = 1, .on_host = {[STEP_SLOT] = true, [STEP_SLOT + 1] = true}};
    trial *test = &gpu.test;
    ws_graph *graph = &test->graph;
    ws_id x = trial_input(test, WS_F32, SHAPE(6, 20)), w = trial_input(test, WS_F32, SHAPE(12, 20));
    ws_id momentum = trial_input(test, WS_F32, SHAPE(12, 20)),
          step = trial_input(test, WS_F32, &(ws_shape){0});
    trial_output(test, ws_binary(graph, WS_ADD, step, ws_const(graph, WS_F32, 1)), step);
    ws_id y = ws_binary(graph, WS_ADD, ws_matmul(graph, x, ws_transpose(graph, w)),
                        trial_input(test, WS_F32, SHAPE(12)));
    ws_id gradient = ws_matmul(graph, ws_transpose(graph, y), x);
    ws_id kept = ws_binary(graph, WS_MUL, momentum, ws_cast(graph, ws_scalar(graph, 0), WS_F32));
    ws_id rate = ws_binary(graph, WS_MUL, ws_cast(graph, ws_scalar(graph, 1), WS_F32), step);
    ws_id moved = ws_binary(graph, WS_ADD, kept, gradient);
    trial_output(test, y, WS_FRESH);
    trial_output(test, moved, momentum);
    trial_output(test, ws_binary(graph, WS_ADD, w, ws_binary(graph, WS_MUL, moved, rate)), w);
    return gpu;
}

#define GROWTH(counter, statement) \
    ({ \
        int64_t before = doubles_##counter; \
        statement; \
        doubles_##counter - before; \
    })

static void check_run(gpu_trial *gpu)
{
    CU_ASSERT(gpu_trial_agrees(gpu));
}

static void finds_every_symbol_in_the_real_libraries(void)
{
    ws_error error = {""};
    CU_ASSERT_EQUAL(
        ws_nvidia_open((const char *[]){DOUBLES_LIBRARY, REAL_NVRTC, REAL_BLAS, REAL_BLAS_LT}, &error),
        WS_OK);
    ws_outcome outcome = {0};
    CU_ASSERT_PTR_NULL(ws_cubin_for("not CUDA", 80, &outcome));
    CU_ASSERT(outcome.status == WS_BUILD_FAILED && strstr(outcome.error.message, "wholestep.cu(1): error"));
    CU_ASSERT_EQUAL(ws_nvidia_open((const char *[]){REAL_NVRTC, REAL_NVRTC, REAL_BLAS, REAL_BLAS_LT}, &error),
                    WS_UNSUPPORTED);
    CU_ASSERT_PTR_NOT_NULL(strstr(error.message, "has no cuInit"));
}

static void replays_one_graph_without_waiting(void)
{
    gpu_trial gpu = training();
    doubles_stream = 0x5000;
    const ws_gpu_report *report = gpu_trial_check(&gpu);
    CU_ASSERT(report->products == 2 && report->kernels == 1 && !report->waits);
    CU_ASSERT_EQUAL(GROWTH(graph_launches, check_run(&gpu)), 1);
    CU_ASSERT_EQUAL(GROWTH(uploads, check_run(&gpu)), 1);
    CU_ASSERT_EQUAL(GROWTH(direct_launches, check_run(&gpu)), 0);
    CU_ASSERT_EQUAL(GROWTH(synchronizations, check_run(&gpu)), 0);
    CU_ASSERT_EQUAL(GROWTH(bias_gemms, check_run(&gpu)), 1);
    CU_ASSERT_EQUAL(GROWTH(accumulating_gemms, check_run(&gpu)), 1);
    CU_ASSERT(report->captures == 1 && !report->copied_slots);
    gpu_trial_free(&gpu);
    doubles_stream = 0;
}

static void copies_tensors_that_move_or_are_misaligned(void)
{
    for (int restless = 0; restless < 2; restless++) {
        gpu_trial gpu = training();
        gpu.restless = restless;
        gpu.misaligned = !restless;
        const ws_gpu_report *report = gpu_trial_check(&gpu);
        for (int run = 0; run < 4; run++)
            check_run(&gpu);
        CU_ASSERT_EQUAL(GROWTH(direct_launches, check_run(&gpu)), 0);
        CU_ASSERT(report->captures == 1 && report->copied_slots == 5);
        gpu_trial_free(&gpu);
    }
}

static void captures_again_after_one_move(void)
{
    gpu_trial gpu = training();
    const ws_gpu_report *report = gpu_trial_check(&gpu);
    gpu.restless = true;
    check_run(&gpu);
    gpu.restless = false;
    CU_ASSERT_EQUAL(GROWTH(graph_launches, check_run(&gpu)), 1);
    CU_ASSERT(report->captures == 2 && !report->copied_slots);
    gpu_trial_free(&gpu);
}

static void does_without_epilogues_and_graphs(void)
{
    for (doubles_no_lt_algorithm = 1; doubles_no_lt_algorithm < 3; doubles_no_lt_algorithm++) {
        gpu_trial gpu = training();
        doubles_no_capture = true;
        const ws_gpu_report *report = gpu_trial_check(&gpu);
        CU_ASSERT_EQUAL(GROWTH(bias_gemms, check_run(&gpu)), 0);
        CU_ASSERT(!report->replays && strstr(report->capture_failure.message, "cuStreamBeginCapture"));
        gpu_trial_free(&gpu);
    }
    doubles_no_lt_algorithm = doubles_no_capture = 0;
}

static void multiplies_every_layout_and_dtype(void)
{
    gpu_trial gpu = {.test = {.seed = 2, .exact = true}, .settings.tf32 = true};
    trial *test = &gpu.test;
    ws_graph *graph = &test->graph;
    /* Row-major, column-major, padded, broadcast over the batch or the rows, spread out, and heads within
     * rows. */
    static const int64_t strides[][4] = {{48, 16, 4, 1}, {48, 16, 1, 4}, {90, 30, 7, 1}, {0, 0, 4, 1},
                                         {12, 4, 0, 1},  {96, 32, 8, 2}, {48, 4, 12, 1}};
    enum { LAYOUTS = sizeof strides / sizeof *strides };
    ws_id operands[LAYOUTS];
    for (int i = 0; i < LAYOUTS; i++)
        operands[i] = ws_input(graph, test->slots++, WS_F32, SHAPE(2, 3, 4, 4), strides[i]);
    for (int i = 0; i < 2 * LAYOUTS; i++) {
        ws_id a = ws_slice(graph, operands[i % LAYOUTS], 2, 0, i < LAYOUTS ? 3 : 1, 1);
        ws_id product = ws_matmul(graph, a, operands[(i + 1 + i / LAYOUTS) % LAYOUTS]);
        trial_output(test, i % 2 ? ws_transpose(graph, product) : product, WS_FRESH);
    }
    for (ws_dtype dtype = WS_F16; dtype <= WS_F64; dtype++) {
        ws_id x = ws_cast(graph, trial_input(test, dtype, SHAPE(5, 7)), dtype == WS_F64 ? dtype : WS_F32);
        trial_output(test, ws_matmul(graph, ws_transpose(graph, x), x), WS_FRESH);
    }
    gpu_trial_check(&gpu);
    CU_ASSERT_EQUAL(GROWTH(half_gemms, check_run(&gpu)), 2);
    CU_ASSERT_EQUAL(GROWTH(batched_gemms, check_run(&gpu)), 2L * LAYOUTS);
    CU_ASSERT_EQUAL(GROWTH(tf32_gemms, check_run(&gpu)), 2 * LAYOUTS + 1);
    gpu_trial_free(&gpu);
}

/* The input is from 0 to 3, so the check fails. */
static gpu_trial checking(bool blocks)
{
    gpu_trial gpu = {.test.seed = 3, .settings.blocking_checks = blocks};
    ws_graph *graph = &gpu.test.graph;
    ws_id index = trial_input(&gpu.test, WS_I64, SHAPE(64)), w = trial_input(&gpu.test, WS_F32, SHAPE(64));
    ws_append(graph, &(ws_spec){WS_CHECK, WS_BOOL, 0, 1, 3, NULL, &index, (const int64_t[]){0, 3, -100}});
    trial_output(&gpu.test, ws_unary(graph, WS_NEG, w), w);
    gpu_trial_compile(&gpu);
    return gpu;
}

static void reports_a_bad_index(void)
{
    gpu_trial blocking = checking(true), asserting = checking(false);
    CU_ASSERT_EQUAL(GROWTH(failed_assertions, check_run(&blocking)), 0);
    CU_ASSERT_EQUAL(blocking.status, WS_NODE_FAILED);
    CU_ASSERT(GROWTH(failed_assertions, gpu_trial_agrees(&asserting)) > 0);
    CU_ASSERT_FALSE(ws_gpu_report_of(asserting.program)->waits);
    gpu_trial_free(&blocking);
    gpu_trial_free(&asserting);
}

static void exchanges_tensors_with_the_host(void)
{
    gpu_trial gpu = {.test.seed = 4, .on_host = {true, false, true, true, false}};
    ws_graph *graph = &gpu.test.graph;
    ws_id host = trial_input(&gpu.test, WS_F32, SHAPE(3, 50)),
          device = trial_input(&gpu.test, WS_F32, SHAPE(50));
    ws_id both = ws_binary(graph, WS_MUL, host, device);
    trial_output(&gpu.test, ws_unary(graph, WS_EXP, host), host);
    trial_output(&gpu.test, ws_reduce(graph, WS_SUM, both, 3), WS_FRESH);
    trial_output(&gpu.test, both, WS_FRESH);
    CU_ASSERT(gpu_trial_check(&gpu)->waits);
    gpu_trial_free(&gpu);
}

/* Each call fails in turn. That is either reported, or made up for. */
static void checks_every_return_code(void)
{
    int64_t reported = 0, tried = 0;
    for (bool reached = true; reached; tried++) {
        gpu_trial gpu = training();
        gpu.misaligned = gpu.may_fail = true;
        gpu.settings.ordinal = 1;
        doubles_failing_call = doubles_calls + 1 + tried;
        doubles_failing_status = tried % 2;
        ws_status status = gpu_trial_try_compiling(&gpu);
        bool made_up_for = false;
        for (int run = 0; status == WS_OK && run < 3; run++) {
            CU_ASSERT(gpu_trial_agrees(&gpu));
            status = gpu.status;
            made_up_for = *ws_gpu_report_of(gpu.program)->capture_failure.message;
        }
        reached = doubles_calls >= doubles_failing_call;
        CU_ASSERT_EQUAL(status != WS_OK || made_up_for, reached);
        reported += status != WS_OK;
        gpu_trial_free(&gpu);
    }
    doubles_failing_call = 0;
    CU_ASSERT(reported > 30 && tried > reported);
    CU_ASSERT_EQUAL(doubles_lt_objects, 0);
}

static void frees_what_it_made_and_caches_its_code(void)
{
    int64_t modules = 0, graphs = 0;
    for (int round = 0; round < 3; round++) {
        gpu_trial gpu = training();
        int64_t compiles = GROWTH(compiles, gpu_trial_check(&gpu));
        CU_ASSERT(!round || (!compiles && doubles_modules == modules && doubles_graphs == graphs));
        modules = doubles_modules;
        graphs = doubles_graphs;
        gpu_trial_free(&gpu);
    }
    CU_ASSERT_EQUAL(doubles_allocated_bytes, 0);
}

WS_SUITE("CUDA runtime", WS_TEST(finds_every_symbol_in_the_real_libraries),
         WS_TEST(replays_one_graph_without_waiting), WS_TEST(copies_tensors_that_move_or_are_misaligned),
         WS_TEST(captures_again_after_one_move), WS_TEST(does_without_epilogues_and_graphs),
         WS_TEST(multiplies_every_layout_and_dtype), WS_TEST(reports_a_bad_index),
         WS_TEST(exchanges_tensors_with_the_host), WS_TEST(checks_every_return_code),
         WS_TEST(frees_what_it_made_and_caches_its_code))
