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

typedef struct dl_managed {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_managed *self);
    uint64_t flags;
    dl_tensor tensor;
    int64_t sizes[WS_MAX_RANK], strides[WS_MAX_RANK]; /* ours */
} dl_managed;

enum {
    DL_CPU = 1,
    DL_CUDA = 2,
    DL_INT = 0,
    DL_UINT = 1,
    DL_FLOAT = 2,
    DL_BFLOAT = 4,
    DL_COMPLEX = 5,
    DL_BOOL = 6
};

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

/* Describes a complex tensor as its pairs, with their sizes and strides in `room`. */
static bool split_into_pairs(dl_tensor *seen, int64_t room[2][WS_MAX_RANK])
{
    if (seen->rank >= WS_MAX_RANK || seen->bits < 64) return false;
    for (int axis = 0; axis <= seen->rank; axis++) {
        room[0][axis] = axis < seen->rank ? seen->sizes[axis] : 2;
        room[1][axis] = axis < seen->rank ? 2 * seen->strides[axis] : 1;
    }
    seen->rank++;
    seen->code = DL_FLOAT;
    seen->bits /= 2;
    seen->sizes = room[0];
    seen->strides = room[1];
    return true;
}

/* torch takes milliseconds to refuse a tensor. So once it has refused one, each is first asked whether it has
 * a storage, which costs far less, but not nothing. */
static bool ask_dlpack(PyObject *object, dl_tensor *seen)
{
    static bool has_refused;
    const bool may_ask =
        !has_refused || ws_steal_bool(PyObject_CallOneArg(ws_py_torch.has_storage, object)) > 0;
    if (may_ask && !exchange->describe(object, seen)) return true;
    PyErr_Clear();
    has_refused = true;
    return false;
}

bool ws_read_layout(PyObject *object, ws_tensor_desc *layout)
{
    dl_tensor seen;
    if (!ask_dlpack(object, &seen)) return false;
    int64_t room[2][WS_MAX_RANK];
    const bool is_complex = seen.code == DL_COMPLEX && split_into_pairs(&seen, room);
    int device = seen.device_type == DL_CUDA && ws_gpus_are_usable() ? seen.device_id + 1 : 0;
    if ((!device && seen.device_type != DL_CPU) || seen.rank > WS_MAX_RANK || seen.lanes != 1) return false;
    int dtype = WS_DTYPE_COUNT - 1;
    while (dtype >= 0 && (codes[dtype] != seen.code || ws_dtypes[dtype].bytes * 8 != seen.bits))
        dtype--;
    if (dtype < 0) return false;
    *layout = (ws_tensor_desc){
        .dtype = (ws_dtype)dtype, .shape.rank = seen.rank, .device = device, .is_complex = is_complex};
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
    int64_t room[2][WS_MAX_RANK];
    if (device != layout->device ||
        layout->is_complex != (seen.code == DL_COMPLEX && split_into_pairs(&seen, room)))
        return false;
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
    /* DLPack drops these two bits. */
    int negated = ws_steal_bool(PyObject_CallOneArg(ws_py_torch.is_neg, object));
    if (!negated && tensor->layout.is_complex) {
        int conjugate = ws_steal_bool(PyObject_CallOneArg(ws_py_torch.is_conj, object));
        tensor->layout.is_conjugate = conjugate > 0;
        negated = conjugate < 0 ? -1 : 0;
    }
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

PyObject *ws_torch_dtype(const ws_tensor_desc *layout)
{
    return layout->is_complex ? PyTuple_GET_ITEM(ws_py_torch.complex_dtypes, layout->dtype == WS_F64)
                              : PyTuple_GET_ITEM(ws_py_torch.dtypes, layout->dtype);
}

PyObject *ws_torch_sizes(const ws_tensor_desc *layout)
{
    return ws_integers(layout->shape.sizes, layout->shape.rank - layout->is_complex);
}

PyObject *ws_torch_strides(const ws_tensor_desc *layout)
{
    int64_t strides[WS_MAX_RANK];
    for (int axis = 0; axis < layout->shape.rank; axis++)
        strides[axis] = layout->is_complex ? layout->strides[axis] / 2 : layout->strides[axis];
    return ws_integers(strides, layout->shape.rank - layout->is_complex);
}

static void free_managed(dl_managed *managed)
{
    free(managed);
}

PyObject *ws_tensor_on(const ws_tensor_desc *layout)
{
    dl_managed *managed = malloc(sizeof *managed);
    if (!managed) return PyErr_NoMemory();
    const int parts = layout->is_complex ? 2 : 1;
    *managed = (dl_managed){1, WS_DLPACK_MINOR, .deleter = free_managed,
                            .tensor = {layout->data, DL_CPU, 0, layout->shape.rank - layout->is_complex,
                                       layout->is_complex ? DL_COMPLEX : codes[layout->dtype],
                                       (uint8_t)(ws_dtype_bytes(layout->dtype) * 8 * parts), 1,
                                       managed->sizes, managed->strides, 0}};
    for (int axis = 0; axis < layout->shape.rank; axis++) {
        managed->sizes[axis] = layout->shape.sizes[axis];
        managed->strides[axis] = layout->strides[axis] / parts;
    }
    void *object = NULL;
    return exchange->from_managed(managed, &object) ? NULL : object; /* torch owns it either way */
}

PyObject *ws_new_tensor(ws_tensor_desc *layout)
{
    PyObject *sizes = ws_torch_sizes(layout);
    PyObject *strides = sizes ? ws_torch_strides(layout) : NULL, *object = NULL;
    bool is_plain = false;
    PyObject *device = strides ? ws_device_object(layout->device) : NULL;
    if (device) {
        PyObject *arguments[] = {sizes, strides, ws_torch_dtype(layout), device};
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
