/* The rules and derivatives of convolution and pooling. test_convolution.c has their kernels. */
#include <math.h>

#include "derivatives.h"
#include "ir/sliding.h"
#include "suite.h"

static const ws_sliding convolution = {WS_CONV, WS_F64, 2, 4, 2, 2, {{2, 2, 1, 1, 3, 2}, {2, 1, 0, 2, 4, 3}}};
static const ws_sliding pooling = {WS_MAX_POOL, WS_F64, 1, 2, 2, 2, {{2, 1, 1, 1, 3, 4}, {3, 2, 0, 1, 4, 2}}};

static ws_id on_random_operands(sample *test, ws_sliding sliding, ws_op op)
{
    sliding.op = op;
    ws_shape a = ws_sliding_shape(&sliding, ws_sliding_role_of(op, 0));
    ws_shape b = ws_sliding_shape(&sliding, ws_sliding_role_of(op, 1));
    ws_id first = sample_random(test, &a, -1, 1);
    return ws_slide(&test->graph, &sliding, first, sample_random(test, &b, -1, 1));
}

static void derivatives_match_finite_differences(void)
{
    for (ws_op op = 0; op < WS_OP_COUNT; op++) {
        if (!ws_is_sliding(op)) continue;
        sample test = {0};
        CU_ASSERT(derivatives_hold(&test,
                                   on_random_operands(&test, ws_is_pooling(op) ? pooling : convolution, op)));
    }
}

static void a_convolution_does_not_flip_its_weight(void)
{
    sample test = {0};
    const ws_sliding sliding = {WS_CONV, WS_F64, 1, 1, 1, 1, {{1, 1, 0, 1, 1, 1}, {2, 2, 1, 1, 4, 3}}};
    ws_id x = sample_given(&test, SIZES(1, 1, 1, 4), (double[]){1, 2, 3, 4});
    ws_id w = sample_given(&test, SIZES(1, 1, 1, 2), (double[]){10, 1});
    CU_ASSERT(sample_near(&test, ws_slide(&test.graph, &sliding, x, w), (double[]){1, 23, 40}, 0));
    ws_graph_free(&test.graph);
}

static void pooling_takes_the_first_greatest_or_the_last_nan(void)
{
    sample test = {0};
    const ws_sliding sliding = {WS_MAX_POOL, WS_F64, 1, 1, 1, 1, {{1, 1, 0, 1, 1, 1}, {3, 3, 0, 1, 9, 3}}};
    ws_id x = sample_given(&test, SIZES(1, 1, 1, 9),
                           (double[]){1, 5, 5, NAN, NAN, 9, -INFINITY, -INFINITY, -INFINITY});
    ws_id places = sample_given(&test, SIZES(1, 1, 1, 9), (double[]){0, 1, 2, 3, 4, 5, 6, 7, 8});
    CU_ASSERT(sample_near(&test, ws_slide(&test.graph, &sliding, x, places), (double[]){1, 4, 6}, 0));
    ws_graph_free(&test.graph);
}

static bool is_valid(ws_sliding sliding)
{
    sample test = {0};
    on_random_operands(&test, sliding, sliding.op);
    bool valid = ws_verify(&test.graph, NULL) == WS_OK;
    ws_graph_free(&test.graph);
    return valid;
}

static void the_verifier_refuses_bad_windows(void)
{
    CU_ASSERT(is_valid(convolution) && is_valid(pooling));
    ws_sliding bad[] = {convolution, convolution, convolution, convolution, pooling, pooling, pooling};
    bad[0].groups = 4;
    bad[1].axes[0].stride = 0;
    bad[2].axes[1].padding = -1;
    bad[3].images = 0;
    bad[4].axes[0].padding = 2;
    bad[5].axes[1].y_size = 3;
    bad[6].groups = 1;
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
        CU_ASSERT_FALSE(is_valid(bad[i]));
}

WS_SUITE("sliding", WS_TEST(derivatives_match_finite_differences),
         WS_TEST(a_convolution_does_not_flip_its_weight),
         WS_TEST(pooling_takes_the_first_greatest_or_the_last_nan), WS_TEST(the_verifier_refuses_bad_windows))
