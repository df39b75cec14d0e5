/* One call of a compiled function: it is replayed, recorded, or run eagerly. */
#pragma once

#include "module/recording.h"

/* While this is set, every step on this thread acts as if disabled. */
extern _Thread_local bool ws_paused;

PyObject *ws_call_step(ws_compiled_function *step, PyObject *args, PyObject *kwargs);

/* Whether the call should be recorded, or -1. It sets the signature. */
int ws_ask_policy(ws_step_call *call);
/* Once the call that began at `start` is over. Only one that `is_typical` bears on later choices. */
void ws_tell_policy(ws_step_call *call, double start, bool is_eager, bool is_typical);
