#include "gpu_trial.h"

#include <CUnit/Basic.h>
#include <stdlib.h>
#include <string.h>

#include "ir/strides.h"
#include "reference.h"

ws_status gpu_trial_try_compiling(gpu_trial *gpu)
{
    const char *const names[] = {DOUBLES_LIBRARY, DOUBLES_LIBRARY, DOUBLES_LIBRARY, DOUBLES_LIBRARY};
    CU_ASSERT_FATAL(gpu->test.slots <= GPU_TRIAL_SLOTS && ws_nvidia_open(names, NULL) == WS_OK);
    ws_error error = {""};
    ws_status status = ws_gpu_compile(&gpu->test.graph, gpu->on_host, gpu->test.slots, &gpu->settings,
                                      &gpu->program, &error);
    if (status != WS_OK && !doubles_failing_call) printf("\n%s\n", error.message);
    return status;
}

const ws_gpu_report *gpu_trial_compile(gpu_trial *gpu)
{
    CU_ASSERT_EQUAL_FATAL(gpu_trial_try_compiling(gpu), WS_OK);
    return ws_gpu_report_of(gpu->program);
}

static bool delegate_on_host(void *host, int64_t slot, const ws_buffer *operands, int operand_count,
                             const ws_buffer *results, int result_count)
{
    const ws_bindings *original = host;
    ws_buffer reached[operand_count + result_count + 1];
    for (int i = 0; i < operand_count + result_count; i++) {
        reached[i] = i < operand_count ? operands[i] : results[i - operand_count];
        if (ws_shape_elements(&reached[i].shape)) reached[i].data = doubles_reach(reached[i].data, 1);
    }
    return original->delegate(original->host, slot, reached, operand_count, reached + operand_count,
                              result_count);
}

/* Each slot's bytes, or 0 if it lies in the memory of the earlier slot that `owners` gives. */
static void measure_slots(const gpu_trial *gpu, void *const *buffers, size_t *bytes, size_t *sizes,
                          int64_t *owners)
{
    const ws_graph *graph = &gpu->test.graph;
    for (ws_id id = 0; id < ws_count(graph); id++) {
        if (ws_op_of(graph, id) != WS_INPUT && ws_op_of(graph, id) != WS_OUTPUT) continue;
        int64_t slot = ws_attrs(graph, id)[0], owner = 0;
        while (buffers[owner] != buffers[slot])
            owner++;
        ws_shape shape = ws_shape_of(graph, id);
        ws_layout layout = ws_slot_layout(graph, id);
        sizes[owners[slot] = owner] = ws_dtypes[ws_dtype_of(graph, id)].bytes;
        size_t reach = (size_t)ws_layout_reach(&shape, &layout) * sizes[owner];
        if (reach > bytes[owner] && !gpu->on_host[slot]) bytes[owner] = reach;
    }
}

static ws_status run(const void *subject, const ws_bindings *bindings)
{
    gpu_trial *gpu = (gpu_trial *)subject;
    size_t bytes[GPU_TRIAL_SLOTS] = {0}, sizes[GPU_TRIAL_SLOTS] = {0};
    int64_t owners[GPU_TRIAL_SLOTS] = {0};
    void *buffers[GPU_TRIAL_SLOTS];
    measure_slots(gpu, bindings->buffers, bytes, sizes, owners);
    for (int64_t slot = 0; slot < gpu->test.slots; slot++) {
        size_t shift = gpu->misaligned ? sizes[slot] : 0;
        buffers[slot] = gpu->on_host[slot]    ? bindings->buffers[slot]
                        : owners[slot] < slot ? buffers[owners[slot]]
                                              : NULL;
        if (!bytes[slot]) continue;
        void *old = gpu->memories[slot];
        if (!old || gpu->restless) gpu->memories[slot] = doubles_allocate(shift + bytes[slot]);
        if (gpu->restless) doubles_free(old);
        buffers[slot] = (char *)gpu->memories[slot] + shift;
        memcpy(doubles_reach(buffers[slot], bytes[slot]), bindings->buffers[slot], bytes[slot]);
    }
    ws_bindings on_gpu = {.buffers = buffers,
                          .scalars = bindings->scalars,
                          .symbols = gpu->settings.sizing ? gpu->settings.sizing->example : NULL,
                          .delegate = delegate_on_host,
                          .host = (void *)bindings};
    int64_t needed = ws_gpu_prepare(gpu->program, &on_gpu);
    if (needed != gpu->workspace_bytes) {
        doubles_free(gpu->workspace);
        gpu->workspace = doubles_allocate((size_t)(gpu->workspace_bytes = needed));
    }
    memset(doubles_reach(gpu->workspace, (size_t)needed), 0xFF, (size_t)needed);
    gpu->status = ws_gpu_run(gpu->program, &on_gpu, NULL, (ws_stream)doubles_stream, gpu->workspace, NULL);
    doubles_finish();
    for (int64_t slot = 0; slot < gpu->test.slots; slot++)
        if (bytes[slot] && gpu->status != WS_INVALID)
            memcpy(bindings->buffers[slot], doubles_reach(buffers[slot], bytes[slot]), bytes[slot]);
    return gpu->may_fail && gpu->status != WS_OK ? reference_run(&gpu->test.graph, bindings) : gpu->status;
}

bool gpu_trial_agrees(gpu_trial *gpu)
{
    return trial_agrees(&gpu->test, run, gpu, 1);
}

const ws_gpu_report *gpu_trial_check(gpu_trial *gpu)
{
    const ws_gpu_report *report = gpu_trial_compile(gpu);
    CU_ASSERT_FATAL(gpu_trial_agrees(gpu));
    CU_ASSERT_FATAL(gpu_trial_agrees(gpu));
    return report;
}

void gpu_trial_free(gpu_trial *gpu)
{
    for (int slot = 0; slot < GPU_TRIAL_SLOTS; slot++)
        doubles_free(gpu->memories[slot]);
    doubles_free(gpu->workspace);
    ws_gpu_program_free(gpu->program);
    ws_graph_free(&gpu->test.graph);
}
