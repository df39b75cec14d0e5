/* Has other threads call a function before their next instruction. From Python 3.12 sys.monitoring can do
 * that, and python/wholestep/capture/threads.py uses it. */
#pragma once

#include "capture/torch/host.h"

bool ws_has_other_threads(void);
/* interrupt_threads(function), on Python 3.11. */
PyObject *ws_interrupt_threads(PyObject *module, PyObject *function);
/* interrupt_frame(function, frame): likewise for this thread, once it is back in that frame. */
PyObject *ws_interrupt_frame(PyObject *module, PyObject *args);
