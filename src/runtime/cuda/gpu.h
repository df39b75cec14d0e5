/* What the programs on one GPU share. It lives as long as the process, in the context that PyTorch uses. */
#pragma once

#include <pthread.h>

#include "runtime/cuda/upload.h"

typedef struct ws_retired ws_retired;

typedef struct {
    int architecture; /* 80 for sm_80 */
    ws_context context;
    ws_stream capturing, lent; /* for our captures and the host's: PyTorch's default stream cannot capture */
    ws_blas blas; /* our own, since PyTorch resets the state of its handles; NULL until a product needs it */
    ws_upload_ring uploads;
    pthread_mutex_t lock;
    _Atomic(ws_retired *) retired;
} ws_gpu;

/* NULL on failure. */
ws_gpu *ws_gpu_numbered(int ordinal, ws_outcome *outcome);

/* Takes the lock and makes the context current. Leave only if this is true. */
bool ws_gpu_enter(ws_gpu *gpu, ws_outcome *outcome);
void ws_gpu_leave(ws_gpu *gpu, ws_outcome *outcome);

/* Hands over a module or a graph, either of which may be NULL, to be destroyed by the next sweep. This calls
 * no CUDA, so it is safe in a forked child, at exit, and while the user captures a stream. */
void ws_gpu_retire(ws_gpu *gpu, ws_module module, ws_replayable graph);
/* Waits for the GPU, if anything was retired. The caller has entered it. */
void ws_gpu_sweep(ws_gpu *gpu, ws_outcome *outcome);
