#include "capture/tape/unwinding.h"

#include "support/array.h"

enum { DEEPEST = 32 };

static _Thread_local int depth;
static _Thread_local WS_ARRAY(PyObject *) waiting;

/* Python's deallocator starts from the object's class, so it must not find this one there. */
static void free_as_base(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object), *base = type->tp_base;
    Py_SET_TYPE(object, (PyTypeObject *)Py_NewRef(base));
    Py_DECREF(type);
    depth++;
    base->tp_dealloc(object);
    depth--;
}

static void free_or_postpone(PyObject *object)
{
    PyObject_GC_UnTrack(object);
    if (depth >= DEEPEST && WS_PUSH(waiting, object)) return;
    free_as_base(object);
    if (depth || !waiting.items) return;
    while (waiting.count)
        free_as_base(waiting.items[--waiting.count]);
    free((void *)waiting.items);
    memset(&waiting, 0, sizeof waiting);
}

PyObject *ws_unwind_iteratively(PyObject *Py_UNUSED(module), PyObject *type)
{
    if (!PyType_Check(type) || !PyType_HasFeature((PyTypeObject *)type, Py_TPFLAGS_HEAPTYPE))
        return PyErr_Format(PyExc_TypeError, "expected a Python class");
    ((PyTypeObject *)type)->tp_dealloc = free_or_postpone;
    Py_RETURN_NONE;
}
