#include "runtime/cuda/upload.h"

#include <string.h>

enum { LEAST_BUFFER_BYTES = 1 << 14 };

static bool make_room(ws_upload_ring *ring, size_t bytes, ws_outcome *outcome)
{
    for (ws_event *event = ring->copied; event < ring->copied + WS_UPLOADS_AHEAD; event++) {
        ws_event made = *event;
        if (!(made ? WS_CALL(outcome, cuEventSynchronize, made)
                   : WS_CALL(outcome, cuEventCreate, &made, WS_CU_EVENT_DISABLE_TIMING)))
            return false;
        *event = made;
    }
    size_t grown = LEAST_BUFFER_BYTES;
    while (grown < bytes)
        grown *= 2;
    void *old = ring->memory, *memory = NULL;
    if (!WS_CALL(outcome, cuMemHostAlloc, &memory, grown * WS_UPLOADS_AHEAD, 0)) return false;
    ring->memory = memory;
    ring->buffer_bytes = grown;
    return !old || WS_CALL(outcome, cuMemFreeHost, old);
}

void ws_upload(ws_upload_ring *ring, void *to, const void *message, size_t bytes, ws_stream stream,
               ws_outcome *outcome)
{
    if (bytes > ring->buffer_bytes && !make_room(ring, bytes, outcome)) return;
    ws_event copied = ring->copied[ring->next];
    if (!WS_CALL(outcome, cuEventSynchronize, copied)) return;
    void *buffer = memcpy((char *)ring->memory + ring->next * ring->buffer_bytes, message, bytes);
    if (!WS_CALL(outcome, cuMemcpyHtoDAsync_v2, (uintptr_t)to, buffer, bytes, stream)) return;
    if (!WS_CALL(outcome, cuEventRecord, copied, stream))
        WS_CALL_ANYWAY(outcome, cuStreamSynchronize, stream);
    ring->next = (ring->next + 1) % WS_UPLOADS_AHEAD;
}
