/* Copies small messages to a GPU without waiting for it.
 *
 * Only a copy from pinned memory is sure not to wait, and it reads that memory at some later time. So
 * messages take turns in a ring of pinned buffers, and an event says when each is free again. */
#pragma once

#include "runtime/cuda/nvidia.h"

enum { WS_UPLOADS_AHEAD = 16 }; /* of the GPU. The host waits before it makes another */

/* Start it zeroed. It is never freed. */
typedef struct {
    void *memory;
    size_t buffer_bytes;
    ws_event copied[WS_UPLOADS_AHEAD];
    int next;
} ws_upload_ring;

/* The caller has entered the GPU, and may change `message` as soon as this returns. */
void ws_upload(ws_upload_ring *ring, void *to, const void *message, size_t bytes, ws_stream stream,
               ws_outcome *outcome);
