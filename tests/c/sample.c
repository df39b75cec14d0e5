#include "sample.h"

#include <CUnit/CUnit.h>
#include <math.h>
#include <stdio.h>

#include "reference.h"

double sample_uniform(sample *from, double low, double high)
{
    from->seed = from->seed * 6364136223846793005U + 1442695040888963407U;
    return low + (high - low) * ldexp((double)(from->seed >> 11U), -53);
}

ws_id sample_given(sample *from, const ws_shape *shape, const double *values)
{
    CU_ASSERT_FATAL(from->count < SAMPLE_INPUTS && ws_shape_elements(shape) <= SAMPLE_ELEMENTS);
    int slot = from->count++;
    for (int64_t i = 0; i < ws_shape_elements(shape); i++)
        from->data[slot][i] = values[i];
    return from->inputs[slot] = ws_input(&from->graph, slot, WS_F64, shape, NULL);
}

ws_id sample_random(sample *from, const ws_shape *shape, double low, double high)
{
    double values[SAMPLE_ELEMENTS];
    for (int i = 0; i < SAMPLE_ELEMENTS; i++)
        values[i] = sample_uniform(from, low, high);
    return sample_given(from, shape, values);
}

void sample_read(sample *from, ws_id id, double *values)
{
    CU_ASSERT_FATAL(id != WS_NONE && ws_elements(&from->graph, id) <= SAMPLE_ELEMENTS);
    ws_graph graph = {0};
    CU_ASSERT_FATAL(ws_graph_copy(&graph, &from->graph));
    ws_output(&graph, from->count, ws_cast(&graph, id, WS_F64), WS_FRESH, NULL);
    ws_error error;
    ws_status status = ws_verify(&graph, &error);
    if (status != WS_OK) printf("\n%s\n", error.message);
    CU_ASSERT_EQUAL_FATAL(status, WS_OK);
    void *buffers[SAMPLE_INPUTS + 1];
    for (int slot = 0; slot < from->count; slot++)
        buffers[slot] = from->data[slot];
    buffers[from->count] = values;
    CU_ASSERT_EQUAL(reference_run(&graph, &(ws_bindings){.buffers = buffers}), WS_OK);
    ws_graph_free(&graph);
}

bool sample_near(sample *from, ws_id id, const double *expected, double tolerance)
{
    double values[SAMPLE_ELEMENTS];
    sample_read(from, id, values);
    for (int64_t i = 0; i < ws_elements(&from->graph, id); i++) {
        if (fabs(values[i] - expected[i]) <= tolerance * fmax(1, fabs(expected[i]))) continue;
        printf("\nelement %d of v%d is %.17g, not %.17g\n", (int)i, id, values[i], expected[i]);
        return false;
    }
    return true;
}
