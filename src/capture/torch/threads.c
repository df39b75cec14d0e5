#include "capture/torch/threads.h"

#include <sched.h>

bool ws_has_other_threads(void)
{
    PyThreadState *first = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    return first != PyThreadState_Get() || PyThreadState_Next(first);
}

#if PY_VERSION_HEX < 0x030C0000

/* An interruption stands in the place of a thread's own trace function until it has happened. */
enum { FUNCTION, FRAME, IS_ONLY_THERE, TRACED_OPCODES, TRACER, TRACER_OBJECT };

static int on_event(PyObject *interruption, PyFrameObject *frame, int event, PyObject *value)
{
    PyObject **parts = PySequence_Fast_ITEMS(interruption);
    Py_tracefunc tracer = NULL;
    memcpy((void *)&tracer, PyBytes_AS_STRING(parts[TRACER]), sizeof tracer);
    PyObject *object = parts[TRACER_OBJECT] == Py_None ? NULL : parts[TRACER_OBJECT];
    if (parts[IS_ONLY_THERE] == Py_True && parts[FRAME] != (PyObject *)frame)
        return tracer ? tracer(object, frame, event, value) : 0;
    Py_INCREF(interruption);
    int status = _PyEval_SetTrace(PyThreadState_Get(), tracer, object);
    if (!status && parts[FRAME] != Py_None)
        status = PyObject_SetAttrString(parts[FRAME], "f_trace_opcodes", parts[TRACED_OPCODES]);
    if (!status) status = ws_steal_status(PyObject_CallNoArgs(parts[FUNCTION]));
    if (!status && tracer && (event != PyTrace_OPCODE || parts[TRACED_OPCODES] == Py_True))
        status = tracer(object, frame, event, value);
    Py_DECREF(interruption);
    return status;
}

/* With `place` NULL it happens at the thread's next instruction, wherever that is. */
static int interrupt(PyThreadState *thread, PyObject *function, PyObject *place)
{
    /* A thread of C's is listed just before its state is filled in, for which it needs no GIL. */
    while (!__atomic_load_n(&thread->_initialized, __ATOMIC_ACQUIRE))
        sched_yield();
    if (thread->c_tracefunc == on_event) return 0;
    PyObject *frame = place ? Py_NewRef(place) : (PyObject *)PyThreadState_GetFrame(thread);
    PyObject *interruption =
        Py_BuildValue("OOONy#O", function, frame ? frame : Py_None, place ? Py_True : Py_False,
                      frame ? PyObject_GetAttrString(frame, "f_trace_opcodes") : Py_NewRef(Py_False),
                      (const char *)&thread->c_tracefunc, (Py_ssize_t)sizeof thread->c_tracefunc,
                      thread->c_traceobj ? thread->c_traceobj : Py_None);
    int status = !interruption || (frame && PyObject_SetAttrString(frame, "f_trace_opcodes", Py_True))
                     ? -1
                     : _PyEval_SetTrace(thread, on_event, interruption);
    Py_XDECREF(frame);
    Py_XDECREF(interruption);
    return status;
}

#else

static int interrupt(PyThreadState *Py_UNUSED(thread), PyObject *Py_UNUSED(function),
                     PyObject *Py_UNUSED(place))
{
    PyErr_SetString(PyExc_NotImplementedError, "use sys.monitoring");
    return -1;
}

#endif

PyObject *ws_interrupt_threads(PyObject *Py_UNUSED(module), PyObject *function)
{
    int status = 0, collects = PyGC_Disable(); /* a finaliser could let a thread end under us */
    for (PyThreadState *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); thread && !status;
         thread = PyThreadState_Next(thread))
        if (thread != PyThreadState_Get()) status = interrupt(thread, function, NULL);
    if (collects) PyGC_Enable();
    return status ? NULL : Py_NewRef(Py_None);
}

PyObject *ws_interrupt_frame(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *function = NULL, *frame = NULL;
    if (!PyArg_ParseTuple(args, "OO!", &function, &PyFrame_Type, &frame)) return NULL;
    return interrupt(PyThreadState_Get(), function, frame) ? NULL : Py_NewRef(Py_None);
}
