/* The two modes through which PyTorch hands us a step's calls.
 *
 * The function mode sees each call as the user wrote it. The dispatch mode records ATen operators beneath
 * PyTorch's autograd when the function mode asks it to, and is otherwise a backstop for what that misses. */
#pragma once

#include "capture/session/session.h"

/* The base of both modes, with __torch_function__ and __torch_dispatch__. */
extern PyTypeObject ws_mode_type;

/* What the function mode does with a call, once it has been taken off its stack. */
PyObject *ws_handle_call(ws_session *session, const ws_call *call);

/* Gets this thread's calls from the function mode instead, while `auto` has that on its stack; or NULL. */
extern _Thread_local PyObject *(*ws_mode_owner)(const ws_call *call);

/* call_outside_graph(reason, function, args, kwargs): breaks, then makes the real call. */
PyObject *ws_call_outside_graph(PyObject *module, PyObject *args);
