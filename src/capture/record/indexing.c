#include "capture/record/indexing.h"

#include "capture/record/record.h"
#include "capture/session/aside.h"

/* A list of so many indices is more likely a batch than a constant. */
enum { LONG_LIST = 16 };

static bool is_plain_index(PyObject *index)
{
    if (!PySlice_Check(index)) return PyLong_CheckExact(index) || index == Py_None || index == Py_Ellipsis;
    PyObject *parts[] = {((PySliceObject *)index)->start, ((PySliceObject *)index)->stop,
                         ((PySliceObject *)index)->step};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(parts); i++)
        if (parts[i] != Py_None && !PyLong_CheckExact(parts[i])) return false;
    return true;
}

static bool holds_only_ints(PyObject *list)
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++)
        if (!PyLong_CheckExact(PyList_GET_ITEM(list, i))) return false;
    return true;
}

static ws_handling write_to_view(ws_session *session, const ws_call *call, PyObject **result)
{
    PyObject *whole = NULL, *index = NULL, *value = NULL, *written = NULL;
    if (!PyArg_ParseTuple(call->args, "OOO", &whole, &index, &value)) return WS_FAILED;
    ws_call write = {ws_is_tensor(value) ? ws_py_torch.copy_ : ws_py_torch.fill_,
                     Py_BuildValue("NO", PyObject_GetItem(whole, index), value), NULL, false};
    ws_handling handling = write.args ? ws_record(session, &write, &written) : WS_FAILED;
    Py_XDECREF(write.args);
    Py_XDECREF(written);
    if (handling == WS_RECORDED) *result = Py_NewRef(Py_None);
    return handling;
}

/* The elements of a mask that cost no flush, as a real tensor; or None. */
static PyObject *known_mask(ws_session *session, ws_tensor mask)
{
    int state = ws_state_of(session, &mask);
    if (state < WS_PENDING) return state < 0 ? NULL : Py_NewRef(mask.object);
    ws_tensor_desc layout = ws_layout_like(&mask.layout);
    PyObject *values = ws_new_tensor(&layout);
    int found = values ? ws_compute_tensor(session, &mask, layout.data, layout.strides) : -1;
    if (found <= 0) Py_XSETREF(values, found < 0 ? NULL : Py_NewRef(Py_None));
    return values;
}

/* The place in `items` of the one mask among whole axes, slices and new axes, if it fits the tensor; or
 * WS_NONE. */
static Py_ssize_t find_mask(PyObject *const *items, Py_ssize_t count, const ws_shape *whole, ws_tensor *mask)
{
    Py_ssize_t found = WS_NONE;
    for (Py_ssize_t i = 0, axis = 0; i < count; i++) {
        if (PySlice_Check(items[i]) || items[i] == Py_None) {
            axis += items[i] != Py_None;
            continue;
        }
        const ws_shape *shape = &mask->layout.shape;
        if (found != WS_NONE || !ws_describe(items[i], mask) || mask->layout.dtype != WS_BOOL ||
            mask->layout.device || !shape->rank || whole->rank < axis + shape->rank ||
            memcmp(whole->sizes + axis, shape->sizes, (size_t)shape->rank * sizeof(int64_t)) != 0)
            return WS_NONE;
        found = i;
    }
    return found;
}

static PyObject *with_indices(PyObject *index, Py_ssize_t place, PyObject *indices)
{
    PyObject *items = PyTuple_CheckExact(index) ? PySequence_List(index) : PyList_New(0);
    PyObject *joined =
        items && !PyList_SetSlice(items, place, place + 1, indices) ? PyList_AsTuple(items) : NULL;
    Py_XDECREF(items);
    return joined;
}

/* Eager turns a mask into indices. If that takes no flush, they can be data of the graph. */
static ws_handling select_by_mask(ws_session *session, const ws_call *call, ws_tensor whole,
                                  const ws_tensor *mask, Py_ssize_t place, PyObject **result)
{
    int state = ws_state_of(session, &whole);
    if (state >= 0 && state != WS_PENDING) state = ws_state_of(session, mask);
    int matters = state < 0 ? -1 : state == WS_PENDING ? 1 : ws_requires_grad(whole.object);
    PyObject *values = matters < 0 ? NULL : matters ? known_mask(session, *mask) : Py_NewRef(Py_None);
    if (!values || values == Py_None)
        return ws_steal_status(values) ? WS_FAILED : ws_record(session, call, result);
    WS_NOTIFY(session, handling, call, WS_OPAQUE); /* the indices follow from no guard */
    PyObject *indices = PyObject_CallOneArg(ws_py_torch.where, values);
    Py_DECREF(values);
    ws_tensor first;
    if (!indices || ws_require_tensor(PyTuple_GET_ITEM(indices, 0), &first)) {
        Py_XDECREF(indices);
        return WS_FAILED;
    }
    session->costs.shapes = session->costs.shapes * 31 + (uint64_t)first.layout.shape.sizes[0] + 1;
    ws_call indexing = {
        call->function,
        Py_BuildValue("ON", whole.object, with_indices(PyTuple_GET_ITEM(call->args, 1), place, indices)),
        NULL, false};
    Py_DECREF(indices);
    ws_handling handling = indexing.args ? ws_record(session, &indexing, result) : WS_FAILED;
    Py_XDECREF(indexing.args);
    return handling;
}

/* A place in a data set or a replay buffer changes on every call. A template would be learned for each, on a
 * copy of the whole tensor, and would put the place in the graph. */
ws_handling ws_record_indexing(ws_session *session, const ws_call *call, ws_handling handling,
                               PyObject **result)
{
    PyObject *index = PyTuple_GET_SIZE(call->args) > 1 ? PyTuple_GET_ITEM(call->args, 1) : Py_True;
    ws_tensor whole, mask;
    bool is_tuple = PyTuple_CheckExact(index);
    Py_ssize_t place = handling == WS_GET_ITEM && !session->runner->is_symbolic &&
                               ws_describe(PyTuple_GET_ITEM(call->args, 0), &whole) &&
                               !whole.layout.is_complex
                           ? find_mask(is_tuple ? PySequence_Fast_ITEMS(index) : &index,
                                       is_tuple ? PyTuple_GET_SIZE(index) : 1, &whole.layout.shape, &mask)
                           : WS_NONE;
    if (place != WS_NONE) return select_by_mask(session, call, whole, &mask, place, result);
    bool is_plain = PyTuple_CheckExact(index) || is_plain_index(index);
    for (Py_ssize_t i = 0; is_plain && PyTuple_CheckExact(index) && i < PyTuple_GET_SIZE(index); i++)
        is_plain = is_plain_index(PyTuple_GET_ITEM(index, i));
    if (!is_plain &&
        !(PyList_CheckExact(index) && PyList_GET_SIZE(index) >= LONG_LIST && holds_only_ints(index)))
        return ws_record(session, call, result);
    ws_arguments *arguments = &session->arguments;
    int tracks_grad = ws_steal_bool(PyObject_CallNoArgs(ws_py_torch.is_grad_enabled));
    if (tracks_grad < 0 || ws_gather_arguments(arguments, call->args, NULL, WS_NUMBERS_IN_KEY, tracks_grad))
        return WS_FAILED;
    if (arguments->any_requires_grad || arguments->foreign_tensor || arguments->foreign_object)
        return ws_record(session, call, result);
    if (!is_plain) return WS_GENERAL; /* there the list becomes a tensor, and so data */
    if (handling == WS_GET_ITEM) return WS_DIRECT;
    /* A loop that fills a tensor row by row is better served by one value than by a piece for each row. */
    int state = ws_state_of(session, &arguments->tensors.items[0].tensor);
    if (state < 0) return WS_FAILED;
    return state >= WS_PENDING ? ws_record(session, call, result) : write_to_view(session, call, result);
}
