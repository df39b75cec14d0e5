/* Follows a thread instruction by instruction. */
#define Py_BUILD_CORE_MODULE
#include "replay/cpython/cpython.h"

bool ws_has_trace_function(void)
{
    const PyThreadState *thread = PyThreadState_Get();
    return thread->c_tracefunc || thread->c_profilefunc || thread->tracing;
}

#if !WS_KNOWS_PYTHON

bool ws_can_trace(void)
{
    return false;
}

int ws_start_tracing(const ws_tracer *Py_UNUSED(chosen))
{
    return 0;
}

void ws_stop_tracing(void)
{
}

#else
#include "replay/cpython/frames.h"

static const ws_tracer *tracer;

#if PY_VERSION_HEX < 0x030C0000

static int trace(PyObject *Py_UNUSED(ignored), PyFrameObject *frame, int event, PyObject *value)
{
    if (event == PyTrace_OPCODE) {
        tracer->instruction(PyFrame_GetLasti(frame));
    } else if (event == PyTrace_CALL) {
        frame->f_trace_opcodes = true;
        const ws_frame entered = ws_view_frame(frame->f_frame);
        tracer->enter(&entered);
    } else if (event == PyTrace_RETURN) {
        frame->f_trace_opcodes = false;
        tracer->leave(value);
    }
    return 0;
}

bool ws_can_trace(void)
{
    return !ws_has_trace_function();
}

int ws_start_tracing(const ws_tracer *chosen)
{
    tracer = chosen;
    return _PyEval_SetTrace(PyThreadState_Get(), trace, NULL);
}

void ws_stop_tracing(void)
{
    PyThreadState *thread = PyThreadState_Get();
    if (thread->c_tracefunc != trace) return;
    for (_PyInterpreterFrame *frame = ws_latest_frame(thread); frame; frame = frame->previous)
        if (frame->frame_obj) frame->frame_obj->f_trace_opcodes = false;
    PyEval_SetTrace(NULL, NULL);
}

#else

enum { TOOL_COUNT = 6, OUR_TOOL = 4 };

static PyObject *enter(PyObject *Py_UNUSED(ignored), PyObject *const *Py_UNUSED(args),
                       Py_ssize_t Py_UNUSED(count))
{
    const ws_frame entered = ws_view_frame(ws_latest_frame(PyThreadState_Get()));
    tracer->enter(&entered);
    Py_RETURN_NONE;
}

static PyObject *instruction(PyObject *Py_UNUSED(ignored), PyObject *const *args, Py_ssize_t Py_UNUSED(count))
{
    tracer->instruction((int)PyLong_AsLong(args[1]));
    Py_RETURN_NONE;
}

static PyObject *leave(PyObject *has_value, PyObject *const *args, Py_ssize_t Py_UNUSED(count))
{
    tracer->leave(has_value == Py_True ? args[2] : NULL);
    Py_RETURN_NONE;
}

#define EVENT(name, function) {name, (PyCFunction)(void (*)(void))(function), METH_FASTCALL, NULL}
static PyMethodDef events[] = {
    EVENT("PY_UNWIND", leave),         EVENT("PY_RETURN", leave), EVENT("PY_YIELD", leave),
    EVENT("PY_START", enter),          EVENT("PY_RESUME", enter), EVENT("PY_THROW", enter),
    EVENT("INSTRUCTION", instruction),
};

static PyObject *monitoring, *get_tool;

bool ws_can_trace(void)
{
    if (!get_tool && (monitoring = Py_XNewRef(PySys_GetObject("monitoring"))))
        get_tool = PyObject_GetAttrString(monitoring, "get_tool");
    bool is_free = get_tool && !ws_has_trace_function();
    for (int tool = 0; is_free && tool < TOOL_COUNT; tool++) {
        PyObject *number = PyLong_FromLong(tool), *name = PyObject_CallOneArg(get_tool, number);
        is_free = name == Py_None || (name && PyUnicode_Check(name) &&
                                      !PyUnicode_CompareWithASCIIString(name, "wholestep threads"));
        Py_XDECREF(name);
        Py_DECREF(number);
    }
    if (!is_free) PyErr_Clear();
    return is_free;
}

static int listen(bool listens)
{
    PyObject *bits = PyObject_GetAttrString(monitoring, "events");
    int status = bits ? 0 : -1;
    long all = 0;
    for (size_t i = 0; !status && i < Py_ARRAY_LENGTH(events); i++) {
        PyObject *bit = PyObject_GetAttrString(bits, events[i].ml_name);
        if (bit && listens) all |= PyLong_AsLong(bit);
        PyObject *callback =
            listens ? PyCFunction_New(&events[i], i ? Py_True : Py_False) : Py_NewRef(Py_None);
        status = ws_steal_status(
            PyObject_CallMethod(monitoring, "register_callback", "iNN", OUR_TOOL, bit, callback));
    }
    Py_XDECREF(bits);
    return status ? -1 : ws_steal_status(PyObject_CallMethod(monitoring, "set_events", "il", OUR_TOOL, all));
}

int ws_start_tracing(const ws_tracer *chosen)
{
    tracer = chosen;
    if (ws_steal_status(PyObject_CallMethod(monitoring, "use_tool_id", "is", OUR_TOOL, "wholestep")))
        return -1;
    if (!listen(true)) return 0;
    ws_stop_tracing();
    return -1;
}

void ws_stop_tracing(void)
{
    ws_exception raised = ws_set_aside();
    if (listen(false) || ws_steal_status(PyObject_CallMethod(monitoring, "free_tool_id", "i", OUR_TOOL)))
        PyErr_Clear();
    ws_raise_again(raised);
}

#endif
#endif

PyObject *ws_loop_counts(PyObject *Py_UNUSED(module), PyObject *generator)
{
    PyObject *counts =
        PyGen_Check(generator) ? PyList_New(0) : PyErr_Format(PyExc_TypeError, "not a generator");
#if WS_KNOWS_PYTHON && PY_VERSION_HEX >= 0x030F0000
    const _PyInterpreterFrame *frame = &((PyGenObject *)generator)->gi_iframe;
    for (const _PyStackRef *local = frame->localsplus; counts && local < frame->stackpointer; local++) {
        if (!PyStackRef_IsTaggedInt(*local)) continue;
        PyObject *count = PyLong_FromSsize_t(PyStackRef_UntagInt(*local));
        if (!count || PyList_Append(counts, count)) Py_CLEAR(counts);
        Py_XDECREF(count);
    }
#endif
    return counts;
}
