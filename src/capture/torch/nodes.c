#include "capture/torch/nodes.h"

#include "capture/torch/tensor.h"

enum { MOST_ATTRS = 32 };

static PyObject *operands_of(const ws_graph *graph, ws_id id)
{
    int count = (int)ws_at(graph, id)->operand_count;
    int64_t *operands = ws_allocate((size_t)count, sizeof *operands);
    if (!operands) return NULL;
    for (int i = 0; i < count; i++)
        operands[i] = ws_operand(graph, id, i);
    PyObject *tuple = ws_integers(operands, count);
    PyMem_Free(operands);
    return tuple;
}

/* The equal object that `seen` has already, or else this one. A long graph repeats most names and shapes. */
static PyObject *shared(PyObject *seen, PyObject *made)
{
    if (made) Py_SETREF(made, Py_XNewRef(PyDict_SetDefault(seen, made, made)));
    return made;
}

PyObject *ws_nodes_of(const ws_graph *graph)
{
    PyObject *seen = PyDict_New(), *nodes = seen ? PyList_New(ws_count(graph)) : NULL;
    for (ws_id id = 0; nodes && id < ws_count(graph); id++) {
        const ws_node *at = ws_at(graph, id);
        PyObject *node =
            Py_BuildValue("NNNNN", shared(seen, PyUnicode_FromString(ws_ops[at->op].name)),
                          shared(seen, PyUnicode_FromString(ws_dtypes[at->dtype].name)),
                          shared(seen, ws_integers(ws_sizes(graph, id), at->rank)), operands_of(graph, id),
                          shared(seen, ws_integers(ws_attrs(graph, id), at->attr_count)));
        if (node)
            PyList_SET_ITEM(nodes, id, node);
        else
            Py_CLEAR(nodes);
    }
    Py_XDECREF(seen);
    return nodes;
}

static int parse_node(PyObject *node, ws_graph *graph)
{
    const char *op = NULL, *dtype = NULL;
    PyObject *shape = NULL, *operands = NULL, *attrs = NULL;
    if (!PyArg_Parse(node, "(ssOO!O)", &op, &dtype, &shape, &PyTuple_Type, &operands, &attrs)) return -1;
    int64_t sizes[WS_MAX_RANK], numbers[MOST_ATTRS];
    ws_spec spec = {.op = ws_op_named(op, strlen(op)), .sizes = sizes, .attrs = numbers};
    spec.dtype = ws_dtype_named(dtype, strlen(dtype));
    if (spec.op == WS_OP_COUNT || spec.dtype == WS_DTYPE_COUNT) {
        PyErr_Format(PyExc_ValueError, "the IR has no %.40s of %.40s", op, dtype);
        return -1;
    }
    if ((spec.rank = ws_parse_integers(shape, sizes, WS_MAX_RANK)) < 0) return -1;
    if ((spec.attr_count = ws_parse_integers(attrs, numbers, MOST_ATTRS)) < 0) return -1;
    spec.operand_count = (int)PyTuple_GET_SIZE(operands);
    ws_id *ids = ws_allocate((size_t)spec.operand_count, sizeof *ids);
    int status = ids ? 0 : -1;
    for (int i = 0; !status && i < spec.operand_count; i++)
        status = PyArg_Parse(PyTuple_GET_ITEM(operands, i), "i", &ids[i]) ? 0 : -1;
    spec.operands = ids;
    if (!status) ws_append(graph, &spec);
    PyMem_Free(ids);
    return status;
}

int ws_parse_nodes(PyObject *nodes, ws_graph *graph)
{
    if (!PyList_Check(nodes)) {
        PyErr_SetString(PyExc_TypeError, "expected a list of nodes");
        return -1;
    }
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(nodes); i++)
        if (parse_node(PyList_GET_ITEM(nodes, i), graph)) return -1;
    if (graph->failed) return ws_no_memory();
    ws_error error;
    if (ws_verify(graph, &error) == WS_OK) return 0;
    PyErr_SetString(PyExc_ValueError, error.message);
    return -1;
}
