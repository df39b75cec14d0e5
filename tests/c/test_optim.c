/* Three steps of each update, with every combination of options, against the papers' formulas. */
#include <math.h>

#include "optim/optim.h"
#include "sample.h"
#include "suite.h"

enum { COUNT = 5, STEPS = 3 };

static const double lr = 0.05, beta2 = 0.6, eps = 0.01, decay = 0.3, momentum = 0.8, dampening = 0.25;

static ws_id random_tensor(sample *test, ws_dtype dtype, double *values)
{
    ws_id tensor = ws_cast(&test->graph, sample_random(test, SIZES(COUNT), -1, 1), dtype);
    sample_read(test, tensor, values);
    return tensor;
}

static bool matches(sample *test, ws_id id, ws_dtype dtype, const double *expected)
{
    return ws_dtype_of(&test->graph, id) == dtype &&
           sample_near(test, id, expected, dtype == WS_F32 ? 1e-6 : 1e-14);
}

static void check_adam(ws_adam_options options, double beta1, ws_dtype dtype)
{
    sample test = {0};
    ws_graph *graph = &test.graph;
    options.lr = ws_const(graph, WS_F64, lr);
    options.beta1 = ws_const(graph, WS_F64, beta1);
    options.beta2 = ws_const(graph, WS_F64, beta2);
    options.eps = ws_const(graph, WS_F64, eps);
    options.weight_decay = options.has_weight_decay ? ws_const(graph, WS_F64, decay) : WS_NONE;
    double p[COUNT], g[COUNT], m[COUNT] = {0}, v[COUNT] = {0}, greatest[COUNT] = {0};
    ws_id zeros = ws_full(graph, dtype, SIZES(COUNT), 0);
    ws_adam_state state = {random_tensor(&test, dtype, p), ws_const(graph, WS_F32, 0), zeros, zeros,
                           options.amsgrad ? zeros : WS_NONE};
    for (int step = 1; step <= STEPS; step++) {
        ws_adam_update(graph, &options, random_tensor(&test, dtype, g), &state);
        for (int i = 0; i < COUNT; i++) {
            if (options.maximize) g[i] = -g[i];
            if (options.has_weight_decay && options.decoupled_weight_decay) p[i] -= lr * decay * p[i];
            if (options.has_weight_decay && !options.decoupled_weight_decay) g[i] += decay * p[i];
            m[i] = beta1 * m[i] + (1 - beta1) * g[i];
            v[i] = beta2 * v[i] + (1 - beta2) * g[i] * g[i];
            greatest[i] = fmax(greatest[i], v[i]);
            double variance = (options.amsgrad ? greatest[i] : v[i]) / (1 - pow(beta2, step));
            p[i] -= lr * m[i] / (1 - pow(beta1, step)) / (sqrt(variance) + eps);
        }
    }
    CU_ASSERT(matches(&test, state.parameter, dtype, p));
    CU_ASSERT(matches(&test, state.exp_avg, dtype, m));
    CU_ASSERT(matches(&test, state.exp_avg_sq, dtype, v));
    CU_ASSERT(matches(&test, state.step, WS_F32, (double[]){STEPS}));
    CU_ASSERT(options.amsgrad ? matches(&test, state.max_exp_avg_sq, dtype, greatest)
                              : state.max_exp_avg_sq == WS_NONE);
    ws_graph_free(graph);
}

static void adam_follows_its_formula(void)
{
    for (int bits = 0; bits < 64; bits++)
        check_adam((ws_adam_options){bits & 1, bits & 2, bits & 4, .decoupled_weight_decay = bits & 8},
                   bits & 16 ? 0.9 : 0.2, bits & 32 ? WS_F32 : WS_F64);
}

static void check_sgd(ws_sgd_options options, ws_dtype dtype)
{
    sample test = {0};
    ws_graph *graph = &test.graph;
    options.lr = ws_const(graph, WS_F64, lr);
    options.momentum = options.has_momentum ? ws_const(graph, WS_F64, momentum) : WS_NONE;
    options.dampening = options.has_momentum ? ws_const(graph, WS_F64, dampening) : WS_NONE;
    options.weight_decay = options.has_weight_decay ? ws_const(graph, WS_F64, decay) : WS_NONE;
    double p[COUNT], g[COUNT], buffer[COUNT] = {0};
    ws_sgd_state state = {random_tensor(&test, dtype, p), WS_NONE};
    for (int step = 0; step < STEPS; step++) {
        ws_sgd_update(graph, &options, random_tensor(&test, dtype, g), &state);
        for (int i = 0; i < COUNT; i++) {
            if (options.maximize) g[i] = -g[i];
            if (options.has_weight_decay) g[i] += decay * p[i];
            buffer[i] = step ? momentum * buffer[i] + (1 - dampening) * g[i] : g[i];
            if (options.has_momentum) g[i] = options.nesterov ? g[i] + momentum * buffer[i] : buffer[i];
            p[i] -= lr * g[i];
        }
    }
    CU_ASSERT(matches(&test, state.parameter, dtype, p));
    CU_ASSERT(options.has_momentum ? matches(&test, state.momentum_buffer, dtype, buffer)
                                   : state.momentum_buffer == WS_NONE);
    ws_graph_free(graph);
}

static void sgd_follows_its_formula(void)
{
    for (int bits = 0; bits < 32; bits++)
        check_sgd((ws_sgd_options){bits & 1, bits & 2, bits & 4, .has_weight_decay = bits & 8},
                  bits & 16 ? WS_F32 : WS_F64);
}

static void adam_costs_one_division_and_one_root_per_element(void)
{
    ws_graph graph = {0};
    ws_id number = ws_scalar(&graph, 0), tensor = ws_input(&graph, 0, WS_F32, SIZES(COUNT), NULL);
    ws_adam_options options = {true, true, true, false, number, number, number, number, number};
    ws_adam_update(&graph, &options, tensor, &(ws_adam_state){tensor, number, tensor, tensor, tensor});
    int counts[WS_OP_COUNT] = {0};
    for (ws_id id = 0; id < ws_count(&graph); id++)
        counts[ws_op_of(&graph, id)] += ws_at(&graph, id)->rank > 0;
    CU_ASSERT_EQUAL(counts[WS_DIV], 1);
    CU_ASSERT_EQUAL(counts[WS_SQRT], 1);
    CU_ASSERT_EQUAL(counts[WS_RSQRT] + counts[WS_RECIPROCAL] + counts[WS_POW] + counts[WS_CAST], 0);
    ws_graph_free(&graph);
}

WS_SUITE("optim", WS_TEST(adam_follows_its_formula), WS_TEST(sgd_follows_its_formula),
         WS_TEST(adam_costs_one_division_and_one_root_per_element))
