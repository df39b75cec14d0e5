#include "capture/record/counters.h"

#include "capture/session/aside.h"

/* A term of the counter's arithmetic, with the tag that a listener gave it. */
typedef struct {
    PyObject *number;
    int tag;
} term;

static PyObject *to_float32(PyObject *Py_UNUSED(ignored), PyObject *number)
{
    double value = PyFloat_AsDouble(number);
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble((float)value);
}

static PyObject *to_int64(PyObject *Py_UNUSED(ignored), PyObject *number)
{
    PyObject *whole = PyNumber_Long(number);
    if (whole) Py_SETREF(whole, PyLong_FromLongLong((long long)PyLong_AsUnsignedLongLongMask(whole)));
    return whole;
}

static PyObject *narrowing_to(ws_dtype dtype)
{
    static PyMethodDef definitions[WS_DTYPE_COUNT] = {
        [WS_I64] = {"to_int64", to_int64, METH_O, NULL},
        [WS_F32] = {"to_float32", to_float32, METH_O, NULL},
    };
    if (definitions[dtype].ml_name) return PyCFunction_New(&definitions[dtype], NULL);
    return Py_NewRef(dtype == WS_BOOL ? ws_py_builtins.truth : (PyObject *)&PyFloat_Type);
}

/* Borrowed, or NULL. */
static PyObject *operator_for(ws_op op)
{
    return PyDict_GetItemString(ws_py_builtins.number_operators, ws_ops[op].name);
}

static bool only_moves(ws_op op)
{
    return op == WS_VIEW || op == WS_CAST || ws_ops[op].kind == WS_KIND_MARKER;
}

static const ws_slot *slot_of(const ws_session *session, ws_id input)
{
    return &session->slots.items[ws_attrs(&session->graph, input)[0]];
}

static bool is_simple(const ws_session *session, ws_id id)
{
    const ws_graph *graph = &session->graph;
    ws_op op = ws_op_of(graph, id);
    ws_dtype dtype = ws_dtype_of(graph, id);
    if (ws_elements(graph, id) != 1 ||
        (dtype != WS_BOOL && dtype != WS_I64 && dtype != WS_F32 && dtype != WS_F64))
        return false;
    if (op == WS_INPUT) return !slot_of(session, id)->device;
    return op == WS_SCALAR || op == WS_CONST || only_moves(op) || operator_for(op);
}

static PyObject *element_at(const void *address, ws_dtype dtype)
{
    union {
        uint8_t truth;
        int64_t integer;
        int32_t half;
        float narrow;
        double wide;
    } element = {0};
    memcpy(&element, address, ws_dtypes[dtype].bytes);
    if (dtype == WS_BOOL) return PyBool_FromLong(element.truth);
    if (!ws_is_float(dtype)) return PyLong_FromLongLong(dtype == WS_I32 ? element.half : element.integer);
    return PyFloat_FromDouble(dtype == WS_F32 ? element.narrow : element.wide);
}

static PyObject *current_item(PyObject *Py_UNUSED(ignored), PyObject *object)
{
    ws_tensor tensor;
    int state = !ws_active                           ? WS_UNTOUCHED
                : ws_require_tensor(object, &tensor) ? -1
                                                     : ws_state_of(ws_active, &tensor);
    if (state < WS_PENDING) return state < 0 ? NULL : PyObject_CallOneArg(ws_py_torch.item, object);
    int64_t element = 0;
    int found = ws_compute_tensor(ws_active, &tensor, &element, NULL);
    if (!found) PyErr_SetNone(PyExc_ValueError);
    return found > 0 ? element_at(&element, tensor.layout.dtype) : NULL;
}

PyObject *ws_current_item(void)
{
    static PyMethodDef definition = {"current_item", current_item, METH_O, NULL};
    return PyCFunction_New(&definition, NULL);
}

/* `second` may be NULL. */
static term apply(const ws_session *session, PyObject *function, const term *first, const term *second)
{
    PyObject *number =
        function && first->number
            ? PyObject_CallFunctionObjArgs(function, first->number, second ? second->number : NULL, NULL)
            : NULL;
    term made = {number, 0};
    if (number)
        WS_NOTIFY(session, function_term, function, first->tag, second ? second->tag : WS_NONE, &made.tag);
    return made;
}

/* `terms` are by place in the cone, which `places` gives for each node. */
static term read_node(const ws_session *session, ws_id id, const term *terms, const ws_id *places)
{
    const ws_graph *graph = &session->graph;
    ws_op op = ws_op_of(graph, id);
    ws_dtype dtype = ws_dtype_of(graph, id);
    if (op == WS_INPUT) {
        const void *address = slot_of(session, id)->data;
        term element = {element_at(address, dtype), 0};
        WS_NOTIFY(session, element_term, address, dtype, &element.tag);
        return element;
    }
    term wide = {0};
    if (op == WS_SCALAR || op == WS_CONST) {
        int64_t attr = ws_attrs(graph, id)[0];
        wide.number = op == WS_SCALAR      ? PyFloat_FromDouble(session->scalars.items[attr])
                      : ws_is_float(dtype) ? PyFloat_FromDouble(ws_const_value(graph, id))
                                           : PyLong_FromLongLong(attr);
        if (wide.number)
            WS_NOTIFY(session, number_term, wide.number, op == WS_SCALAR ? (int)attr : WS_NONE, &wide.tag);
    } else if (only_moves(op)) {
        wide = terms[places[ws_operand(graph, id, 0)]];
        Py_XINCREF(wide.number);
    } else {
        wide = apply(session, operator_for(op), &terms[places[ws_operand(graph, id, 0)]],
                     &terms[places[ws_operand(graph, id, 1)]]);
    }
    PyObject *narrowing = wide.number ? narrowing_to(dtype) : NULL;
    term narrow = apply(session, narrowing, &wide, NULL);
    Py_XDECREF(narrowing);
    Py_XDECREF(wide.number);
    return narrow;
}

PyObject *ws_read_counter(ws_session *session, const ws_cone *cone, PyObject *conversion)
{
    for (int i = 0; i < cone->count; i++)
        if (!is_simple(session, cone->ids[i])) Py_RETURN_NONE;
    if (!WS_RESERVE(session->renamed, session->graph.nodes.count)) return PyErr_NoMemory();
    term terms[WS_LARGEST_CONE + 1] = {0};
    int count = 0;
    for (; count < cone->count && (!count || terms[count - 1].number); count++) {
        session->renamed.items[cone->ids[count]] = count;
        terms[count] = read_node(session, cone->ids[count], terms, session->renamed.items);
    }
    if (conversion != Py_None) {
        terms[count] = apply(session, conversion, &terms[count - 1], NULL);
        count++;
    }
    term result = terms[--count];
    while (count)
        Py_XDECREF(terms[--count].number);
    if (result.number) WS_NOTIFY(session, counted, result.number, result.tag);
    if (result.number ||
        !(PyErr_ExceptionMatches(PyExc_ValueError) || PyErr_ExceptionMatches(PyExc_OverflowError)))
        return result.number;
    PyErr_Clear(); /* NaN or infinity became an integer, which is PyTorch's to judge */
    Py_RETURN_NONE;
}
