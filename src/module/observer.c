#include "module/observer.h"

#include "capture/execute/executable.h"
#include "capture/flush/breaks.h"
#include "capture/flush/flush.h"
#include "capture/torch/interrupts.h"

static PyObject *python_half(const ws_listener *self)
{
    return ws_step_of(self->session)->observer;
}

/* Whether there are nodes that it wants an origin for. Notes on an earlier graph are dropped. */
static bool has_news(ws_observer *observer)
{
    const ws_session *session = observer->listener.session;
    if (observer->epoch != session->epoch) {
        Py_CLEAR(observer->origins);
        observer->epoch = session->epoch;
        observer->noted = 0;
    }
    return (observer->wants_origins || session->is_provisional) &&
           ws_count(&session->graph) > observer->noted;
}

/* Steals `origin`. */
static void note(ws_observer *observer, ws_id length, PyObject *origin)
{
    observer->noted = length;
    PyObject *entry = Py_BuildValue("iN", observer->noted, origin);
    if (entry) (void)ws_append_item(&observer->origins, entry);
    Py_XDECREF(entry);
}

static void on_recorded(ws_listener *self, PyObject *function)
{
    if (!has_news((ws_observer *)self)) return;
    double start = ws_seconds();
    note((ws_observer *)self, ws_count(&self->session->graph),
         PyObject_CallMethod(python_half(self), "origin", "(O)", function ? function : Py_None));
    self->session->costs.learning += ws_seconds() - start;
}

static void on_derived(ws_listener *self, uint64_t epoch, ws_id length)
{
    if (has_news((ws_observer *)self))
        note((ws_observer *)self, ws_count(&self->session->graph),
             Py_BuildValue("Ki", (unsigned long long)epoch, length));
}

static void on_keeping(ws_listener *self, PyObject **notes)
{
    ws_observer *observer = (ws_observer *)self;
    (void)has_news(observer);
    if (observer->origins) *notes = PyList_AsTuple(observer->origins);
}

/* The length of the session's graph once the region's first `length` nodes were in it. */
static ws_id pasted_length(const ws_session *session, const ws_id *renamed, ws_id length)
{
    while (length && renamed[length - 1] < session->pasted_at)
        length--;
    return length ? renamed[length - 1] + 1 : session->pasted_at;
}

static void on_pasted(ws_listener *self, PyObject *origins, const ws_id *renamed)
{
    ws_observer *observer = (ws_observer *)self;
    const ws_session *session = self->session;
    for (Py_ssize_t i = 0; has_news(observer) && !PyErr_Occurred() && i < PyTuple_GET_SIZE(origins); i++) {
        PyObject *origin = PyTuple_GET_ITEM(PyTuple_GET_ITEM(origins, i), 1);
        ws_id length = (ws_id)PyLong_AsLong(PyTuple_GET_ITEM(PyTuple_GET_ITEM(origins, i), 0));
        origin = !PyTuple_CheckExact(origin)
                     ? Py_NewRef(origin)
                     : Py_BuildValue("Ki", (unsigned long long)session->epoch,
                                     pasted_length(session, renamed,
                                                   (ws_id)PyLong_AsLong(PyTuple_GET_ITEM(origin, 1))));
        note(observer, pasted_length(session, renamed, length), origin);
    }
}

static PyObject *storages_of(const ws_session *session)
{
    PyObject *storages = PyList_New((Py_ssize_t)session->slots.count);
    for (size_t i = 0; storages && i < session->slots.count; i++) {
        const ws_slot *slot = &session->slots.items[i];
        PyObject *item = Py_BuildValue("ON", slot->owner, PyLong_FromVoidPtr(slot->data));
        if (item)
            PyList_SET_ITEM(storages, i, item);
        else
            Py_CLEAR(storages);
    }
    return storages;
}

static void on_flushing(ws_listener *self, ws_executable *executable, bool is_new)
{
    ws_observer *observer = (ws_observer *)self;
    const ws_session *session = self->session;
    ws_compiled_function *step = ws_step_of(session);
    if (executable && !is_new && !observer->wants_origins) return;
    if (!executable && session->is_provisional) return;
    (void)has_news(observer);
    double start = ws_seconds();
    ws_exception signalled = ws_defer_interrupts();
    PyObject *contents = is_new || !executable ? Py_BuildValue("NN", ws_contents_of(session, &session->graph),
                                                               storages_of(session))
                                               : Py_NewRef(Py_None);
    observer->reply = PyObject_CallMethod(
        step->observer, "running", "OOiiKNN", step, executable ? (PyObject *)executable : Py_None, is_new,
        session->costs.graphs, (unsigned long long)session->epoch,
        observer->origins ? PySequence_Tuple(observer->origins) : PyTuple_New(0), contents);
    self->session->costs.learning += ws_seconds() - start;
    ws_allow_interrupts();
    ws_raise_again(signalled);
}

static void on_flushed(ws_listener *self, bool succeeded)
{
    ws_observer *observer = (ws_observer *)self;
    if (observer->reply && observer->reply != Py_None) {
        ws_exception signalled = ws_defer_interrupts();
        (void)ws_steal_status(PyObject_CallOneArg(observer->reply, succeeded ? Py_True : Py_False));
        ws_allow_interrupts();
        ws_raise_again(signalled);
    }
    Py_CLEAR(observer->reply);
}

/* Dry runs */

static void refuse(ws_listener *self, ws_reason reason, const ws_call *call)
{
    (void)ws_steal_status(
        PyObject_CallMethod(python_half(self), "refuse_break", "iN", reason, ws_locate(reason, call)));
}

static void draw(ws_listener *self, PyObject *maker, PyObject *generator, PyObject **result)
{
    *result = PyObject_CallMethod(python_half(self), "draw", "OO", maker, generator);
}

static void read_value(ws_listener *self, const ws_call *call, PyObject **result)
{
    *result = PyObject_CallMethod(python_half(self), "read", "OO", call->function, call->args);
}

static void take_graph(ws_listener *self, ws_executable *Py_UNUSED(executable), bool Py_UNUSED(is_new))
{
    const ws_session *session = self->session;
    PyObject *failures = PyList_New((Py_ssize_t)session->checks.count);
    for (size_t i = 0; failures && i < session->checks.count; i++)
        PyList_SET_ITEM(failures, i, Py_NewRef(session->checks.items[i].object));
    (void)ws_steal_status(PyObject_CallMethod(python_half(self), "take_graph", "NNN",
                                              ws_contents_of(session, &session->graph), storages_of(session),
                                              failures));
}

void ws_observe(ws_observer *observer, ws_session *session, bool is_cold)
{
    static const ws_listener_events usual = {.recorded = on_recorded,
                                             .derived = on_derived,
                                             .keeping = on_keeping,
                                             .pasted = on_pasted,
                                             .flushing = on_flushing,
                                             .flushed = on_flushed};
    static const ws_listener_events dry_run = {
        .breaking = refuse, .drawing = draw, .reading = read_value, .flushing = take_graph};
    ws_compiled_function *step = ws_step_of(session);
    *observer = (ws_observer){.wants_origins = is_cold || step->calls_to_observe};
    step->calls_to_observe -= step->calls_to_observe > 0;
    if (step->observer) ws_listen(session, &observer->listener, step->runner.is_symbolic ? &dry_run : &usual);
}

void ws_end_observing(ws_observer *observer)
{
    Py_XDECREF(observer->origins);
}
