#include "capture/flush/breaks.h"

#include "capture/execute/backend.h"
#include "capture/flush/flush.h"
#include "capture/flush/precheck.h"

enum { MOST_DROPPED_BYTES = 1 << 30 };

static int settle_break(ws_session *session)
{
    PyObject *found = session->tentative;
    session->tentative = NULL;
    int status = ws_append_item(&session->breaks, found);
    if (!status && session->runner->fullgraph)
        status = ws_steal_status(PyObject_CallOneArg(ws_py_reports.refuse, found));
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
    PyObject *bytes = PyObject_CallFunction(ws_py_storages.dropped_bytes, "N", storages);
    if (bytes && PyLong_AsSize_t(bytes) >= MOST_DROPPED_BYTES) session->flush_soon = WS_TOO_MUCH_DROPPED;
    return ws_steal_status(bytes);
}

int ws_after_recording(ws_session *session, PyObject *function)
{
    if (session->graph.failed) return ws_no_memory();
    session->costs.operators++;
    const ws_backend *backend = ws_backend_of(session->placement.device);
    if (backend->note_call && backend->note_call(session)) return -1;
    if (session->unweighed_bytes >= MOST_DROPPED_BYTES / 2 && weigh_dropped_inputs(session)) return -1;
    WS_NOTIFY(session, recorded, function);
    if (PyErr_Occurred()) return -1;
    if (ws_count(&session->graph) > WS_NODE_LIMIT) session->flush_soon = WS_TOO_MANY_NODES;
    if (session->prechecks.waiting.count && !session->flush_soon && ws_precheck(session)) return -1;
    return session->flush_soon ? ws_break(session, session->flush_soon, NULL, true) : 0;
}

PyObject *ws_locate(ws_reason reason, const ws_call *call)
{
    if (!call) return PyObject_CallFunction(ws_py_reports.locate_break, "i", reason);
    return PyObject_CallFunction(ws_py_reports.locate_break, "iOOO", reason, call->function, call->args,
                                 call->kwargs ? call->kwargs : Py_None);
}

/* A step that reads a value does so in the same place on each call, and Python takes long to say where. */
static PyObject *locate_read(const ws_call *call)
{
    enum { REMEMBERED = 16 };
    static struct {
        PyObject *code, *function, *found;
        int offset;
    } reads[REMEMBERED];
    PyFrameObject *frame = PyEval_GetFrame();
    if (!frame) return ws_locate(WS_NEEDS_VALUE, call);
    PyCodeObject *code = PyFrame_GetCode(frame);
    int offset = PyFrame_GetLasti(frame);
    __typeof__(*reads) *read = &reads[offset / 2 % REMEMBERED];
    bool is_known =
        read->code == (PyObject *)code && read->offset == offset && read->function == call->function;
    PyObject *found = is_known ? Py_NewRef(read->found) : ws_locate(WS_NEEDS_VALUE, call);
    if (found && !is_known &&
        !PyUnicode_Compare(PyTuple_GET_ITEM(found, 1), code->co_filename)) { /* and not a caller's file */
        Py_XSETREF(read->code, Py_NewRef(code));
        Py_XSETREF(read->function, Py_NewRef(call->function));
        Py_XSETREF(read->found, Py_NewRef(found));
        read->offset = offset;
    }
    Py_DECREF(code);
    return found;
}

int ws_break(ws_session *session, ws_reason reason, const ws_call *call, bool tentative)
{
    WS_NOTIFY(session, breaking, reason, call);
    if (PyErr_Occurred()) return -1;
    int graphs = session->costs.graphs;
    if (ws_flush(session)) return -1;
    if (session->costs.graphs == graphs) return 0;
    PyObject *found = reason == WS_NEEDS_VALUE && call ? locate_read(call) : ws_locate(reason, call);
    if (!found) return -1;
    Py_XSETREF(session->tentative, found);
    return tentative ? 0 : settle_break(session);
}

int ws_stop_recording(ws_session *session, PyObject *found)
{
    WS_NOTIFY(session, breaking, WS_REST_IS_EAGER, NULL);
    if (PyErr_Occurred() || ws_steal_status(PyObject_CallNoArgs(ws_py_modes.remove_modes))) return -1;
    ws_active = NULL;
    session->has_stopped = true;
    return ws_flush(session) ? -1 : ws_append_item(&session->breaks, found);
}
