/* Whole programs with convolutions, however the scheduler cuts and joins them. */
#include "autograd/autograd.h"
#include "ir/build.h"
#include "ir/sliding.h"
#include "suite.h"
#include "trial.h"

static ws_id slide(trial *test, ws_op op, ws_id x, ws_id other, int64_t channels, int64_t groups,
                   ws_sliding_axis axis)
{
    const int64_t *sizes = ws_sizes(&test->graph, x);
    axis.x_size = sizes[2];
    axis.y_size = (axis.x_size + 2 * axis.padding - axis.taps) / axis.stride + 1;
    const ws_sliding sliding = {op, WS_F32, sizes[0], sizes[1], channels, groups, {axis, axis}};
    return ws_slide(&test->graph, &sliding, x, other);
}

/* A convolution, a bias, a rectifier, pooling and a second convolution, with every gradient. */
static void check_network(int64_t images, int64_t from, int64_t middle, int64_t groups, int64_t size,
                          int64_t taps, int64_t cache_bytes)
{
    trial test = {.seed = 1, .exact = true};
    ws_graph *graph = &test.graph;
    ws_id inputs[4], gradients[4];
    inputs[0] = trial_input(&test, WS_F32, SHAPE(images, from, size, size));
    inputs[1] = trial_input(&test, WS_F32, SHAPE(middle, from, 3, 3));
    inputs[2] = trial_input(&test, WS_F32, SHAPE(middle, 1, 1));
    inputs[3] = trial_input(&test, WS_F32, SHAPE(middle, middle / groups, taps, taps));
    const ws_sliding_axis same = {3, 1, 1, .dilation = 1}, halving = {2, 2, 0, .dilation = 1};
    ws_id y = slide(&test, WS_CONV, inputs[0], inputs[1], middle, 1, same);
    y = ws_unary(graph, WS_RELU, ws_binary(graph, WS_ADD, y, inputs[2]));
    y = slide(&test, WS_MAX_POOL, y, y, middle, middle, halving);
    y = slide(&test, WS_CONV, y, inputs[3], middle, groups,
              (ws_sliding_axis){taps, 1, taps / 2, .dilation = 1});
    ws_id seed = ws_unary(graph, WS_SIGN, y);
    CU_ASSERT_EQUAL_FATAL(ws_differentiate(graph, 1, &y, &seed, 4, inputs, gradients, NULL), WS_OK);
    for (int i = 0; i < 4; i++)
        trial_output(&test, gradients[i], WS_FRESH);
    ws_program_free(trial_compile(&test, &(ws_target){.threads = 3, .cache_bytes = cache_bytes}));
    ws_graph_free(graph);
}

static void a_batch_is_cut_by_images(void)
{
    check_network(11, 3, 16, 1, 16, 3, 32 << 10);
}

static void one_image_is_cut_by_channels(void)
{
    check_network(1, 32, 80, 1, 12, 3, 512 << 10);
}

static void one_narrow_image_is_cut_by_rows(void)
{
    check_network(1, 8, 16, 1, 50, 3, 32 << 10);
    check_network(1, 16, 16, 1, 42, 3, 32 << 10);
    check_network(2, 3, 16, 1, 70, 1, 16 << 10);
}

static void groups_are_cut_apart(void)
{
    check_network(1, 8, 96, 96, 20, 3, 32 << 10);
    check_network(1, 8, 96, 3, 12, 3, 32 << 10);
}

WS_SUITE("sliding programs", WS_TEST(a_batch_is_cut_by_images), WS_TEST(one_image_is_cut_by_channels),
         WS_TEST(one_narrow_image_is_cut_by_rows), WS_TEST(groups_are_cut_apart))
