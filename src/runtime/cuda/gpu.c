#include "runtime/cuda/gpu.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { MOST_GPUS = 128 }; /* PyTorch's ordinals are signed bytes */

struct ws_retired {
    ws_retired *next;
    ws_module module;
    ws_replayable graph;
};

static ws_gpu gpus[MOST_GPUS];
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

static void open_gpu(ws_gpu *gpu, int ordinal, ws_outcome *outcome)
{
    int device = 0, major = 0, minor = 0;
    if (!WS_CALL(outcome, cuInit, 0) || !WS_CALL(outcome, cuDeviceGet, &device, ordinal) ||
        !WS_CALL(outcome, cuDeviceGetAttribute, &major, WS_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                 device) ||
        !WS_CALL(outcome, cuDeviceGetAttribute, &minor, WS_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                 device) ||
        !WS_CALL(outcome, cuDevicePrimaryCtxRetain, &gpu->context, device))
        return;
    gpu->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (!ws_gpu_enter(gpu, outcome)) return;
    if (WS_CALL(outcome, cuStreamCreate, &gpu->capturing, WS_CU_STREAM_NON_BLOCKING) &&
        WS_CALL(outcome, cuStreamCreate, &gpu->lent, WS_CU_STREAM_NON_BLOCKING))
        gpu->architecture = 10 * major + minor;
    ws_gpu_leave(gpu, outcome);
}

ws_gpu *ws_gpu_numbered(int ordinal, ws_outcome *outcome)
{
    if (ordinal < 0 || ordinal >= MOST_GPUS || !ws_nvidia.cublasLtMatmul) {
        outcome->status = ws_fail(&outcome->error, WS_UNSUPPORTED, "CUDA is not open for GPU %d", ordinal);
        return NULL;
    }
    pthread_mutex_lock(&opening);
    if (!gpus[ordinal].architecture) open_gpu(&gpus[ordinal], ordinal, outcome);
    pthread_mutex_unlock(&opening);
    return outcome->status ? NULL : &gpus[ordinal];
}

bool ws_gpu_enter(ws_gpu *gpu, ws_outcome *outcome)
{
    if (!WS_CALL(outcome, cuCtxPushCurrent_v2, gpu->context)) return false;
    pthread_mutex_lock(&gpu->lock);
    return true;
}

void ws_gpu_leave(ws_gpu *gpu, ws_outcome *outcome)
{
    ws_context popped = NULL;
    pthread_mutex_unlock(&gpu->lock);
    WS_CALL_ANYWAY(outcome, cuCtxPopCurrent_v2, &popped);
}

void ws_gpu_retire(ws_gpu *gpu, ws_module module, ws_replayable graph)
{
    ws_retired *entry = module || graph ? malloc(sizeof *entry) : NULL;
    if (!entry) return;
    *entry = (ws_retired){atomic_load(&gpu->retired), module, graph};
    while (!atomic_compare_exchange_weak(&gpu->retired, &entry->next, entry)) {
    }
}

void ws_gpu_sweep(ws_gpu *gpu, ws_outcome *outcome)
{
    if (!atomic_load(&gpu->retired)) return;
    ws_retired *entries = atomic_exchange(&gpu->retired, NULL);
    (void)WS_CALL(outcome, cuCtxSynchronize, );
    /* Graphs go before the modules whose kernels they hold. */
    for (const ws_retired *entry = entries; entry; entry = entry->next)
        if (entry->graph) (void)WS_CALL(outcome, cuGraphExecDestroy, entry->graph);
    while (entries) {
        ws_retired *entry = entries;
        if (entry->module) (void)WS_CALL(outcome, cuModuleUnload, entry->module);
        entries = entry->next;
        free(entry);
    }
}
