#include "capture/torch/tensor.h"

#include "capture/torch/device.h"

/* DLPack's structures, as far as we use them. */
typedef struct {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *sizes, *strides;
    uint64_t byte_offset;
} dl_tensor;

enum { DL_CPU = 1, DL_CUDA = 2, DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };

static const uint8_t codes[WS_DTYPE_COUNT] = {
    [WS_BOOL] = DL_BOOL, [WS_U8] = DL_UINT,   [WS_I8] = DL_INT,      [WS_I16] = DL_INT,   [WS_I32] = DL_INT,
    [WS_I64] = DL_INT,   [WS_F16] = DL_FLOAT, [WS_BF16] = DL_BFLOAT, [WS_F32] = DL_FLOAT, [WS_F64] = DL_FLOAT,
};

static const ws_dl_exchange *exchange;
static PyObject *placing_keywords;

int ws_bind_dlpack(void)
{
    exchange = PyCapsule_GetPointer(ws_py_torch.dlpack_api, "dlpack_exchange_api");
    if (!exchange) return -1;
    if (exchange->major != 1 || !exchange->describe) {
        PyErr_SetString(PyExc_ImportError, "torch's DLPack interface is not version 1");
        return -1;
    }
    Py_XSETREF(placing_keywords, PyTuple_Pack(2, ws_names.dtype, ws_names.device));
    return placing_keywords ? 0 : -1;
}

const ws_dl_exchange *ws_dlpack_exchange(void)
{
    return exchange;
}

bool ws_read_layout(PyObject *object, ws_tensor_desc *layout)
{
    dl_tensor seen;
    if (exchange->describe(object, &seen) != 0) {
        PyErr_Clear();
        return false;
    }
    int device = seen.device_type == DL_CUDA && ws_gpus_are_usable() ? seen.device_id + 1 : 0;
    if ((!device && seen.device_type != DL_CPU) || seen.rank > WS_MAX_RANK || seen.lanes != 1) return false;
    int dtype = WS_DTYPE_COUNT - 1;
    while (dtype >= 0 && (codes[dtype] != seen.code || ws_dtypes[dtype].bytes * 8 != seen.bits))
        dtype--;
    if (dtype < 0) return false;
    *layout = (ws_tensor_desc){.dtype = (ws_dtype)dtype, .shape.rank = seen.rank, .device = device};
    for (int axis = 0; axis < seen.rank; axis++) {
        layout->shape.sizes[axis] = seen.sizes[axis];
        layout->strides[axis] = seen.strides[axis];
    }
    if (!seen.data) return !ws_span(layout);
    layout->data = (char *)seen.data + seen.byte_offset;
    return true;
}

bool ws_has_layout(PyObject *tensor, const ws_tensor_desc *layout, char **data)
{
    dl_tensor seen;
    if (exchange->describe(tensor, &seen) != 0) {
        PyErr_Clear();
        return false;
    }
    *data = seen.data ? (char *)seen.data + seen.byte_offset : NULL;
    int device = seen.device_type == DL_CPU ? 0 : seen.device_type == DL_CUDA ? seen.device_id + 1 : -1;
    if (!layout) return device >= 0;
    if (device != layout->device) return false;
    size_t bytes = ws_dtypes[layout->dtype].bytes;
    if (seen.rank != layout->shape.rank || seen.code != codes[layout->dtype] || seen.bits != bytes * 8 ||
        seen.lanes != 1 || ((uintptr_t)*data & (bytes - 1)))
        return false;
    for (int axis = 0; axis < seen.rank; axis++)
        if (seen.sizes[axis] != layout->shape.sizes[axis] || seen.strides[axis] != layout->strides[axis])
            return false;
    return seen.data || !ws_span(layout);
}

bool ws_describe(PyObject *object, ws_tensor *tensor)
{
    PyObject *type = (PyObject *)Py_TYPE(object);
    tensor->object = object;
    if ((type != ws_py_torch.Tensor && type != ws_py_torch.Parameter) ||
        !ws_read_layout(object, &tensor->layout))
        return false;
    if (!ws_is_aligned(&tensor->layout)) {
        if (ws_steal_status(PyObject_CallOneArg(ws_py_storages.align, object))) PyErr_Clear();
        if (!ws_read_layout(object, &tensor->layout)) return false;
    }
    int negated = ws_steal_bool(PyObject_CallOneArg(ws_py_torch.is_neg, object)); /* DLPack drops this bit */
    if (negated < 0) PyErr_Clear();
    return !negated;
}

int ws_require_tensor(PyObject *object, ws_tensor *tensor)
{
    if (ws_describe(object, tensor)) return 0;
    PyErr_Format(PyExc_RuntimeError,
                 "wholestep expected a plain strided tensor, and found a %s of another kind",
                 Py_TYPE(object)->tp_name);
    return -1;
}

PyObject *ws_new_tensor(ws_tensor_desc *layout)
{
    PyObject *sizes = ws_integers(layout->shape.sizes, layout->shape.rank);
    PyObject *strides = sizes ? ws_integers(layout->strides, layout->shape.rank) : NULL, *object = NULL;
    bool is_plain = false;
    PyObject *device = strides ? ws_device_object(layout->device) : NULL;
    if (device) {
        PyObject *arguments[] = {sizes, strides, PyTuple_GET_ITEM(ws_py_torch.dtypes, layout->dtype), device};
        object = layout->device
                     ? PyObject_Vectorcall(ws_py_torch.empty_strided, arguments, 2, placing_keywords)
                     : PyObject_Vectorcall(ws_py_torch.empty_on_cpu, arguments, 3, NULL);
        if (object && !(is_plain = ws_read_layout(object, layout))) /* a transform or a mode wrapped it */
            Py_SETREF(object,
                      PyObject_Vectorcall(ws_py_torch.plain_empty_strided, arguments, 2, placing_keywords));
    }
    Py_XDECREF(sizes);
    Py_XDECREF(strides);
    if (object && !is_plain && !ws_read_layout(object, layout)) {
        PyErr_SetString(PyExc_RuntimeError, "wholestep cannot allocate a tensor under the active mode");
        Py_CLEAR(object);
    }
    return object;
}

int ws_requires_grad(PyObject *tensor)
{
    return ws_steal_bool(PyObject_GetAttr(tensor, ws_names.requires_grad));
}

int64_t ws_version(PyObject *tensor)
{
    PyObject *number = PyObject_GetAttr(tensor, ws_names._version);
    if (!number) {
        PyErr_Clear();
        return -1;
    }
    int64_t version = PyLong_AsLongLong(number);
    Py_DECREF(number);
    return version;
}

int ws_bump_versions(PyObject *tensors)
{
    return PyList_GET_SIZE(tensors)
               ? ws_steal_status(PyObject_CallOneArg(ws_py_torch.increment_version, tensors))
               : 0;
}

PyObject *ws_integers(const int64_t *numbers, int count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (number)
            PyTuple_SET_ITEM(tuple, i, number);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

int ws_parse_integers(PyObject *sequence, int64_t *numbers, int limit)
{
    if (!PyTuple_Check(sequence) || PyTuple_GET_SIZE(sequence) > limit) {
        PyErr_Format(PyExc_ValueError, "expected a tuple of at most %d integers", limit);
        return -1;
    }
    int count = (int)PyTuple_GET_SIZE(sequence);
    for (int i = 0; i < count; i++) {
        numbers[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(sequence, i));
        if (numbers[i] == -1 && PyErr_Occurred()) return -1;
    }
    return count;
}
