/* Backward passes, as more nodes of the same graph.
 *
 * A graph made only of this session's entries and of leaves without hooks is walked here. Any other goes to
 * PyTorch's engine, with recording still on, and the engine calls each placeholder's backward. So does any
 * walk that would raise, so that it leaves what eager leaves. */
#pragma once

#include "capture/session/session.h"

/* loss.backward() with no options: 1 if done, 0 if it is the engine's. The caller has hidden our modes. */
int ws_plain_backward(ws_session *session, PyObject *loss);

/* walk(outputs, gradients, keep_graph, create_graph, inputs, accumulate): what the engine would return, with
 * None for an unreached input, or NotImplemented. */
PyObject *ws_walk(PyObject *module, PyObject *args);
/* The placeholder's backward(ctx, *gradients). */
PyObject *ws_placeholder_backward(PyObject *module, PyObject *const *args, Py_ssize_t count);
/* The same for one row of a batch. It frees nothing that the call saved. */
PyObject *ws_repeat_backward(PyObject *module, PyObject *const *args, Py_ssize_t count);
