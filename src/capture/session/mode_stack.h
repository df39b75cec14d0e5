/* Puts our two modes on PyTorch's stacks, and hides them while capture makes real calls of its own. */
#pragma once

#include "capture/torch/host.h"

int ws_push_modes(void);
/* Keeps an exception that is set. */
int ws_pop_modes(void);

typedef struct {
    PyObject *guard;
    bool dispatch; /* false if our dispatch mode is absent, or lies under another */
} ws_hiding;

/* Between these two, PyTorch calls are real. The second passes `result` through, unless it fails. */
int ws_hide_modes(ws_hiding *hiding);
PyObject *ws_show_modes(ws_hiding *hiding, PyObject *result);

/* The same as the first, for the function mode alone. */
int ws_hide_function_modes(ws_hiding *hiding);

/* The pushes keep an exception. The pops give 1 if our mode was on top, and leave any other where it was. */
int ws_push_function_mode(void);
int ws_push_dispatch_mode(void);
int ws_pop_function_mode(void);
int ws_pop_dispatch_mode(void);
