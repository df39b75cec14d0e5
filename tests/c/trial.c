#include "trial.h"

#include <CUnit/Basic.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ir/build.h"
#include "ir/strides.h"
#include "reference.h"

enum { SCALARS = 64, MARGIN = 4 };

uint64_t trial_random(trial *test, uint64_t limit)
{
    test->seed = test->seed * 6364136223846793005U + 1442695040888963407U;
    return (test->seed >> 24U) % limit;
}

ws_id trial_input(trial *test, ws_dtype dtype, const ws_shape *shape)
{
    return ws_input(&test->graph, test->slots++, dtype, shape, NULL);
}

void trial_output(trial *test, ws_id value, ws_id overwrites)
{
    ws_layout layout = overwrites < 0 ? (ws_layout){0} : ws_slot_layout(&test->graph, overwrites);
    ws_output(&test->graph, test->slots++, value, overwrites, overwrites < 0 ? NULL : layout.strides);
}

static int64_t address_of(const ws_buffer *buffer, int64_t flat)
{
    int64_t at = 0;
    for (int axis = buffer->shape.rank - 1; axis >= 0; flat /= buffer->shape.sizes[axis--])
        at += flat % buffer->shape.sizes[axis] * buffer->strides[axis];
    return at;
}

static bool negate(void *host, int64_t slot, const ws_buffer *operands, int operand_count,
                   const ws_buffer *results, int result_count)
{
    (void)host;
    for (int i = 0; i < operand_count && i < result_count; i++)
        for (int64_t at = 0; at < ws_shape_elements(&results[i].shape); at++)
            reference_write(
                results[i].data, results[i].dtype, address_of(&results[i], at),
                -reference_read(operands[i].data, operands[i].dtype, address_of(&operands[i], at)));
    return slot % 2 == 0;
}

/* One slot's memory, twice over. A slot that shares another's has no elements of its own. */
typedef struct {
    ws_dtype dtype;
    int64_t elements;
    bool fresh;
} extent;

static double random_element(trial *test, ws_dtype dtype)
{
    if (!ws_is_float(dtype)) return (double)trial_random(test, dtype == WS_BOOL ? 2 : 4);
    return test->exact ? (double)trial_random(test, 7) - 3 : (double)(1 + trial_random(test, 1023)) / 1024;
}

static void bind(trial *test, extent *extents, void **buffers[2])
{
    const ws_graph *graph = &test->graph;
    for (ws_id id = 0; id < ws_count(graph); id++) {
        ws_op op = ws_op_of(graph, id);
        if (op != WS_INPUT && op != WS_OUTPUT) continue;
        int64_t slot = ws_attrs(graph, id)[0],
                overwrites = op == WS_OUTPUT ? ws_attrs(graph, id)[1] : WS_FRESH;
        if (overwrites != WS_FRESH) {
            for (int copy = 0; copy < 2; copy++)
                buffers[copy][slot] =
                    buffers[copy][overwrites < 0 ? 0 : ws_attrs(graph, (ws_id)overwrites)[0]];
            continue;
        }
        ws_shape shape = ws_shape_of(graph, id);
        ws_layout layout = ws_slot_layout(graph, id);
        extent *own = &extents[slot];
        *own = (extent){ws_dtype_of(graph, id),
                        ws_layout_reach(&shape, &layout) +
                            (op == WS_OUTPUT ? MARGIN : !ws_shape_elements(&shape)),
                        op == WS_OUTPUT};
        size_t bytes = (size_t)own->elements * ws_dtypes[own->dtype].bytes;
        buffers[0][slot] = malloc(bytes);
        for (int64_t at = 0; at < own->elements; at++)
            reference_write(buffers[0][slot], own->dtype, at, random_element(test, own->dtype));
        buffers[1][slot] = memcpy(malloc(bytes), buffers[0][slot], bytes);
    }
}

static bool slot_agrees(const trial *test, int64_t slot, const extent *own, void **buffers[2])
{
    double tolerance = test->exact || !ws_is_float(own->dtype) ? 0 : own->dtype == WS_F64 ? 1e-11 : 2e-4;
    for (int64_t at = 0; at < own->elements; at++) {
        double wanted = reference_read(buffers[0][slot], own->dtype, at),
               found = reference_read(buffers[1][slot], own->dtype, at);
        if (wanted == found || (isnan(wanted) && isnan(found)) ||
            fabs(wanted - found) <= tolerance * (1 + fabs(wanted)))
            continue;
        printf("\nslot %ld, element %ld: wanted %.17g, found %.17g\n", (long)slot, (long)at, wanted, found);
        return false;
    }
    return true;
}

bool trial_agrees(trial *test, trial_runner run, const void *subject, int threads)
{
    size_t slots = (size_t)test->slots + 1;
    extent *extents = calloc(slots, sizeof *extents);
    void **buffers[] = {(void **)calloc(slots, sizeof(void *)), (void **)calloc(slots, sizeof(void *))};
    double scalars[SCALARS];
    for (int i = 0; i < SCALARS; i++)
        scalars[i] = random_element(test, WS_F64);
    bind(test, extents, buffers);
    ws_bindings bindings = {
        .buffers = buffers[0], .scalars = scalars, .threads = threads, .delegate = negate};
    ws_status status = reference_run(&test->graph, &bindings);
    bindings.buffers = buffers[1];
    bool agrees = run(subject, &bindings) == status;
    for (int64_t slot = 0; slot < test->slots; slot++) {
        if (!extents[slot].elements) continue;
        if (status == WS_OK || !extents[slot].fresh)
            agrees = agrees && slot_agrees(test, slot, &extents[slot], buffers);
        free(buffers[0][slot]);
        free(buffers[1][slot]);
    }
    free(extents);
    free((void *)buffers[0]);
    free((void *)buffers[1]);
    return agrees;
}

static ws_status run_program(const void *program, const ws_bindings *bindings)
{
    return ws_program_run((ws_program *)program, bindings);
}

ws_program *trial_compile(trial *test, const ws_target *target)
{
    ws_program *program = NULL;
    ws_error error = {""};
    if (ws_program_compile_for(&test->graph, NULL, target, &program, &error) != WS_OK)
        printf("\n%s\n", error.message);
    CU_ASSERT_PTR_NOT_NULL_FATAL(program);
    CU_ASSERT(trial_agrees(test, run_program, program, 1));
    CU_ASSERT(trial_agrees(test, run_program, program, 3));
    return program;
}
