/* Stands between Python and the frames that it runs (PEP 523). */
#define Py_BUILD_CORE_MODULE
#include "replay/cpython/cpython.h"

#if !WS_KNOWS_PYTHON

bool ws_hook_calls(ws_call_hook Py_UNUSED(hook))
{
    return false;
}

void ws_hook_idle_calls(ws_call_hook Py_UNUSED(chosen))
{
}

bool ws_are_frames_taken(void)
{
    return true;
}

PyCodeObject *ws_running_code(void)
{
    return NULL;
}

const void *ws_running_instruction(void)
{
    return NULL;
}

int ws_running_line(void)
{
    return 0;
}

int ws_running_depth(void)
{
    return 0;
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
#include "replay/cpython/frames.h"

/* Python calls Python without using the C stack, but not through us. So deeper calls go past us. */
enum { DEEPEST = 128 };

static ws_call_hook hook;
static const PyThreadState *hooked_thread;
static _Thread_local ws_call_hook idle_hook;
static int idle_hooks; /* of all threads */
static _Thread_local int depth;

static PyObject *evaluate(PyThreadState *thread, _PyInterpreterFrame *frame, int throws);

static void install(PyThreadState *thread)
{
    if ((hook || idle_hooks) &&
        _PyInterpreterState_GetEvalFrameFunc(thread->interp) == _PyEval_EvalFrameDefault)
        _PyInterpreterState_SetEvalFrameFunc(thread->interp, evaluate);
}

static void uninstall(PyThreadState *thread)
{
    if (_PyInterpreterState_GetEvalFrameFunc(thread->interp) == evaluate)
        _PyInterpreterState_SetEvalFrameFunc(thread->interp, _PyEval_EvalFrameDefault);
}

static _PyInterpreterFrame *complete(_PyInterpreterFrame *frame)
{
    while (frame && _PyFrame_IsIncomplete(frame))
        frame = frame->previous;
    return frame;
}

static _PyInterpreterFrame *running_frame(const PyThreadState *thread)
{
    return complete(ws_latest_frame(thread));
}

static const _Py_CODEUNIT *instruction_of(const _PyInterpreterFrame *frame)
{
#if PY_VERSION_HEX < 0x030D0000
    return frame ? frame->prev_instr : NULL;
#else
    return frame ? frame->instr_ptr : NULL;
#endif
}

PyCodeObject *ws_running_code(void)
{
    return ws_code_of_frame(running_frame(PyThreadState_Get()));
}

const void *ws_running_instruction(void)
{
    return instruction_of(running_frame(PyThreadState_Get()));
}

int ws_running_line(void)
{
    const _PyInterpreterFrame *frame = running_frame(PyThreadState_Get());
    PyCodeObject *code = ws_code_of_frame(frame);
    return code ? PyCode_Addr2Line(code, (int)((const char *)instruction_of(frame) - code->co_code_adaptive))
                : 0;
}

int ws_running_depth(void)
{
    int count = 0;
    for (_PyInterpreterFrame *frame = running_frame(PyThreadState_Get()); frame;
         frame = complete(frame->previous))
        count++;
    return count;
}

static ws_python_call describe(const PyThreadState *thread, _PyInterpreterFrame *frame)
{
    const _PyInterpreterFrame *caller = running_frame(thread);
    ws_python_call call = {ws_view_frame(frame), 0, instruction_of(caller), ws_code_of_frame(caller), frame};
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
    bool steps_aside = depth >= DEEPEST || !(hook || idle_hooks);
    if (steps_aside) uninstall(thread);
    ws_call_hook chosen = hook && thread == hooked_thread ? hook : idle_hook;
    ws_python_call call = describe(thread, frame);
    depth++;
    PyObject *result =
        chosen && !steps_aside && !throws && !thread->tracing && is_plain_function(call.frame.code)
            ? chosen(&call)
            : _PyEval_EvalFrameDefault(thread, frame, throws);
    depth--;
    if (steps_aside) install(thread);
    return result;
}

static void reinstall(PyThreadState *thread)
{
    (hook || idle_hooks ? install : uninstall)(thread);
}

bool ws_hook_calls(ws_call_hook chosen)
{
    PyThreadState *thread = PyThreadState_Get();
    hooked_thread = thread;
    hook = chosen;
    reinstall(thread);
    return _PyInterpreterState_GetEvalFrameFunc(thread->interp) == evaluate;
}

void ws_hook_idle_calls(ws_call_hook chosen)
{
    idle_hooks += !!chosen - !!idle_hook;
    idle_hook = chosen;
    reinstall(PyThreadState_Get());
}

bool ws_are_frames_taken(void)
{
    _PyFrameEvalFunction present = _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get());
    return present != evaluate && present != _PyEval_EvalFrameDefault;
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
