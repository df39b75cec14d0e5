/* For python/wholestep/replay/history.py, which builds an autograd graph again for each replay. */
#pragma once

#include "capture/torch/host.h"

/* describe_entry(entry): the tensor and the values that it holds for each source, or None; whether each
 * output is differentiable and whether it is saved; a copy that holds no tensor; and whether a source has
 * changed. */
PyObject *ws_describe_entry(PyObject *module, PyObject *object);
/* retape(held, outputs, entry, *inputs): makes tensors with no history the outputs of a new placeholder. */
PyObject *ws_retape(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* For fusing.py. find_entry(node, number): the session's entry and its output for that edge, or None. */
PyObject *ws_find_entry(PyObject *module, PyObject *args);
/* describe_sources(entry): the fields of a fusing.Source for each, and the template's `eager_nodes`. */
PyObject *ws_describe_sources(PyObject *module, PyObject *object);
/* fuse(body, calls, inputs, tensors, eager_nodes): see capture/tape/fused.h. */
PyObject *ws_fuse_entries(PyObject *module, PyObject *args);
