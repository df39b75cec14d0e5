#include "capture/session/aside.h"

bool ws_can_compute_aside(const ws_session *session, const ws_cone *cone)
{
    const ws_graph *graph = &session->graph;
    for (int i = 0; session->placement.device && i < cone->count; i++)
        if (ws_op_of(graph, cone->ids[i]) == WS_INPUT &&
            session->slots.items[ws_attrs(graph, cone->ids[i])[0]].device)
            return false;
    return ws_can_evaluate(cone, graph);
}

void **ws_buffers_of(const ws_session *session)
{
    void **buffers = ws_allocate(session->slots.count, sizeof *buffers);
    for (size_t i = 0; buffers && i < session->slots.count; i++)
        buffers[i] = session->slots.items[i].data;
    return buffers;
}

int ws_compute_aside(const ws_session *session, const ws_cone *cone, void *result, const int64_t *strides)
{
    void **buffers = ws_buffers_of(session);
    if (!buffers) return -1;
    ws_status outcome =
        ws_evaluate_cone(cone, &session->graph, buffers, session->scalars.items, result, strides);
    PyMem_Free((void *)buffers);
    return outcome == WS_NO_MEMORY ? ws_no_memory() : outcome == WS_OK;
}

int ws_compute_tensor(ws_session *session, const ws_tensor *tensor, void *result, const int64_t *strides)
{
    int state = ws_state_of(session, tensor);
    if (state < 0 || state == WS_PENDING_ALIASED) return state < 0 ? -1 : 0;
    ws_id length = ws_count(&session->graph);
    size_t pieces = session->memory.pieces.count;
    ws_id value = ws_read(session, tensor);
    if (value == WS_NONE || session->graph.failed) return value == WS_NONE ? -1 : ws_no_memory();
    ws_cone cone = {.count = 0};
    int status = ws_extend_cone(&cone, &session->graph, value) && ws_can_compute_aside(session, &cone)
                     ? ws_compute_aside(session, &cone, result, strides)
                     : 0;
    if (session->memory.pieces.count == pieces) ws_graph_truncate(&session->graph, length);
    return status;
}
