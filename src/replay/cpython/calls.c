/* Stands between Python and the frames that it runs (PEP 523). */
#define Py_BUILD_CORE_MODULE
#include "replay/cpython/cpython.h"

#if PY_VERSION_HEX >= 0x030E0000 || defined(Py_GIL_DISABLED)

bool ws_hook_calls(ws_call_hook Py_UNUSED(hook))
{
    return false;
}

PyObject *ws_run_call(const ws_python_call *Py_UNUSED(call))
{
    return PyErr_Format(PyExc_SystemError, "no call is hooked");
}

PyObject *ws_skip_call(const ws_python_call *Py_UNUSED(call), PyObject *result)
{
    return result;
}

PyObject *ws_call_without_python(PyObject *Py_UNUSED(callable), PyObject *const *Py_UNUSED(args),
                                 size_t Py_UNUSED(count), PyObject *Py_UNUSED(keywords))
{
    return PyErr_Format(PyExc_ValueError, "it may run Python");
}

#else
#include <internal/pycore_frame.h>

/* Python calls Python without using the C stack, but not through us. So deeper calls go past us. */
enum { DEEPEST = 128 };

static ws_call_hook hook;
static const PyThreadState *hooked_thread;
static _Thread_local int depth;

static PyObject *evaluate(PyThreadState *thread, _PyInterpreterFrame *frame, int throws);

static void install(PyThreadState *thread)
{
    if (hook && _PyInterpreterState_GetEvalFrameFunc(thread->interp) == _PyEval_EvalFrameDefault)
        _PyInterpreterState_SetEvalFrameFunc(thread->interp, evaluate);
}

static void uninstall(PyThreadState *thread)
{
    if (_PyInterpreterState_GetEvalFrameFunc(thread->interp) == evaluate)
        _PyInterpreterState_SetEvalFrameFunc(thread->interp, _PyEval_EvalFrameDefault);
}

static ws_python_call describe(const PyThreadState *thread, _PyInterpreterFrame *frame)
{
#if PY_VERSION_HEX < 0x030C0000
    ws_python_call call = {{(PyObject *)frame->f_func, frame->f_code, frame->localsplus}, .inside = frame};
#elif PY_VERSION_HEX < 0x030D0000
    ws_python_call call = {{frame->f_funcobj, frame->f_code, frame->localsplus}, .inside = frame};
#else
    ws_python_call call = {{frame->f_funcobj, (PyCodeObject *)frame->f_executable, frame->localsplus},
                           .inside = frame};
#endif
#if PY_VERSION_HEX < 0x030D0000
    if (thread->cframe->current_frame) call.caller = thread->cframe->current_frame->prev_instr;
#else
    if (thread->current_frame) call.caller = thread->current_frame->instr_ptr;
#endif
    const PyCodeObject *code = call.frame.code;
    call.argument_count = code->co_argcount + code->co_kwonlyargcount + !!(code->co_flags & CO_VARARGS) +
                          !!(code->co_flags & CO_VARKEYWORDS);
    return call;
}

static bool is_plain_function(const PyCodeObject *code)
{
    return (code->co_flags & (CO_OPTIMIZED | CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)) ==
           CO_OPTIMIZED;
}

static PyObject *evaluate(PyThreadState *thread, _PyInterpreterFrame *frame, int throws)
{
    bool steps_aside = depth >= DEEPEST || !hook;
    if (steps_aside) uninstall(thread);
    ws_python_call call = describe(thread, frame);
    depth++;
    PyObject *result = !steps_aside && !throws && thread == hooked_thread && !thread->tracing &&
                               is_plain_function(call.frame.code)
                           ? hook(&call)
                           : _PyEval_EvalFrameDefault(thread, frame, throws);
    depth--;
    if (steps_aside) install(thread);
    return result;
}

bool ws_hook_calls(ws_call_hook chosen)
{
    PyThreadState *thread = PyThreadState_Get();
    hooked_thread = thread;
    if ((hook = chosen))
        install(thread);
    else
        uninstall(thread);
    return _PyInterpreterState_GetEvalFrameFunc(thread->interp) == evaluate;
}

PyObject *ws_run_call(const ws_python_call *call)
{
    return _PyEval_EvalFrameDefault(PyThreadState_Get(), call->inside, false);
}

PyObject *ws_skip_call(const ws_python_call *call, PyObject *result)
{
#if PY_VERSION_HEX >= 0x030C0000
    /* The frame is ours to release, which only running it can do. An exception ends it at once. */
    ws_exception raised = ws_set_aside();
    PyErr_SetNone(PyExc_GeneratorExit);
    Py_XDECREF(_PyEval_EvalFrameDefault(PyThreadState_Get(), call->inside, true));
    PyErr_Clear();
    ws_raise_again(raised);
#else
    (void)call;
#endif
    return result;
}

static PyObject *refuse(PyThreadState *thread, _PyInterpreterFrame *frame, int throws)
{
    if (!throws) PyErr_SetString(PyExc_ValueError, "it runs Python");
    return _PyEval_EvalFrameDefault(thread, frame, true);
}

PyObject *ws_call_without_python(PyObject *callable, PyObject *const *args, size_t count, PyObject *keywords)
{
    PyInterpreterState *interpreter = PyThreadState_Get()->interp;
    _PyFrameEvalFunction usual = _PyInterpreterState_GetEvalFrameFunc(interpreter);
    int collects = PyGC_Disable(); /* or a finaliser would be refused too */
    _PyInterpreterState_SetEvalFrameFunc(interpreter, refuse);
    PyObject *result = PyObject_Vectorcall(callable, args, count, keywords);
    _PyInterpreterState_SetEvalFrameFunc(interpreter, usual);
    if (collects) PyGC_Enable();
    return result;
}

#endif
