/* All that replay knows of CPython's insides: how to follow a thread instruction by instruction, where a
 * frame keeps its operands, and how to answer a call in its function's place. */
#pragma once

#include "capture/torch/host.h"

/* 3.11 to 3.15, with the GIL. On any other Python nothing can be traced. */
#if !defined(WS_KNOWS_PYTHON) && PY_VERSION_HEX < 0x03100000 && !defined(Py_GIL_DISABLED)
#define WS_KNOWS_PYTHON 1
#elif !defined(WS_KNOWS_PYTHON)
#define WS_KNOWS_PYTHON 0
#endif

/* A variable of a frame, or a place on its stack. From 3.14 the low bits of a pointer are a tag. */
typedef union {
    PyObject *object;
    uintptr_t bits;
} ws_local;

enum { WS_UNOWNED_TAG = 1, WS_NUMBER_TAG = 2 };

/* Borrowed. NULL for an empty place, or for the count that Python keeps beside an iterable. */
static inline PyObject *ws_object_in(ws_local local)
{
    local.bits = local.bits & WS_NUMBER_TAG ? 0 : local.bits & ~(uintptr_t)WS_UNOWNED_TAG;
    return local.object;
}

/* Steals `object`. */
static inline void ws_replace_local(ws_local *local, PyObject *object)
{
    const ws_local old = *local;
    local->object = object;
#if PY_VERSION_HEX >= 0x030E0000
    if (PyUnstable_IsImmortal(object)) local->bits |= WS_UNOWNED_TAG;
#endif
    if (!(old.bits & WS_UNOWNED_TAG)) Py_DECREF(old.object);
}

/* All borrowed from the running frame. */
typedef struct {
    PyObject *function;
    PyCodeObject *code;
    ws_local *locals; /* its variables, then its stack */
} ws_frame;

/* A number that no other dict, and no other state of this one, has had; or 0. */
static inline uint64_t ws_dict_version(PyObject *dict)
{
#if PY_VERSION_HEX >= 0x030E0000 || defined(Py_GIL_DISABLED)
    (void)dict;
    return 0;
#else
    /* 3.13 does not count writes to the attributes that an object holds inline. */
    if (PY_VERSION_HEX >= 0x030D0000 && ((PyDictObject *)dict)->ma_values) return 0;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    return ((PyDictObject *)dict)->ma_version_tag;
#pragma GCC diagnostic pop
#endif
}

/* Makes sure that the class has a version tag, unless the process has run out of them. */
static inline void ws_tag_class(PyTypeObject *type)
{
#if PY_VERSION_HEX >= 0x030D0000
    /* 3.13 gives a class only so many, and each eager forward of DistributedDataParallel uses some. */
    enum { TAGS_A_CLASS = 1000 };
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(type->tp_mro); i++) {
        PyTypeObject *base = (PyTypeObject *)PyTuple_GET_ITEM(type->tp_mro, i);
        if (base->tp_versions_used == TAGS_A_CLASS) base->tp_versions_used = 0;
    }
#endif
    (void)_PyType_Lookup(type, ws_names.__call__);
}

/* A small integer, not negative, with an address of its own, where Python would share one object. */
static inline PyObject *ws_distinct_integer(digit value)
{
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    PyLongObject *integer = _PyLong_New(value != 0); /* what replaces it gives the shared object */
#pragma GCC diagnostic pop
#if PY_VERSION_HEX >= 0x030C0000
    if (integer) integer->long_value.ob_digit[0] = value;
#else
    if (integer) integer->ob_digit[0] = value;
#endif
    return (PyObject *)integer;
}

/* A tracer is called on any thread. A generator is entered each time that it resumes. */
typedef struct {
    void (*enter)(const ws_frame *frame);
    void (*instruction)(int offset);
    void (*leave)(PyObject *value); /* NULL for an exception */
} ws_tracer;

/* A call of a Python function whose frame has its arguments, and has not begun. */
typedef struct {
    ws_frame frame;
    int argument_count;        /* the first locals, with a tuple for *args and a dict for **kwargs */
    const void *caller;        /* the instruction that made it */
    PyCodeObject *caller_code; /* or NULL */
    void *inside;
} ws_python_call;

/* The hook gets each such call on this thread, but a tracer's own, until it is set to NULL, and must end in
 * one of the next two. False if something else, such as torch.compile, has taken over Python's frames. */
typedef PyObject *(*ws_call_hook)(const ws_python_call *call);
bool ws_hook_calls(ws_call_hook hook);
/* The same for any number of threads, each with a hook of its own, which gives way to the one above. */
void ws_hook_idle_calls(ws_call_hook chosen);
bool ws_are_frames_taken(void);
PyObject *ws_run_call(const ws_python_call *call);
/* Passes `result`, which may be NULL, through. */
PyObject *ws_skip_call(const ws_python_call *call, PyObject *result);
/* A vectorcall that raises ValueError rather than run any Python. */
PyObject *ws_call_without_python(PyObject *callable, PyObject *const *args, size_t count, PyObject *keywords);

/* Of the running frame, with no frame object made: its code or NULL, its instruction, its line, and its place
 * from 1 among the frames. */
PyCodeObject *ws_running_code(void);
const void *ws_running_instruction(void);
int ws_running_line(void);
int ws_running_depth(void);

/* A list of how far each loop of an unfinished generator has got, where no iterator says: from 3.15, a loop
 * over a list or a tuple has none. */
PyObject *ws_loop_counts(PyObject *module, PyObject *generator);

/* Whether a trace or profile function is set, which is quicker to tell than the next. */
bool ws_has_trace_function(void);
/* False while a debugger, coverage tool or profiler is following Python. */
bool ws_can_trace(void);
int ws_start_tracing(const ws_tracer *chosen);
void ws_stop_tracing(void);
