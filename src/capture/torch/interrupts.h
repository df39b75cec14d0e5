/* Holds Ctrl-C back while our own Python code runs, where it could land between two stores of a flush or
 * leave one of torch's modes switched on. */
#pragma once

#include "capture/torch/host.h"

/* Returns the exception of a signal that had already arrived, for the caller to raise afterwards. */
ws_exception ws_defer_interrupts(void);
void ws_allow_interrupts(void);

/* keep_signal_action(number, function): calls it, and then puts back the action that the system had. */
PyObject *ws_keep_signal_action(PyObject *module, PyObject *args);
