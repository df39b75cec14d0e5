#include "capture/torch/host.h"

struct ws_names ws_names;

PyObject *ws_bind(PyObject **fields, const char *const *names, PyObject *objects)
{
    for (int i = 0; names[i]; i++) {
        PyObject *object = objects ? PyDict_GetItemString(objects, names[i]) : NULL;
        if (!object) return PyErr_Format(PyExc_TypeError, "the table lacks %s", names[i]);
        Py_XSETREF(fields[i], Py_NewRef(object));
    }
    Py_RETURN_NONE;
}

WS_TABLES(WS_DEFINE_TABLE)
#define BINDER(name, ENTRIES) WS_BINDER(name),
PyMethodDef ws_host_functions[] = {WS_TABLES(BINDER){0}};

int ws_intern_names(void)
{
#define INTERN(name) !(ws_names.name = PyUnicode_InternFromString(#name)) ||
    return WS_NAMES(INTERN) false ? -1 : 0;
}

int ws_steal_bool(PyObject *result)
{
    if (!result) return -1;
    int truth = PyObject_IsTrue(result);
    Py_DECREF(result);
    return truth;
}

int ws_steal_status(PyObject *result)
{
    if (!result) return -1;
    Py_DECREF(result);
    return 0;
}

int ws_no_memory(void)
{
    PyErr_NoMemory();
    return -1;
}

void *ws_allocate(size_t count, size_t size)
{
    void *memory = PyMem_Calloc(count ? count : 1, size);
    if (!memory) PyErr_NoMemory();
    return memory;
}

ws_exception ws_set_aside(void)
{
    ws_exception exception;
    PyErr_Fetch(&exception.type, &exception.value, &exception.traceback);
    return exception;
}

void ws_raise_again(ws_exception exception)
{
    if (!PyErr_Occurred()) {
        PyErr_Restore(exception.type, exception.value, exception.traceback);
        return;
    }
    Py_XDECREF(exception.type);
    Py_XDECREF(exception.value);
    Py_XDECREF(exception.traceback);
}

int ws_append_item(PyObject **list, PyObject *item)
{
    return *list || (*list = PyList_New(0)) ? PyList_Append(*list, item) : -1;
}

double ws_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
