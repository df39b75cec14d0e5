/* Shows Python the operator table of ir/ops.h. python/wholestep/_core.pyi describes the rows. */
#include "ir/ops.h"
#include "module/contents.h"

/* Both return a new reference, or NULL with an exception set. */

static PyObject *accepted_dtypes(const ws_op_info *op)
{
    PyObject *names = PyList_New(0);
    for (ws_dtype dtype = 0; names && dtype < WS_DTYPE_COUNT; dtype++) {
        if (!ws_is_accepted(op->accepts, dtype)) continue;
        PyObject *name = PyUnicode_FromString(ws_dtypes[dtype].name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *operators(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    static const char *const kinds[] = {
        [WS_KIND_POINTWISE] = "pointwise", [WS_KIND_MARKER] = "marker", [WS_KIND_STRUCTURED] = "structured"};
    PyObject *rows = PyList_New(0);
    for (const ws_op_info *op = ws_ops; rows && op < ws_ops + WS_OP_COUNT; op++) {
        PyObject *row =
            Py_BuildValue("ssiNOO", op->name, kinds[op->kind], op->operands, accepted_dtypes(op),
                          op->gives == WS_GIVES_BOOL ? Py_True : Py_False, op->rounds ? Py_True : Py_False);
        if (!row || PyList_Append(rows, row)) Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return rows;
}

PyMethodDef ws_operator_functions[] = {
    {"operators", operators, METH_NOARGS, NULL},
    {0},
};
