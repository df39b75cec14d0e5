#include "capture/session/session.h"

#include "ir/build.h"

_Thread_local ws_session *ws_active;
ws_runner *ws_default_runner;

static uint64_t last_serial;
static ws_session *spare; /* kept for its arrays, so that a warm call allocates none */

enum { LARGEST_SPARE = 50000 };

ws_session *ws_session_begin(ws_runner *runner)
{
    ws_session *session = spare ? spare : ws_allocate(1, sizeof *session);
    if (!session) return NULL;
    spare = NULL;
    session->runner = runner;
    session->listeners = NULL;
    session->outer = ws_active;
    session->serial = session->epoch = ++last_serial;
    session->hooked = session->communicates = session->matches_ranks = session->is_provisional = false;
    session->has_stopped = false;
    session->signature = WS_NONE;
    session->costs = (ws_call_costs){0};
    return ws_active = session;
}

void ws_session_reset(ws_session *session)
{
    session->flushed_epoch = session->epoch;
    session->epoch = ++last_serial;
    session->may_fail = false;
    session->flush_soon = WS_NO_REASON;
    session->placement = (ws_placement){0};
    ws_graph_clear(&session->graph);
    ws_memory_clear(&session->memory);
    ws_map_clear(&session->journaled);
    ws_map_clear(&session->prechecks.computed);
    session->prechecks.waiting.count = session->scalars.count = session->unweighed_bytes = 0;
    while (session->prechecks.stored.count)
        Py_DECREF(session->prechecks.stored.items[--session->prechecks.stored.count].object);
    while (session->slots.count)
        Py_DECREF(session->slots.items[--session->slots.count].owner);
    while (session->checks.count)
        Py_DECREF(session->checks.items[--session->checks.count].object);
    while (session->delegates.count)
        Py_DECREF(session->delegates.items[--session->delegates.count].object);
    while (session->journal.count)
        Py_DECREF(session->journal.items[--session->journal.count].undo);
}

static void session_free(ws_session *session) /* NOLINT(misc-no-recursion): a side graph has none */
{
    if (session->prechecks.side) session_free(session->prechecks.side);
    free(session->prechecks.waiting.items);
    free(session->prechecks.stored.items);
    ws_map_free(&session->prechecks.computed);
    ws_graph_free(&session->graph);
    ws_memory_free(&session->memory);
    ws_arguments_free(&session->arguments);
    ws_map_free(&session->journaled);
    ws_map_free(&session->view_index);
    free(session->slots.items);
    free(session->scalars.items);
    free(session->checks.items);
    free(session->delegates.items);
    free(session->journal.items);
    free(session->views.items);
    free((void *)session->spent_grads.items);
    free(session->renamed.items);
    PyMem_Free(session);
}

void ws_session_release(ws_session *session)
{
    if (spare || session->graph.nodes.capacity > LARGEST_SPARE)
        session_free(session);
    else
        spare = session;
}

void ws_listen(ws_session *session, ws_listener *listener, const ws_listener_events *events)
{
    *listener = (ws_listener){events, session, session->listeners};
    session->listeners = listener;
}

void ws_stop_listening(ws_listener *listener)
{
    ws_listener **link = &listener->session->listeners;
    while (*link != listener)
        link = &(*link)->next;
    *link = listener->next;
}

ws_id ws_add_scalar(ws_session *session, double number)
{
    if (!WS_PUSH(session->scalars, number)) session->graph.failed = true;
    return ws_scalar(&session->graph, (int64_t)session->scalars.count - 1);
}

int ws_add_slot(ws_session *session, const ws_tensor_desc *layout, PyObject *owner)
{
    if (!WS_PUSH(session->slots, (ws_slot){layout->data, ws_span(layout), owner, layout->device}))
        return ws_no_memory();
    if (!session->placement.device) session->placement.device = layout->device;
    session->placement.several_devices |= layout->device && layout->device != session->placement.device;
    Py_INCREF(owner);
    return (int)session->slots.count - 1;
}

int ws_hand_over_reductions(ws_session *session)
{
    if (!session->reductions) return 0;
    ws_exception raised = ws_set_aside();
    int status = ws_steal_status(PyObject_CallMethod(session->reductions, "hand_over", NULL));
    ws_raise_again(raised);
    return status;
}
