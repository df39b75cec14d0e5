/* For python/wholestep/replay/history.py, which builds an autograd graph again for each replay. */
#pragma once

#include "capture/torch/host.h"

/* describe_entry(entry): the tensor and the values that it holds for each source, or None; whether each
 * output is differentiable and whether it is saved; a copy that holds no tensor; and whether a source has
 * changed. */
PyObject *ws_describe_entry(PyObject *module, PyObject *object);
/* retape(held, outputs, entry, *inputs): makes tensors with no history the outputs of a new placeholder. */
PyObject *ws_retape(PyObject *module, PyObject *const *args, Py_ssize_t count);
