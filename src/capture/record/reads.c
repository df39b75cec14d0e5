#include "capture/record/reads.h"

#include "capture/flush/breaks.h"
#include "capture/flush/flush.h"
#include "capture/record/counters.h"
#include "capture/session/aside.h"
#include "capture/session/fallible.h"
#include "capture/torch/device.h"

/* Finds what `value` depends on, unless that takes arithmetic on the step's data. */
static bool find_cheap_cone(const ws_graph *graph, ws_id value, bool constants_only, ws_cone *found)
{
    found->count = 0;
    if (!ws_extend_cone(found, graph, value)) return false;
    bool has_inputs = false, has_floats = false;
    for (int i = 0; i < found->count; i++) {
        ws_id id = found->ids[i];
        has_inputs |= ws_op_of(graph, id) == WS_INPUT;
        has_floats |= ws_is_float(ws_dtype_of(graph, id)) && ws_elements(graph, id) > 1;
    }
    return !has_inputs || (!has_floats && !constants_only);
}

static PyObject *interpret_cone(ws_session *session, const ws_cone *cone, int device)
{
    if (!WS_RESERVE(session->renamed, session->graph.nodes.count)) return PyErr_NoMemory();
    ws_graph part = {0};
    for (int i = 0; i < cone->count; i++)
        session->renamed.items[cone->ids[i]] =
            ws_append_copy(&part, &session->graph, cone->ids[i], session->renamed.items);
    PyObject *result = part.failed ? PyErr_NoMemory() : ws_interpret_value(session, &part);
    if (result && ws_gpus_in_use)
        Py_SETREF(result, PyObject_CallMethod(result, "to", "O", ws_device_object(device)));
    ws_graph_free(&part);
    return result;
}

/* A real tensor with the pending one's values, or None if only a flush can give them. */
static PyObject *peek(ws_session *session, const ws_tensor *tensor)
{
    if (tensor->layout.is_complex) Py_RETURN_NONE;
    int tracked = ws_requires_grad(tensor->object); /* its history would show in a repr */
    if (tracked) return tracked < 0 ? NULL : Py_NewRef(Py_None);
    ws_id value = ws_read(session, tensor);
    if (value == WS_NONE) return NULL;
    if (session->graph.failed) return PyErr_NoMemory();
    ws_cone cone;
    if (!find_cheap_cone(&session->graph, value, session->runner->is_symbolic, &cone)) Py_RETURN_NONE;
    ws_tensor_desc layout = tensor->layout;
    ws_row_major(&layout.shape, layout.strides);
    bool is_direct = !layout.device && ws_can_compute_aside(session, &cone);
    PyObject *result = is_direct ? ws_new_tensor(&layout) : interpret_cone(session, &cone, layout.device);
    if (result && is_direct && ws_compute_aside(session, &cone, layout.data, NULL) < 0) Py_CLEAR(result);
    if (result) WS_NOTIFY(session, peeked, &cone, is_direct ? layout.data : NULL);
    return result;
}

/* How many of the call's tensors have at least this state. One that we cannot follow may have any. */
static int count_tensors(ws_session *session, const ws_call *call, ws_storage_state least)
{
    ws_arguments *arguments = &session->arguments;
    if (ws_gather_arguments(arguments, call->args, call->kwargs, WS_NUMBERS_IN_KEY, false)) return -1;
    int count = arguments->foreign_tensor;
    for (size_t i = 0; i < arguments->tensors.count; i++) {
        int state = ws_state_of(session, &arguments->tensors.items[i].tensor);
        if (state < 0) return -1;
        count += state >= (int)least;
    }
    return count;
}

int ws_touches_graph(ws_session *session, const ws_call *call)
{
    return count_tensors(session, call, session->runner->is_symbolic ? WS_UNTOUCHED : WS_WAS_READ);
}

/* The arguments with each of the `pending` tensors replaced by its values, or None. */
static PyObject *peek_at_arguments(ws_session *session, PyObject *args, int pending)
{
    PyObject *replaced = PySequence_List(args);
    for (Py_ssize_t i = 0; replaced && pending && i < PyTuple_GET_SIZE(args); i++) {
        ws_tensor tensor;
        int state =
            ws_describe(PyTuple_GET_ITEM(args, i), &tensor) ? ws_state_of(session, &tensor) : WS_UNTOUCHED;
        if (state >= 0 && state != WS_PENDING) continue;
        PyObject *values = state < 0 ? NULL : peek(session, &tensor);
        if (!values || values == Py_None) {
            Py_DECREF(replaced);
            return values;
        }
        PyList_SetItem(replaced, i, values);
        pending--;
    }
    if (replaced) Py_SETREF(replaced, pending ? Py_NewRef(Py_None) : PyList_AsTuple(replaced));
    return replaced;
}

/* The call's result if it converts a pending counter to a number, and otherwise None. */
static PyObject *read_counter(ws_session *session, const ws_call *call)
{
    PyObject *conversion = PyDict_GetItem(ws_py_builtins.conversions, call->function);
    ws_tensor tensor;
    if (!conversion || PyTuple_GET_SIZE(call->args) != 1 || (call->kwargs && PyDict_GET_SIZE(call->kwargs)) ||
        !ws_describe(PyTuple_GET_ITEM(call->args, 0), &tensor))
        Py_RETURN_NONE;
    int state = ws_state_of(session, &tensor);
    if (state != WS_PENDING) return state < 0 ? NULL : Py_NewRef(Py_None);
    ws_id value = ws_read(session, &tensor);
    if (value == WS_NONE) return NULL;
    if (session->graph.failed) return PyErr_NoMemory();
    ws_cone found;
    return find_cheap_cone(&session->graph, value, false, &found)
               ? ws_read_counter(session, &found, conversion)
               : Py_NewRef(Py_None);
}

PyObject *ws_values_for(ws_session *session, const ws_call *call, const ws_tensor *tensor)
{
    int state = ws_state_of(session, tensor);
    if (state < WS_PENDING) return state < 0 ? NULL : Py_NewRef(tensor->object);
    PyObject *values = state == WS_PENDING ? peek(session, tensor) : Py_NewRef(Py_None);
    if (values == Py_None)
        Py_SETREF(values, ws_break(session, WS_NEEDS_VALUE, call, true) ? NULL : Py_NewRef(tensor->object));
    return values;
}

static PyObject *call_on_values(ws_session *session, const ws_call *call)
{
    /* To a symbolic session every tensor is pending. */
    bool is_symbolic =
        session->runner->is_symbolic &&
        !(PyTuple_GET_SIZE(call->args) && PyTuple_GET_ITEM(call->args, 0) == ws_py_learning.true_tensor);
    int pending = count_tensors(session, call, is_symbolic ? WS_UNTOUCHED : WS_PENDING);
    if (pending < 0) return NULL;
    PyObject *generator = ws_generator_of(&session->arguments);
    if (call->is_operator && ws_journal_generator(session, generator)) return NULL; /* it may be a draw */
    PyObject *args = pending ? peek_at_arguments(session, call->args, pending) : Py_NewRef(call->args);
    PyObject *result = NULL;
    if (args == Py_None) WS_NOTIFY(session, reading, call, &result);
    if (result || PyErr_Occurred()) {
        Py_XDECREF(args);
        return result;
    }
    if (args == Py_None)
        Py_SETREF(args, ws_break(session, WS_NEEDS_VALUE, call, true) ? NULL : Py_NewRef(call->args));
    result = args ? PyObject_Call(call->function, args, call->kwargs) : NULL;
    Py_XDECREF(args);
    ws_tensor made;
    uint64_t *shapes = &session->costs.shapes;
    if (call->is_operator && result && ws_describe(result, &made))
        *shapes = *shapes * 31 + (uint64_t)ws_shape_elements(&made.layout.shape) + 1;
    return result;
}

PyObject *ws_call_reading(ws_session *session, const ws_call *call)
{
    PyObject *result = session->runner->is_symbolic ? Py_NewRef(Py_None) : read_counter(session, call);
    if (result == Py_None) Py_SETREF(result, call_on_values(session, call));
    return result;
}

PyObject *ws_call_exposing(ws_session *session, const ws_call *call)
{
    int touches = ws_touches_graph(session, call);
    if (touches < 0 || (touches && ws_break(session, WS_EXPOSES_MEMORY, call, true))) return NULL;
    ws_tensor tensor;
    if (PyTuple_GET_SIZE(call->args) && ws_describe(PyTuple_GET_ITEM(call->args, 0), &tensor) &&
        ws_expose(session, &tensor))
        return NULL;
    return PyObject_Call(call->function, call->args, call->kwargs);
}
