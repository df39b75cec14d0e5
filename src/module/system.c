/* What Python needs of support/platform.h. */
#include "module/contents.h"
#include "support/platform.h"

static PyObject *processors(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromLong(ws_processors());
}

static PyObject *exchange(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *first = NULL, *second = NULL;
    if (!PyArg_ParseTuple(args, "yy", &first, &second)) return NULL;
    return ws_exchange_paths(first, second) ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static bool list_mapping(const ws_mapping *mapping, void *list)
{
    PyObject *item =
        Py_BuildValue("KKNNN", (unsigned long long)mapping->start, (unsigned long long)mapping->end,
                      PyBool_FromLong(mapping->is_code), PyBool_FromLong(mapping->is_private),
                      PyUnicode_DecodeFSDefault(mapping->path));
    const bool is_listed = item && !PyList_Append(list, item);
    Py_XDECREF(item);
    return is_listed;
}

static PyObject *mappings(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    PyObject *list = PyList_New(0);
    if (list) ws_visit_mappings(list_mapping, list);
    if (PyErr_Occurred()) Py_CLEAR(list);
    return list;
}

PyMethodDef ws_system_functions[] = {
    {"processors", processors, METH_NOARGS, NULL},
    {"exchange", exchange, METH_VARARGS, NULL},
    {"mappings", mappings, METH_NOARGS, NULL},
    {0},
};
