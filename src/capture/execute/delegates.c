/* On the CPU an operator is called from here, on tensors that lie in the program's memory, and writes its
 * results there if it has an `out` form. capture/learn/delegates.py prepares that call. All else goes through
 * Python. */
#include "capture/execute/delegates.h"

#include "capture/torch/device.h"

enum { MOST_TENSORS = 32 };
enum { FUNCTION, ARGS, KWARGS, OUT_NAMES, LAYOUTS, DEFAULT_DTYPE }; /* the fields of `DirectCall` */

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

/* Whether nothing around the run would change what an operator does. */
static int is_undisturbed(PyObject *call)
{
    PyObject *const tests[] = {ws_py_modes.count_function_modes, ws_py_modes.count_dispatch_modes,
                               ws_py_torch.is_autocast_enabled, ws_py_torch.is_functorch_active};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(tests); i++) {
        int holds = ws_steal_bool(PyObject_CallNoArgs(tests[i]));
        if (holds) return holds < 0 ? -1 : 0;
    }
    PyObject *dtype = PyObject_CallNoArgs(ws_py_torch.get_default_dtype);
    return ws_steal_status(dtype) ? -1 : dtype == PyTuple_GET_ITEM(call, DEFAULT_DTYPE);
}

/* The buffer's memory, with the shape and strides that eager had. */
static int read_layout(PyObject *fields, const ws_buffer *buffer, ws_tensor_desc *layout)
{
    *layout =
        (ws_tensor_desc){buffer->data, buffer->dtype, .is_complex = PyTuple_GET_ITEM(fields, 2) == Py_True};
    layout->shape.rank = ws_parse_integers(PyTuple_GET_ITEM(fields, 0), layout->shape.sizes, WS_MAX_RANK);
    return layout->shape.rank < 0
               ? -1
               : ws_parse_integers(PyTuple_GET_ITEM(fields, 1), layout->strides, WS_MAX_RANK);
}

static int copy(PyObject *to, PyObject *from)
{
    return ws_steal_status(PyObject_Vectorcall(ws_py_torch.copy_, (PyObject *[]){to, from}, 2, NULL));
}

/* Some operators insist on eager's strides. */
static PyObject *operand_tensor(const ws_buffer *buffer, ws_tensor_desc *eager)
{
    if (ws_same_layout(buffer, eager)) return ws_tensor_on(eager);
    ws_tensor_desc given = *buffer, once = *eager;
    for (int axis = 0; axis < given.shape.rank; axis++)
        if (!eager->strides[axis] && given.shape.sizes[axis])
            given.shape.sizes[axis] = once.shape.sizes[axis] = 1;
    PyObject *tensor = ws_new_tensor(eager);
    once.data = eager->data;
    once.is_complex = false;
    PyObject *to = tensor ? ws_tensor_on(&once) : NULL, *from = to ? ws_tensor_on(&given) : NULL;
    if (!from || copy(to, from)) Py_CLEAR(tensor);
    Py_XDECREF(to);
    Py_XDECREF(from);
    return tensor;
}

/* An argument, with tensors in the places of its `Operand`s. */
static PyObject *filled(PyObject *argument,
                        PyObject *const *tensors) /* NOLINT(misc-no-recursion): lists are flat */
{
    if ((PyObject *)Py_TYPE(argument) == ws_py_running.Operand)
        return Py_NewRef(tensors[PyLong_AsLong(PyTuple_GET_ITEM(argument, 0))]);
    if (!PyList_CheckExact(argument) && !PyTuple_CheckExact(argument)) return Py_NewRef(argument);
    PyObject *items = PyTuple_New(PySequence_Fast_GET_SIZE(argument));
    for (Py_ssize_t i = 0; items && i < PyTuple_GET_SIZE(items); i++) {
        PyObject *item = filled(PySequence_Fast_GET_ITEM(argument, i), tensors);
        if (item)
            PyTuple_SET_ITEM(items, i, item);
        else
            Py_CLEAR(items);
    }
    return items;
}

static PyObject *call_operator(PyObject *call, PyObject *const *operands, PyObject *const *results)
{
    PyObject *args = filled(PyTuple_GET_ITEM(call, ARGS), operands), *kwargs = args ? PyDict_New() : NULL;
    PyObject *name = NULL, *value = NULL, *names = PyTuple_GET_ITEM(call, OUT_NAMES);
    for (Py_ssize_t at = 0; kwargs && PyDict_Next(PyTuple_GET_ITEM(call, KWARGS), &at, &name, &value);) {
        if (!(value = filled(value, operands)) || PyDict_SetItem(kwargs, name, value)) Py_CLEAR(kwargs);
        Py_XDECREF(value);
    }
    for (Py_ssize_t i = 0; kwargs && i < PyTuple_GET_SIZE(names); i++)
        if (PyDict_SetItem(kwargs, PyTuple_GET_ITEM(names, i), results[i])) Py_CLEAR(kwargs);
    PyObject *returned = kwargs ? PyObject_Call(PyTuple_GET_ITEM(call, FUNCTION), args, kwargs) : NULL;
    Py_XDECREF(args);
    Py_XDECREF(kwargs);
    return returned;
}

/* Copies those of the returned tensors that are not in place. False if one is not as it was in learning. */
static bool take_results(PyObject *returned, PyObject *const *results, const ws_tensor_desc *layouts,
                         int count)
{
    const bool is_sequence = PyTuple_Check(returned) || PyList_Check(returned);
    int taken = 0;
    for (Py_ssize_t i = 0; i < (is_sequence ? PySequence_Fast_GET_SIZE(returned) : 1); i++) {
        PyObject *item = is_sequence ? PySequence_Fast_GET_ITEM(returned, i) : returned;
        ws_tensor_desc found;
        if (item == Py_None) continue;
        if (taken == count || !ws_read_layout(item, &found) || found.dtype != layouts[taken].dtype ||
            !ws_shape_equal(&found.shape, &layouts[taken].shape))
            return false;
        if (item == results[taken] ? ws_span(&found) && !ws_same_layout(&found, &layouts[taken])
                                   : copy(results[taken], item))
            return false;
        taken++;
    }
    return taken == count;
}

static bool call_directly(PyObject *call, const ws_buffer *operands, int operand_count,
                          const ws_buffer *results, int result_count)
{
    PyObject *tensors[MOST_TENSORS], *returned = NULL;
    ws_tensor_desc layouts[MOST_TENSORS];
    int made = 0;
    for (; made < operand_count + result_count; made++) {
        const bool is_operand = made < operand_count;
        const ws_buffer *buffer = is_operand ? &operands[made] : &results[made - operand_count];
        ws_tensor_desc *layout = &layouts[made];
        if (read_layout(PyTuple_GET_ITEM(PyTuple_GET_ITEM(call, LAYOUTS), made), buffer, layout) < 0 ||
            !(tensors[made] = is_operand ? operand_tensor(buffer, layout) : ws_tensor_on(layout)))
            break;
    }
    if (made == operand_count + result_count)
        returned = call_operator(call, tensors, tensors + operand_count);
    const bool succeeded =
        returned && take_results(returned, tensors + operand_count, layouts + operand_count, result_count);
    Py_XDECREF(returned);
    while (made--)
        Py_DECREF(tensors[made]);
    return succeeded;
}

bool ws_call_delegate(void *host, int64_t slot, const ws_buffer *operands, int operand_count,
                      const ws_buffer *results, int result_count)
{
    PyGILState_STATE state = PyGILState_Ensure();
    const ws_delegation *from = host;
    PyObject *delegate = from->delegates[slot].object;
    PyObject *call = from->delegates[slot].communicates || operand_count + result_count > MOST_TENSORS
                         ? NULL
                         : PyObject_GetAttr(delegate, ws_names.direct_call);
    const bool is_direct = call && call != Py_None && is_undisturbed(call) > 0;
    PyErr_Clear();
    const bool succeeded =
        is_direct ? call_directly(call, operands, operand_count, results, result_count)
                  : !ws_steal_status(PyObject_CallFunction(ws_py_running.run_delegate, "ONN", delegate,
                                                           ws_describe_buffers(operands, operand_count, 0),
                                                           ws_describe_buffers(results, result_count, 0)));
    PyErr_Clear(); /* the interpreter will meet it again, in program order */
    Py_XDECREF(call);
    PyGILState_Release(state);
    return succeeded;
}
