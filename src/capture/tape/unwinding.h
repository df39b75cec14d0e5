/* Frees a long chain of placeholders in a loop.
 *
 * Each frees the next from within its own deallocation. Python bounds that recursion, but from 3.13 only at a
 * depth that takes megabytes of stack. */
#pragma once

#include "capture/torch/host.h"

/* unwind_iteratively(cls), for a Python class that adds nothing to its one base. */
PyObject *ws_unwind_iteratively(PyObject *module, PyObject *type);
