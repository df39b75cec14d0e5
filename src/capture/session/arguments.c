#include "capture/session/arguments.h"

#include "capture/torch/device.h"

enum { DEEPEST = 6, MOST_COMPARED = 16 };

typedef struct {
    ws_arguments *out;
    ws_number_rule rule;
    bool tracks_grad;
} gathering;

static int put_in_key(ws_arguments *out, char tag, const void *bytes, size_t length)
{
    if (!WS_RESERVE(out->key, length + 1)) return ws_no_memory();
    out->key.items[out->key.count] = tag;
    if (length) memcpy(out->key.items + out->key.count + 1, bytes, length);
    out->key.count += length + 1;
    return 0;
}

static int put(ws_arguments *out, char tag, const void *bytes, size_t length)
{
    if (out->example) {
        ws_add_bones(out->example, &tag, 1);
        ws_add_bones(out->example, bytes, length);
    }
    return put_in_key(out, tag, bytes, length);
}

/* Strides have no `role`. */
static int put_sizes(ws_arguments *out, const int64_t *numbers, int count, int role)
{
    for (int i = 0; out->example && i < count; i++)
        if (!role)
            ws_add_number(out->example, numbers[i], out->role);
        else
            ws_add_size(out->example, numbers[i], out->role | role);
    return put_in_key(out, ',', numbers, (size_t)count * sizeof *numbers);
}

static int put_integer(ws_arguments *out, char tag, int64_t number)
{
    return put(out, tag, &number, sizeof number);
}

static int put_text(ws_arguments *out, PyObject *text)
{
    Py_ssize_t length = 0;
    const char *bytes = PyUnicode_AsUTF8AndSize(text, &length);
    return !bytes || put_integer(out, 's', length) || put(out, '"', bytes, (size_t)length) ? -1 : 0;
}

static int put_tensor(const gathering *how, PyObject *object)
{
    ws_arguments *out = how->out;
    if (!WS_RESERVE(out->tensors, 1)) return ws_no_memory();
    size_t count = out->tensors.count;
    ws_tensor_argument *argument = &out->tensors.items[count];
    if (!ws_describe(object, &argument->tensor)) {
        out->foreign_tensor = true;
        return 0;
    }
    int requires_grad = how->tracks_grad ? ws_requires_grad(object) : 0;
    if (requires_grad < 0) return -1;
    out->any_requires_grad |= argument->requires_grad = requires_grad;
    out->tensors.count++;
    argument->repeated = false;
    for (size_t i = 0; count < MOST_COMPARED && i < count; i++)
        if ((argument->repeated = out->tensors.items[i].tensor.object == object))
            return put_integer(out, '=', (int64_t)i);
    const ws_tensor_desc *layout = &argument->tensor.layout;
    char header[] = {(char)layout->dtype, (char)layout->shape.rank, (char)requires_grad, (char)layout->device,
                     (char)(layout->is_complex + layout->is_conjugate)};
    int rank = layout->shape.rank;
    if (put(out, 'T', header, sizeof header) || put_sizes(out, layout->shape.sizes, rank, WS_COMPARED))
        return -1;
    /* What a call counts is then checked, even if its sizes have always had the same product. */
    if (out->example) ws_add_number(out->example, ws_shape_elements(&layout->shape), out->role);
    return put_sizes(out, layout->strides, rank, 0);
}

static int put_data(ws_arguments *out, char tag, double value, PyObject *object)
{
    if (!WS_PUSH(out->numbers, (ws_number_argument){value, out->leaves - 1, object})) return ws_no_memory();
    return put(out, tag, NULL, 0);
}

static bool is_singleton(PyObject *object)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(ws_py_torch.singleton_types); i++)
        if ((PyObject *)Py_TYPE(object) == PyTuple_GET_ITEM(ws_py_torch.singleton_types, i)) return true;
    return false;
}

/* "cuda" and `.cuda()` mean whichever GPU is current. A forked child has none. */
static int put_current_gpu(ws_arguments *out)
{
    PyObject *ordinal = PyObject_CallNoArgs(ws_py_gpu.current_gpu);
    if (!ordinal && !PyErr_ExceptionMatches(PyExc_RuntimeError)) return -1;
    PyErr_Clear();
    int status = put_integer(out, 'c', ordinal ? PyLong_AsLong(ordinal) : -1);
    Py_XDECREF(ordinal);
    return status;
}

/* A number so large that eager may refuse it stays in the key, where the call is learned for that value. */
static int put_leaf(const gathering *how, PyObject *object, bool is_data)
{
    ws_arguments *out = how->out;
    out->leaves++;
    if (PyLong_CheckExact(object)) {
        int overflow = 0;
        int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
        out->foreign_object |= overflow != 0;
        if (is_data && number > INT32_MIN && number < INT32_MAX)
            return put_data(out, 'i', (double)number, object);
        return put(out, 'I', NULL, 0) ? -1 : put_sizes(out, &number, 1, WS_COMPARED | WS_DIVISOR);
    }
    if (ws_is_tensor(object)) return put_tensor(how, object);
    if (is_singleton(object)) return put(out, 'o', (const void *)&object, sizeof(PyObject *));
    if (PyFloat_Check(object)) {
        double number = PyFloat_AS_DOUBLE(object);
        if (is_data && ws_is_within(number, WS_LARGEST_BF16))
            return put_data(out, ws_is_within(number, WS_LARGEST_F16) ? 'f' : 'l', number, object);
        return put(out, 'F', &number, sizeof number);
    }
    if (PyComplex_Check(object)) {
        const double parts[] = {PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object)};
        return put(out, 'C', parts, sizeof parts);
    }
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (PyUnicode_CheckExact(object)) return put_text(out, object);
    if (type == ws_py_torch.Device)
        return put_integer(out, 'd', PyObject_Hash(object)); /* its type and index */
    if (type == ws_py_torch.Generator && !out->generator) {
        out->generator = object;
        return put(out, 'g', NULL, 0);
    }
    out->foreign_object = true;
    return 0;
}

static int put_object(const gathering *how, PyObject *object, int depth) /* NOLINT(misc-no-recursion) */
{
    bool is_sequence = PyTuple_Check(object) || PyList_Check(object);
    if (!is_sequence && !PySlice_Check(object)) return put_leaf(how, object, depth < (int)how->rule);
    if (depth == DEEPEST) {
        how->out->foreign_tensor = true; /* it may hide one */
        return 0;
    }
    if (!is_sequence) {
        const PySliceObject *slice = (PySliceObject *)object;
        ws_example *example = how->out->example;
        size_t first = example ? example->roles.count : 0;
        if (put(how->out, ':', NULL, 0) || put_object(how, slice->start, depth + 1) ||
            put_object(how, slice->stop, depth + 1))
            return -1;
        while (example && first < example->roles.count)
            example->roles.items[first++] |= WS_BOUND;
        return put_object(how, slice->step, depth + 1);
    }
    if (put(how->out, PyList_Check(object) ? '[' : '(', NULL, 0)) return -1;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); i++)
        if (put_object(how, PySequence_Fast_GET_ITEM(object, i), depth + 1)) return -1;
    return put(how->out, ')', NULL, 0);
}

int ws_gather_arguments(ws_arguments *arguments, PyObject *args, PyObject *kwargs, ws_number_rule rule,
                        bool tracks_grad)
{
    arguments->key.count = arguments->tensors.count = arguments->numbers.count = 0;
    arguments->generator = NULL;
    arguments->leaves = 0;
    arguments->any_requires_grad = arguments->foreign_tensor = arguments->foreign_object = false;
    gathering how = {arguments, rule, tracks_grad};
    PyObject *dtype = PyObject_CallNoArgs(ws_py_torch.get_default_dtype);
    if (ws_steal_status(dtype) || put(arguments, (char)tracks_grad, (const void *)&dtype, sizeof(PyObject *)))
        return -1;
    if (ws_gpus_in_use && put_current_gpu(arguments)) return -1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); i++)
        if (put_object(&how, PyTuple_GET_ITEM(args, i), 0)) return -1;
    PyObject *name = NULL, *value = NULL;
    for (Py_ssize_t at = 0; kwargs && PyDict_Next(kwargs, &at, &name, &value);)
        if (put(arguments, 'k', NULL, 0) || put_text(arguments, name) || put_object(&how, value, 0))
            return -1;
    return 0;
}

int ws_describe_arguments(ws_arguments *arguments, const ws_call *call, ws_number_rule rule, bool tracks_grad,
                          ws_example *example, int role)
{
    ws_add_number(example, 0, WS_OPENS);
    arguments->example = example;
    arguments->role = role;
    int status = ws_gather_arguments(arguments, call->args, call->kwargs, rule, tracks_grad);
    arguments->example = NULL;
    return !status && example->failed ? ws_no_memory() : status;
}

void ws_arguments_free(ws_arguments *arguments)
{
    free(arguments->key.items);
    free(arguments->tensors.items);
    free(arguments->numbers.items);
}
