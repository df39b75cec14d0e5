#include "capture/flush/flush.h"

#include "capture/execute/cuda.h"
#include "capture/session/fallible.h"
#include "capture/tape/tape.h"
#include "capture/torch/interrupts.h"
#include "capture/torch/nodes.h"
#include "module/observer.h"
#include "replay/watch/listener.h"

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

PyObject *ws_evaluate(ws_session *session, const ws_graph *part)
{
    return call_interpreter(ws_host.evaluate, session, part);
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
                               : ws_steal_status(call_interpreter(ws_host.interpret, session, &prefix));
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
static int interpret_and_check(ws_session *session, ws_executable *compiled, ws_exception *reported)
{
    PyObject *first_run = PyObject_CallOneArg(ws_host.FirstRun, (PyObject *)compiled);
    int status = first_run ? interpret(session, first_run) : abandon(session);
    if (!status && ws_steal_status(PyObject_CallMethod(first_run, "conclude", NULL))) {
        ws_raise_again(*reported);
        *reported = ws_set_aside();
    }
    Py_XDECREF(first_run);
    return status;
}

PyObject *ws_describe_buffers(const ws_buffer *buffers, int count, int device)
{
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        const ws_buffer *buffer = &buffers[i];
        PyObject *item =
            Py_BuildValue("NsNN", ws_memory_object(buffer->data, ws_span(buffer), device),
                          ws_dtypes[buffer->dtype].name, ws_integers(buffer->shape.sizes, buffer->shape.rank),
                          ws_integers(buffer->strides, buffer->shape.rank));
        if (item)
            PyList_SET_ITEM(list, i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

bool ws_call_delegate(void *delegation, int64_t slot, const ws_buffer *operands, int operand_count,
                      const ws_buffer *results, int result_count)
{
    PyGILState_STATE state = PyGILState_Ensure();
    const ws_delegation *from = delegation;
    int status =
        ws_steal_status(PyObject_CallFunction(ws_host.run_delegate, "ONN", from->delegates[slot].object,
                                              ws_describe_buffers(operands, operand_count, from->device),
                                              ws_describe_buffers(results, result_count, from->device)));
    PyErr_Clear(); /* the interpreter will meet it again, in program order */
    PyGILState_Release(state);
    return !status;
}

static int run_compiled(ws_session *session, ws_executable *compiled, ws_status *outcome)
{
    void **buffers = ws_allocate(session->slots.count, sizeof *buffers);
    if (!buffers) return -1;
    for (size_t i = 0; i < session->slots.count; i++)
        buffers[i] = session->slots.items[i].data;
    ws_bindings bindings = {.buffers = buffers,
                            .scalars = session->scalars.items,
                            .delegate = ws_call_delegate,
                            .host = &(ws_delegation){session->delegates.items, session->placement.device}};
    int status = ws_run_compiled(compiled, &bindings, outcome);
    PyMem_Free((void *)buffers);
    return status;
}

static void note_interpreted(ws_session *session, const ws_graph *graph, double start)
{
    double seconds = ws_seconds() - start;
    session->costs.interpreting += seconds;
    ws_note_interpreted(&session->step->policy, graph, seconds);
}

int ws_run_aside(ws_session *session, ws_session *side)
{
    ws_session *active = ws_active;
    ws_active = NULL;
    ws_executable *compiled = ws_find_compiled(session->step->side_programs, &side->graph);
    bool runs_python = !compiled || side->delegates.count;
    ws_exception signalled = runs_python ? ws_defer_interrupts() : (ws_exception){0};
    if (!compiled && !side->placement.device) compiled = ws_compile_side_graph(session, &side->graph);
    int passed = PyErr_Occurred() ? -1 : 0;
    double start = ws_seconds();
    ws_status outcome = WS_OK;
    if (!passed && compiled) {
        passed = run_compiled(side, compiled, &outcome) ? -1 : outcome == WS_OK;
        session->costs.running += ws_seconds() - start;
    } else if (!passed) {
        PyObject *failure = call_interpreter(ws_host.interpret, side, &side->graph);
        passed = ws_steal_status(failure) ? -1 : failure == Py_None;
        note_interpreted(session, &side->graph, start);
    }
    Py_XDECREF(compiled);
    if (runs_python) ws_allow_interrupts();
    ws_raise_again(signalled);
    ws_active = active;
    return PyErr_Occurred() ? -1 : passed;
}

static int run(ws_session *session)
{
    if (session->step->is_dry_run) return ws_rehearse(session);
    ws_exception signalled = {0};
    ws_executable *compiled = ws_find_compiled(session->step->programs, &session->graph);
    bool was_found = compiled, runs_python = !compiled || session->delegates.count || session->origins;
    if (runs_python) signalled = ws_defer_interrupts();
    ws_exception reported = {0};
    if (!compiled) {
        compiled = ws_compile_if_worthwhile(session);
        reported = ws_set_aside(); /* a warning made an error: the step must still take effect */
    }
    PyObject *reply = ws_announce_run(session, compiled, compiled && !was_found);
    ws_exception observed = ws_set_aside();
    ws_watch_graph(session, compiled);
    session->costs.graphs++;
    session->costs.interpreted += !compiled;
    double start = ws_seconds();
    ws_status outcome = WS_NODE_FAILED;
    int status = compiled ? run_compiled(session, compiled, &outcome) : 0;
    if (!status && outcome != WS_OK && outcome != WS_NODE_FAILED) status = ws_no_memory();
    if (status) {
        abandon(session);
    } else if (outcome == WS_NODE_FAILED) {
        if (!runs_python) signalled = ws_defer_interrupts();
        runs_python = true;
        status = compiled && compiled->gpu && !compiled->gpu->checked
                     ? interpret_and_check(session, compiled, &reported)
                     : interpret(session, ws_host.interpret);
    }
    if (compiled)
        session->costs.running += ws_seconds() - start;
    else
        note_interpreted(session, &session->graph, start);
    Py_XDECREF(compiled);
    if (reply && reply != Py_None) {
        ws_exception raised = ws_set_aside();
        (void)ws_steal_status(PyObject_CallOneArg(reply, status ? Py_False : Py_True));
        ws_raise_again(raised);
    }
    Py_XDECREF(reply);
    if (runs_python) ws_allow_interrupts();
    ws_raise_again(signalled);
    ws_raise_again(reported);
    ws_raise_again(observed);
    return PyErr_Occurred() ? -1 : status;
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
    if (outputs >= 0 && ws_enter_device(session)) outputs = -1;
    int status = outputs < 0 ? abandon(session) : outputs || session->may_fail ? run(session) : 0;
    if (!status) status = ws_synchronize_if_scattered(session);
    ws_exception raised = ws_set_aside();
    ws_session_reset(session);
    ws_raise_again(raised);
    ws_active = active;
    return status;
}
