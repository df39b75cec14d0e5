#include "capture/session/session.h"

#include "capture/execute/cuda.h"
#include "capture/flush/flush.h"
#include "capture/record/collective.h"
#include "capture/record/grads.h"
#include "capture/tape/tape.h"
#include "ir/build.h"
#include "module/observer.h"

_Thread_local ws_session *ws_active;

static uint64_t last_serial;
static ws_session *spare; /* kept for its arrays, so that a warm call allocates none */

enum { LARGEST_SPARE = 50000, MOST_DROPPED_BYTES = 1 << 30 };

ws_session *ws_session_begin(ws_compiled_function *step)
{
    ws_session *session = spare ? spare : ws_allocate(1, sizeof *session);
    if (!session) return NULL;
    spare = NULL;
    session->step = step;
    session->outer = ws_active;
    session->serial = session->epoch = ++last_serial;
    session->hooked = session->communicates = session->in_step = false;
    session->signature = WS_NONE;
    session->costs = (ws_call_costs){0};
    return ws_active = session;
}

void ws_session_reset(ws_session *session)
{
    session->epoch = ++last_serial;
    session->may_fail = false;
    session->flush_soon = NULL;
    session->noted = 0;
    if (session->origins) (void)PyList_SetSlice(session->origins, 0, PY_SSIZE_T_MAX, NULL);
    session->placement = (ws_placement){0};
    ws_graph_clear(&session->graph);
    ws_memory_clear(&session->memory);
    ws_map_clear(&session->journaled);
    ws_prechecks_clear(&session->prechecks);
    session->scalars.count = session->unweighed_bytes = 0;
    while (session->slots.count)
        Py_DECREF(session->slots.items[--session->slots.count].owner);
    while (session->checks.count)
        Py_DECREF(session->checks.items[--session->checks.count].object);
    while (session->delegates.count)
        Py_DECREF(session->delegates.items[--session->delegates.count].object);
    while (session->journal.count)
        Py_DECREF(session->journal.items[--session->journal.count].undo);
}

void ws_session_free(ws_session *session)
{
    ws_prechecks_free(&session->prechecks);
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

int ws_session_end(ws_session *session, ws_call_costs *costs)
{
    ws_exception raised = ws_set_aside();
    ws_active = NULL;
    ws_tape_drop_views(session);
    ws_drop_spent_grads(session);
    int status = ws_flush(session);
    if (ws_hand_over_reductions(session)) status = -1;
    Py_CLEAR(session->reductions);
    ws_active = session->outer;
    ws_tape_close(session);
    Py_CLEAR(session->tentative);
    Py_CLEAR(session->origins);
    ws_compiled_function *step = session->step;
    *costs = session->costs;
    step->graphs = costs->graphs;
    step->interpreted = costs->interpreted;
    Py_XSETREF(step->breaks, session->breaks);
    Py_XSETREF(step->delegated, session->delegated);
    session->breaks = session->delegated = NULL;
    if (spare || session->graph.nodes.capacity > LARGEST_SPARE)
        ws_session_free(session);
    else
        spare = session;
    ws_raise_again(raised);
    return status;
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

static int append(PyObject **list, PyObject *item)
{
    return *list || (*list = PyList_New(0)) ? PyList_Append(*list, item) : -1;
}

static int settle_break(ws_session *session)
{
    PyObject *found = session->tentative;
    session->tentative = NULL;
    int status = append(&session->breaks, found);
    if (!status && session->step->fullgraph)
        status = ws_steal_status(PyObject_CallOneArg(ws_host.refuse, found));
    Py_DECREF(found);
    return status;
}

int ws_before_recording(ws_session *session)
{
    return session->tentative ? settle_break(session) : 0;
}

/* The graph holds its inputs, which eager would free as the step drops them: a loop's batches, say. */
static int weigh_dropped_inputs(ws_session *session)
{
    session->unweighed_bytes = 0;
    PyObject *storages = PyList_New((Py_ssize_t)session->slots.count);
    for (size_t i = 0; storages && i < session->slots.count; i++)
        PyList_SET_ITEM(storages, i, Py_NewRef(session->slots.items[i].owner));
    PyObject *bytes = PyObject_CallFunction(ws_host.dropped_bytes, "N", storages);
    if (bytes && PyLong_AsSize_t(bytes) >= MOST_DROPPED_BYTES)
        session->flush_soon = "the graph holds too many tensors that the step has dropped";
    return ws_steal_status(bytes);
}

int ws_after_recording(ws_session *session)
{
    if (session->graph.failed) return ws_no_memory();
    session->costs.operators++;
    if (session->placement.device && ws_note_stream(session)) return -1;
    if (session->placement.device && session->step->is_dry_run) session->flush_soon = "a tensor is on a GPU";
    if (session->unweighed_bytes >= MOST_DROPPED_BYTES / 2 && weigh_dropped_inputs(session)) return -1;
    if (session->origins && ws_note_origin(session, NULL)) return -1;
    if (ws_count(&session->graph) > WS_NODE_LIMIT) session->flush_soon = "the graph reached its size limit";
    if (session->prechecks.waiting.count && !session->flush_soon && ws_precheck(session)) return -1;
    return session->flush_soon ? ws_break(session, session->flush_soon, NULL, true) : 0;
}

static PyObject *locate_break(const char *reason, const ws_call *call)
{
    if (!call) return PyObject_CallFunction(ws_host.locate, "s", reason);
    return PyObject_CallFunction(ws_host.locate_break, "sOOO", reason, call->function, call->args,
                                 call->kwargs ? call->kwargs : Py_None);
}

int ws_break(ws_session *session, const char *reason, const ws_call *call, bool tentative)
{
    if (session->step->is_dry_run)
        return ws_steal_status(
            PyObject_CallMethod(session->step->observer, "refuse", "(N)", locate_break(reason, call)));
    int graphs = session->costs.graphs;
    if (ws_flush(session)) return -1;
    if (session->costs.graphs == graphs) return 0;
    PyObject *found = locate_break(reason, call);
    if (!found) return -1;
    Py_XSETREF(session->tentative, found);
    return tentative ? 0 : settle_break(session);
}

int ws_stop_recording(ws_session *session, PyObject *found)
{
    if (session->step->is_dry_run)
        return ws_break(session, "a distributed model needs its other ranks", NULL, false);
    if (ws_steal_status(PyObject_CallNoArgs(ws_host.remove_modes))) return -1;
    ws_active = NULL;
    return ws_flush(session) ? -1 : append(&session->breaks, found);
}

int ws_note_delegated(ws_session *session, PyObject *delegate)
{
    session->costs.delegates++;
    PyObject *found = PyObject_CallFunction(ws_host.locate, "sO", "{}", delegate);
    int status = found ? append(&session->delegated, found) : -1;
    Py_XDECREF(found);
    return status;
}
