/* CPython's own frames, as each version lays them out. Define Py_BUILD_CORE_MODULE before any include. */
#pragma once

#include "replay/cpython/cpython.h"

#if PY_VERSION_HEX < 0x030E0000
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interpframe.h>
#endif

/* It may not have begun yet. */
static inline _PyInterpreterFrame *ws_latest_frame(const PyThreadState *thread)
{
#if PY_VERSION_HEX < 0x030D0000
    return thread->cframe->current_frame;
#else
    return thread->current_frame;
#endif
}

static inline PyCodeObject *ws_code_of_frame(const _PyInterpreterFrame *frame)
{
#if PY_VERSION_HEX < 0x030D0000
    return frame ? frame->f_code : NULL;
#else
    return frame ? (PyCodeObject *)ws_object_in(*(const ws_local *)&frame->f_executable) : NULL;
#endif
}

static inline ws_frame ws_view_frame(_PyInterpreterFrame *frame)
{
#if PY_VERSION_HEX < 0x030C0000
    PyObject *function = (PyObject *)frame->f_func;
#else
    PyObject *function = ws_object_in(*(const ws_local *)&frame->f_funcobj);
#endif
    return (ws_frame){function, ws_code_of_frame(frame), (ws_local *)frame->localsplus};
}
