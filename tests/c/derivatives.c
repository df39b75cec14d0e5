#include "derivatives.h"

#include <CUnit/CUnit.h>

#include "autograd/autograd.h"

/* A 0-d function of every element, with a different weight for each. It is curved, so that the second
 * derivative of a linear operator has something to carry. */
static ws_id summarise(ws_graph *graph, ws_id value)
{
    ws_shape flat = {1, {ws_elements(graph, value)}};
    ws_id phases = ws_cast(graph, ws_shaped(graph, WS_IOTA, WS_I64, &flat, 0, NULL, NULL), WS_F64);
    ws_id waves = ws_unary(graph, WS_SIN, ws_binary(graph, WS_ADD, ws_reshape(graph, value, &flat), phases));
    return ws_reshape(graph, ws_reduce(graph, WS_SUM, waves, 1), &(ws_shape){0});
}

static void finite_differences(sample *test, ws_id loss, int slot, double *slopes)
{
    const double step = 1e-6;
    for (int64_t i = 0; i < ws_elements(&test->graph, test->inputs[slot]); i++) {
        double middle = test->data[slot][i], above = 0, below = 0;
        test->data[slot][i] = middle + step;
        sample_read(test, loss, &above);
        test->data[slot][i] = middle - step;
        sample_read(test, loss, &below);
        test->data[slot][i] = middle;
        slopes[i] = (above - below) / (2 * step);
    }
}

/* Replaces `loss` with a summary of its gradients. */
static bool gradients_hold(sample *test, ws_id *loss)
{
    ws_graph *graph = &test->graph;
    double slopes[SAMPLE_INPUTS][SAMPLE_ELEMENTS];
    for (int slot = 0; slot < test->count; slot++)
        finite_differences(test, *loss, slot, slopes[slot]);
    const ws_id one = ws_const(graph, WS_F64, 1), output = *loss, length = ws_count(graph);
    for (int for_more = 0; for_more < 2; for_more++) {
        ws_id gradients[SAMPLE_INPUTS];
        ws_graph_truncate(graph, length);
        const ws_status status = (for_more ? ws_differentiate_for_more : ws_differentiate)(
            graph, 1, &output, &one, test->count, test->inputs, gradients, NULL);
        CU_ASSERT_EQUAL_FATAL(status, WS_OK);
        *loss = one;
        for (int slot = 0; slot < test->count; slot++) {
            ws_shape shape = ws_shape_of(graph, test->inputs[slot]);
            ws_id gradient = gradients[slot] == WS_NONE ? ws_full(graph, WS_F64, &shape, 0) : gradients[slot];
            ws_shape got = ws_shape_of(graph, gradient);
            if (!ws_shape_equal(&got, &shape) || !sample_near(test, gradient, slopes[slot], 1e-5))
                return false;
            *loss = ws_binary(graph, WS_ADD, *loss, summarise(graph, gradient));
        }
    }
    return true;
}

bool derivatives_hold(sample *test, ws_id result)
{
    ws_id loss = summarise(&test->graph, result);
    bool holds = true;
    for (int order = 1; order <= 2 && holds; order++)
        holds = gradients_hold(test, &loss);
    ws_graph_free(&test->graph);
    return holds;
}
