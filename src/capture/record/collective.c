#include "capture/record/collective.h"

#include "capture/flush/breaks.h"
#include "capture/flush/flush.h"
#include "capture/session/fallible.h"
#include "capture/session/recorder.h"
#include "ir/build.h"

/* A message is a list of tensors of one dtype, which travel as one vector, each in row-major order. */
static Py_ssize_t length_of(PyObject *list)
{
    return PyList_GET_SIZE(list);
}

static ws_session *active_session(void)
{
    if (!ws_active) PyErr_SetString(PyExc_RuntimeError, "no step is being recorded");
    return ws_active;
}

/* The worst ws_storage_state among the messages' tensors, or -1. */
static int state_of_all(ws_session *session, PyObject *messages)
{
    int worst = WS_UNTOUCHED;
    for (Py_ssize_t i = 0; i < length_of(messages); i++) {
        PyObject *message = PyList_GET_ITEM(messages, i);
        if (!PyList_Check(message) || !length_of(message)) {
            PyErr_SetString(PyExc_TypeError, "expected lists of tensors");
            return -1;
        }
        for (Py_ssize_t j = 0; j < length_of(message); j++) {
            ws_tensor tensor;
            int state =
                ws_require_tensor(PyList_GET_ITEM(message, j), &tensor) ? -1 : ws_state_of(session, &tensor);
            if (state < 0) return -1;
            if (state > worst) worst = state;
        }
    }
    return worst;
}

static ws_id pack(ws_session *session, PyObject *message)
{
    ws_graph *graph = &session->graph;
    ws_id *parts = ws_allocate((size_t)length_of(message), sizeof *parts), packed = WS_NONE;
    ws_shape whole = {1, {0}};
    for (Py_ssize_t i = 0; parts && i < length_of(message); i++) {
        ws_id value = ws_read_object(session, PyList_GET_ITEM(message, i));
        if (value == WS_NONE) break;
        parts[i] = ws_reshape(graph, value, &(ws_shape){1, {ws_elements(graph, value)}});
        whole.sizes[0] += ws_elements(graph, value);
        if (i + 1 == length_of(message))
            packed = i ? ws_shaped(graph, WS_CONCAT, ws_dtype_of(graph, value), &whole, (int)i + 1, parts,
                                   &(int64_t){0})
                       : parts[0];
    }
    PyMem_Free(parts);
    return packed;
}

static int append_result(ws_graph *graph, ws_id delegate, int64_t number, PyObject *message)
{
    ws_tensor tensor = {0};
    ws_shape whole = {1, {0}};
    for (Py_ssize_t i = 0; i < length_of(message); i++) {
        if (ws_require_tensor(PyList_GET_ITEM(message, i), &tensor)) return -1;
        whole.sizes[0] += ws_shape_elements(&tensor.layout.shape);
    }
    ws_shaped(graph, WS_RESULT, tensor.layout.dtype, &whole, 1, &delegate, &number);
    return 0;
}

static int unpack(ws_session *session, ws_id packed, PyObject *message)
{
    int64_t offset = 0;
    for (Py_ssize_t i = 0; i < length_of(message); i++) {
        ws_tensor tensor;
        if (ws_require_tensor(PyList_GET_ITEM(message, i), &tensor) ||
            ws_write(session, &tensor, ws_view(&session->graph, packed, &tensor.layout.shape, offset, NULL)))
            return -1;
        offset += ws_shape_elements(&tensor.layout.shape);
    }
    return 0;
}

static ws_id append_collective(ws_session *session, PyObject *function, PyObject *sent, Py_ssize_t results)
{
    ws_id *operands = ws_allocate((size_t)length_of(sent) + 1, sizeof *operands), node = WS_NONE;
    int count = 0;
    while (operands && count < length_of(sent) &&
           (operands[count] = pack(session, PyList_GET_ITEM(sent, count))) != WS_NONE)
        count++;
    if (operands && count == length_of(sent)) {
        ws_spec spec = {WS_DELEGATE, WS_BOOL, 0, count, 2, NULL, operands, (const int64_t[]){0, results}};
        node = ws_append(&session->graph, &spec);
    }
    PyMem_Free(operands);
    if (node == WS_NONE) return WS_NONE;
    return (session->graph.failed ? ws_no_memory() : ws_add_delegate(session, node, function, true)) ? WS_NONE
                                                                                                     : node;
}

static PyObject *communicate(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *function = NULL, *sent = NULL, *received = NULL;
    ws_session *session = active_session();
    if (!session || !PyArg_ParseTuple(args, "OO!O!", &function, &PyList_Type, &sent, &PyList_Type, &received))
        return NULL;
    int read = state_of_all(session, sent), written = read < 0 ? -1 : state_of_all(session, received);
    if (written < 0) return NULL;
    if ((read == WS_PENDING_ALIASED || written == WS_PENDING_ALIASED) &&
        ws_break(session, WS_ALIASED_MESSAGE, NULL, false))
        return NULL;
    session->communicates = true;
    ws_id node = ws_before_recording(session)
                     ? WS_NONE
                     : append_collective(session, function, sent, length_of(received));
    if (node == WS_NONE) return NULL;
    for (Py_ssize_t i = 0; i < length_of(received); i++)
        if (append_result(&session->graph, node, i, PyList_GET_ITEM(received, i))) return NULL;
    for (Py_ssize_t i = 0; i < length_of(received); i++)
        if (unpack(session, node + 1 + (ws_id)i, PyList_GET_ITEM(received, i))) return NULL;
    return ws_after_recording(session, NULL) ? NULL : Py_NewRef(Py_None);
}

static PyObject *is_plain(PyObject *Py_UNUSED(module), PyObject *object)
{
    ws_tensor tensor;
    return PyBool_FromLong(ws_describe(object, &tensor) && !tensor.layout.is_complex &&
                           ws_is_aligned(&tensor.layout) &&
                           (ws_is_dense(&tensor.layout) || !ws_span(&tensor.layout)));
}

/* Replicas stay identical only if every rank rounds its update alike, so what follows is always compiled. If
 * what precedes is not worth compiling, as on a rank with a short batch, it runs now and by itself. */
static PyObject *match_other_ranks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    ws_session *session = active_session();
    if (!session) return NULL;
    if (!session->matches_ranks && session->runner->splits_at_update(session) && ws_flush(session))
        return NULL;
    session->matches_ranks = true;
    Py_RETURN_NONE;
}

static PyObject *reductions(PyObject *Py_UNUSED(module), PyObject *make)
{
    ws_session *session = ws_active;
    if (session && !session->reductions && make != Py_None &&
        !(session->reductions = PyObject_CallNoArgs(make)))
        return NULL;
    return Py_NewRef(session && session->reductions ? session->reductions : Py_None);
}

static PyObject *leave_backward_to_engine(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    if (ws_active) ws_active->hooked = true;
    Py_RETURN_NONE;
}

static PyObject *break_graph(PyObject *Py_UNUSED(module), PyObject *reason)
{
    long number = PyLong_AsLong(reason);
    return number > 0 && active_session() && !ws_break(ws_active, (ws_reason)number, NULL, false)
               ? Py_NewRef(Py_None)
               : NULL;
}

static PyObject *stop_recording(PyObject *Py_UNUSED(module), PyObject *found)
{
    ws_session *session = active_session();
    if (!session || ws_stop_recording(session, found) || ws_hand_over_reductions(session)) return NULL;
    Py_RETURN_NONE;
}

#define INSIDE_CAPTURE(function) \
    static PyObject *function##_inside(PyObject *module, PyObject *argument) \
    { \
        ws_enter_capture(); \
        PyObject *result = function(module, argument); \
        ws_leave_capture(); \
        return result; \
    }
INSIDE_CAPTURE(communicate)
INSIDE_CAPTURE(match_other_ranks)
INSIDE_CAPTURE(break_graph)
INSIDE_CAPTURE(stop_recording)

PyMethodDef ws_collective_functions[] = {
    {"communicate", communicate_inside, METH_VARARGS, NULL},
    {"is_plain", is_plain, METH_O, NULL},
    {"match_other_ranks", match_other_ranks_inside, METH_NOARGS, NULL},
    {"reductions", reductions, METH_O, NULL},
    {"leave_backward_to_engine", leave_backward_to_engine, METH_NOARGS, NULL},
    {"break_graph", break_graph_inside, METH_O, NULL},
    {"stop_recording", stop_recording_inside, METH_O, NULL},
    {0},
};
