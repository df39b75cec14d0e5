/* The updates of the optimizers in optimizer_table.h, recorded straight from their groups and state.
 * Each function returns False, having changed nothing, if the optimizer's own code must run instead. */
#pragma once

#include "capture/torch/host.h"

/* update(optimizer, kind, after_closure), where the kind is a row of optimizer_table.h */
PyObject *ws_update(PyObject *module, PyObject *args);
/* zero_grad(optimizer), which sets the gradients to None */
PyObject *ws_zero_grad(PyObject *module, PyObject *optimizer);
