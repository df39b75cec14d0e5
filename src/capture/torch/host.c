#include "capture/torch/host.h"

struct ws_host ws_host;
struct ws_names ws_names;

static int bind_object(PyObject *objects, const char *name, PyObject **field)
{
    PyObject *object = PyMapping_GetItemString(objects, name);
    if (!object) return -1;
    Py_XSETREF(*field, object);
    return 0;
}

static int intern(const char *name, PyObject **field)
{
    return *field || (*field = PyUnicode_InternFromString(name)) ? 0 : -1;
}

int ws_bind_host(PyObject *objects)
{
#define BIND(name) bind_object(objects, #name, &ws_host.name) ||
#define INTERN(name) intern(#name, &ws_names.name) ||
    return WS_HOST(BIND) WS_NAMES(INTERN) false ? -1 : 0;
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
