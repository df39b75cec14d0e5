#include "random_layer.h"

#include <CUnit/Basic.h>

#include "autograd/autograd.h"
#include "ir/build.h"
#include "ir/strides.h"

static int64_t below(trial *test, int64_t limit)
{
    return (int64_t)trial_random(test, (uint64_t)limit);
}

static ws_id input(trial *test, ws_dtype dtype, ws_shape shape, bool any_layout)
{
    static const ws_layout orders[] = {
        {0, {4, 3, 2, 1}}, {0, {4, 1, 3, 2}}, {0, {4, 1, 3, 2}}, {0, {1, 3, 2, 4}}};
    const ws_layout layout = ws_dense_layout(&shape, &orders[any_layout ? below(test, 4) : 0]);
    return ws_input(&test->graph, test->slots++, dtype, &shape, layout.strides);
}

void add_layer(trial *test, bool any_layout, ws_sliding sliding)
{
    ws_graph *graph = &test->graph;
    const int count = ws_is_pooling(sliding.op) ? 1 : 2;
    ws_id inputs[2] = {0}, gradients[2];
    for (int i = 0; i < count; i++)
        inputs[i] =
            input(test, sliding.dtype, ws_sliding_shape(&sliding, i ? WS_ROLE_W : WS_ROLE_X), any_layout);
    ws_id x = ws_unary(graph, WS_NEG, inputs[0]);
    ws_id y = ws_slide(graph, &sliding, x, count == 1 ? x : inputs[1]), seed = ws_unary(graph, WS_SIGN, y);
    trial_output(test, y, WS_FRESH);
    CU_ASSERT_EQUAL_FATAL(ws_differentiate(graph, 1, &y, &seed, count, inputs, gradients, NULL), WS_OK);
    for (int i = 0; i < count; i++)
        trial_output(test, gradients[i], WS_FRESH);
}

/* A convolution's result may have any length, so some have nothing to do with the source's. */
static ws_sliding_axis random_axis(trial *test, int64_t symbol, int64_t other, bool pools, bool is_plain)
{
    ws_sliding_axis axis = {3, 1, 1, 1, .y_size = below(test, 3) ? symbol : 1 + below(test, 9)};
    if (!is_plain) {
        axis.taps = 1 + below(test, 4);
        axis.stride = 1 + below(test, 3) * below(test, 2);
        axis.padding = below(test, axis.taps);
        axis.dilation = pools ? 1 : 1 + !below(test, 4);
    }
    axis.x_size = ws_plus(ws_times(axis.y_size, axis.stride), below(test, 2) * below(test, 3));
    if (!pools && !below(test, 4)) axis.x_size = below(test, 2) ? other : 1 + below(test, 9);
    return axis;
}

void random_layer(sized_trial *sized, uint64_t seed)
{
    static const int64_t channels[][3] = {{1, 8, 1},    {3, 16, 1}, {8, 3, 1},
                                          {10, 10, 10}, {6, 18, 2}, {16, 32, 1}};
    *sized = (sized_trial){.test = {.seed = seed * 0x9E3779B97F4A7C15U, .exact = true},
                           .sizing.example = {9, 9, 3}};
    sized_begin(sized);
    trial *test = &sized->test;
    const int64_t *n = sized->n, kind = below(test, 6), *chosen = channels[kind], tall = below(test, 2);
    const bool pools = kind == 3 && below(test, 2), is_plain = kind == 5 && below(test, 4);
    ws_sliding sliding = {pools ? WS_MAX_POOL : WS_CONV,
                          seed % 8 == 7 ? WS_F64 : WS_F32,
                          0,
                          chosen[0],
                          chosen[1],
                          .groups = chosen[2]};
    sliding.images = below(test, 2) ? n[2] : 1 + below(test, 3);
    sliding.axes[0] = random_axis(test, n[!tall], n[tall], pools, is_plain);
    sliding.axes[1] = random_axis(test, n[tall], n[2], pools, is_plain);
    add_layer(test, true, sliding);
    sized_end(sized);
}
