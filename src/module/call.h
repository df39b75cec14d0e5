/* One call of a compiled function: it is replayed, recorded, or run eagerly. */
#pragma once

#include "module/function.h"

/* While this is set, every step on this thread acts as if disabled. */
extern _Thread_local bool ws_paused;

PyObject *ws_call_step(ws_compiled_function *step, PyObject *args, PyObject *kwargs);
