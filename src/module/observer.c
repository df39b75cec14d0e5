#include "module/observer.h"

#include "capture/flush/flush.h"

int ws_observe_if_wanted(ws_session *session, bool is_watched)
{
    ws_compiled_function *step = session->step;
    bool is_warm = !step->interpreted && session->signature >= 0 &&
                   step->policy.signatures.items[session->signature].is_compiled;
    if (!step->observer || (is_warm && !is_watched && !step->has_listeners && !step->calls_to_observe))
        return 0;
    step->calls_to_observe -= step->calls_to_observe > 0;
    return (session->origins = PyList_New(0)) ? 0 : -1;
}

/* Steals `origin`. */
static int note(ws_session *session, PyObject *origin)
{
    session->noted = ws_count(&session->graph);
    PyObject *entry = Py_BuildValue("iN", session->noted, origin);
    int status = entry ? PyList_Append(session->origins, entry) : -1;
    Py_XDECREF(entry);
    return status;
}

static bool has_news(const ws_session *session)
{
    return session->origins && ws_count(&session->graph) > session->noted;
}

int ws_note_origin(ws_session *session, PyObject *function)
{
    if (!has_news(session)) return 0;
    return note(session,
                PyObject_CallMethod(session->step->observer, "origin", "(O)", function ? function : Py_None));
}

int ws_note_derivative(ws_session *session, uint64_t epoch, ws_id length)
{
    return has_news(session) ? note(session, Py_BuildValue("Ki", (unsigned long long)epoch, length)) : 0;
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

PyObject *ws_announce_run(ws_session *session, ws_executable *compiled, bool is_new)
{
    const ws_compiled_function *step = session->step;
    if (!step->observer || (compiled && !is_new && !session->origins)) Py_RETURN_NONE;
    PyObject *contents =
        step->has_listeners || is_new || !compiled
            ? Py_BuildValue("NN", ws_contents_of(session, &session->graph), storages_of(session))
            : Py_NewRef(Py_None);
    return PyObject_CallMethod(
        step->observer, "running", "OOiiKNN", step, compiled ? (PyObject *)compiled : Py_None, is_new,
        session->costs.graphs, (unsigned long long)session->epoch,
        session->origins ? PySequence_Tuple(session->origins) : PyTuple_New(0), contents);
}

int ws_rehearse(ws_session *session)
{
    PyObject *failures = PyList_New((Py_ssize_t)session->checks.count);
    for (size_t i = 0; failures && i < session->checks.count; i++)
        PyList_SET_ITEM(failures, i, Py_NewRef(session->checks.items[i].object));
    return ws_steal_status(PyObject_CallMethod(session->step->observer, "rehearse", "NNN",
                                               ws_contents_of(session, &session->graph), storages_of(session),
                                               failures));
}
