#include "capture/flush/flush.h"

#include "capture/execute/executable.h"
#include "capture/session/aside.h"
#include "capture/session/fallible.h"
#include "capture/tape/tape.h"
#include "capture/torch/device.h"
#include "capture/torch/interrupts.h"
#include "capture/torch/nodes.h"

/* Maps the slot of each node that has one to what is bound there. */
static PyObject *bindings_of(const ws_session *session, const ws_graph *graph, ws_op wanted)
{
    PyObject *bound = PyDict_New();
    for (ws_id id = 0; bound && id < ws_count(graph); id++) {
        ws_op op = ws_op_of(graph, id);
        if ((op == WS_OUTPUT ? WS_INPUT : op) != wanted) continue;
        int64_t slot = ws_attrs(graph, id)[0];
        PyObject *key = PyLong_FromLongLong(slot);
        PyObject *value = op == WS_SCALAR     ? PyFloat_FromDouble(session->scalars.items[slot])
                          : op == WS_DELEGATE ? Py_NewRef(session->delegates.items[slot].object)
                                              : ws_memory_object(session->slots.items[slot].data,
                                                                 session->slots.items[slot].bytes,
                                                                 session->slots.items[slot].device);
        if (!key || !value || PyDict_SetItem(bound, key, value)) Py_CLEAR(bound);
        Py_XDECREF(key);
        Py_XDECREF(value);
    }
    return bound;
}

PyObject *ws_contents_of(const ws_session *session, const ws_graph *graph)
{
    return Py_BuildValue("NNNN", ws_nodes_of(graph), bindings_of(session, graph, WS_INPUT),
                         bindings_of(session, graph, WS_SCALAR), bindings_of(session, graph, WS_DELEGATE));
}

static PyObject *call_interpreter(PyObject *function, const ws_session *session, const ws_graph *graph)
{
    PyObject *contents = ws_contents_of(session, graph);
    PyObject *result = contents ? PyObject_Call(function, contents, NULL) : NULL;
    Py_XDECREF(contents);
    return result;
}

PyObject *ws_interpret_value(ws_session *session, const ws_graph *part)
{
    return call_interpreter(ws_py_running.evaluate, session, part);
}

/* Leaves what eager leaves when it raises at this node. */
static int commit_prefix(ws_session *session, ws_id failed)
{
    ws_graph prefix = {0};
    int status = ws_graph_copy(&prefix, &session->graph) ? 0 : ws_no_memory();
    if (!status) {
        prefix.nodes.count = (size_t)failed;
        status = ws_append_outputs_before(session, failed, &prefix);
    }
    if (!status)
        status = prefix.failed ? ws_no_memory()
                               : ws_steal_status(call_interpreter(ws_py_running.interpret, session, &prefix));
    ws_graph_free(&prefix);
    return status ? -1 : ws_roll_back(session, failed);
}

/* For a graph that cannot run at all. Keeps the exception. */
static int abandon(ws_session *session)
{
    ws_exception raised = ws_set_aside();
    ws_graph none = {0};
    if (!ws_append_outputs_before(session, 0, &none)) (void)ws_roll_back(session, 0);
    ws_graph_free(&none);
    ws_raise_again(raised);
    return -1;
}

static int interpret(ws_session *session, PyObject *interpreter)
{
    PyObject *failure = call_interpreter(interpreter, session, &session->graph), *cause = NULL;
    if (!failure) return abandon(session);
    ws_id failed = 0;
    int status = failure == Py_None ? 0 : -1;
    if (status && PyArg_ParseTuple(failure, "iO", &failed, &cause) && !commit_prefix(session, failed)) {
        if (cause == Py_None)
            ws_raise_check(session, failed);
        else
            PyErr_SetObject((PyObject *)Py_TYPE(cause), cause);
    }
    Py_DECREF(failure);
    return status;
}

/* PyTorch runs the graph, and then the program is tried against what that gave. */
static int interpret_and_check(ws_session *session, ws_executable *executable, ws_exception *reported)
{
    PyObject *first_run = PyObject_CallOneArg(ws_py_gpu.FirstRun, (PyObject *)executable);
    int status = first_run ? interpret(session, first_run) : abandon(session);
    if (!status && ws_steal_status(PyObject_CallMethod(first_run, "conclude", NULL))) {
        ws_raise_again(*reported);
        *reported = ws_set_aside();
    }
    Py_XDECREF(first_run);
    return status;
}

/* What will run a graph. */
typedef struct {
    ws_executable *executable; /* NULL to interpret */
    int64_t symbols[WS_MAX_SYMBOLS];
    bool is_new, runs_python;
    ws_exception signalled; /* since interrupts were deferred, as they are while Python runs */
} code;

/* Runs it on the bindings of `holder`, and charges the time to `session`. */
static int execute(ws_session *session, const ws_session *holder, const code *found, ws_status *outcome)
{
    void **buffers = ws_buffers_of(holder);
    if (!buffers) return -1;
    double start = ws_seconds();
    int status = ws_run_executable(found->executable, buffers, holder->scalars.items, found->symbols,
                                   holder->delegates.items, outcome);
    session->costs.sized += found->executable->family.is_fitted;
    session->costs.running += ws_seconds() - start;
    PyMem_Free((void *)buffers);
    return status || *outcome == WS_OK || *outcome == WS_NODE_FAILED ? status : ws_no_memory();
}

static void note_interpreted(ws_session *session, const ws_graph *graph, double start)
{
    double seconds = ws_seconds() - start;
    session->costs.interpreting += seconds;
    session->runner->interpreted(session, graph, seconds);
}

/* Looks among `programs` for the graph of `holder`, and asks the runner for more if it `may_compile`. */
static void find_code(ws_session *session, PyObject *programs, const ws_session *holder, bool may_compile,
                      code *found)
{
    const ws_graph *graph = &holder->graph;
    ws_executable *known = (ws_executable *)Py_XNewRef(ws_find_executable(programs, graph, found->symbols));
    bool asks = !known || ws_wish_of(known, found->symbols) != WS_CONTENT;
    found->runs_python = asks || !known->code || holder->delegates.count;
    found->signalled = found->runs_python ? ws_defer_interrupts() : (ws_exception){0};
    found->is_new =
        may_compile && asks && session->runner->compile(session, programs, graph, known, found->symbols) > 0;
    if (found->is_new)
        Py_XSETREF(known, (ws_executable *)Py_XNewRef(ws_find_executable(programs, graph, found->symbols)));
    if (known && (!known->code || !may_compile)) Py_CLEAR(known);
    found->executable = known;
}

static void release_code(const code *found)
{
    Py_XDECREF(found->executable);
    if (found->runs_python) ws_allow_interrupts();
    ws_raise_again(found->signalled);
}

int ws_run_aside(ws_session *session, ws_session *side)
{
    ws_session *active = ws_active;
    ws_active = NULL;
    code found;
    bool needs_trial = ws_backend_of(side->placement.device)->is_asynchronous;
    find_code(session, session->runner->side_programs, side, !needs_trial, &found);
    ws_status outcome = WS_NODE_FAILED;
    if (found.executable) {
        (void)execute(session, side, &found, &outcome);
    } else if (!PyErr_Occurred()) {
        double start = ws_seconds();
        PyObject *failure = call_interpreter(ws_py_running.interpret, side, &side->graph);
        if (!ws_steal_status(failure) && failure == Py_None) outcome = WS_OK;
        note_interpreted(session, &side->graph, start);
    }
    release_code(&found);
    ws_active = active;
    return PyErr_Occurred() ? -1 : outcome == WS_OK;
}

/* Whatever is raised on the way, by a signal, a warning or a listener, waits until the graph has taken
 * effect. */
static int run(ws_session *session)
{
    code found;
    find_code(session, session->runner->programs, session, true, &found);
    ws_executable *executable = found.executable;
    ws_exception reported = ws_set_aside();
    WS_NOTIFY(session, flushing, executable, executable && found.is_new);
    ws_exception observed = ws_set_aside();
    session->costs.graphs++;
    session->costs.interpreted += !executable;
    ws_status outcome = WS_NODE_FAILED;
    int status = executable && execute(session, session, &found, &outcome) ? abandon(session) : 0;
    if (!status && outcome == WS_NODE_FAILED) {
        if (!found.runs_python) found.signalled = ws_defer_interrupts();
        found.runs_python = true;
        double start = ws_seconds();
        status = executable && !executable->is_trusted ? interpret_and_check(session, executable, &reported)
                                                       : interpret(session, ws_py_running.interpret);
        if (!executable) note_interpreted(session, &session->graph, start);
    }
    ws_exception raised = ws_set_aside();
    WS_NOTIFY(session, flushed, !status);
    ws_raise_again(raised);
    release_code(&found);
    ws_raise_again(reported);
    ws_raise_again(observed);
    return PyErr_Occurred() ? -1 : status;
}

static int run_unless_symbolic(ws_session *session)
{
    if (!session->runner->is_symbolic) return run(session);
    WS_NOTIFY(session, flushing, NULL, false);
    return PyErr_Occurred() ? -1 : 0;
}

int ws_flush(ws_session *session)
{
    ws_session *active = ws_active;
    ws_active = NULL;
    /* A finaliser could free a storage between two of our looks at it. */
    int collects = PyGC_Disable();
    int outputs = ws_tape_prepare_flush(session) ? -1 : ws_append_outputs(session);
    if (collects) PyGC_Enable();
    if (outputs >= 0 && session->graph.failed) outputs = ws_no_memory();
    const ws_backend *backend = ws_backend_of(session->placement.device);
    if (outputs >= 0 && backend->before_flush && backend->before_flush(session)) outputs = -1;
    int status = outputs < 0                    ? abandon(session)
                 : outputs || session->may_fail ? run_unless_symbolic(session)
                                                : 0;
    if (!status && backend->after_flush) status = backend->after_flush(session);
    ws_exception raised = ws_set_aside();
    ws_session_reset(session);
    ws_raise_again(raised);
    ws_active = active;
    return status;
}

int ws_session_end(ws_session *session, ws_call_report *report)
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
    *report = (ws_call_report){session->costs, session->breaks, session->delegated};
    session->breaks = session->delegated = NULL;
    ws_session_release(session);
    ws_raise_again(raised);
    return status;
}
