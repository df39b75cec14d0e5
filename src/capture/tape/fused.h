/* Joins the tape entries of many calls into one template, so that a replayed region needs one placeholder.
 *
 * The template's graph is those of the calls, wired along their gradients' edges. It is never pasted, since
 * the region's own graph has computed every value. It is only differentiated, and wherever a call's
 * derivative would have read a value, a stand-in gives that. So nothing is computed again that the calls
 * would not compute again.
 *
 * Its sources are its differentiable inputs, then the saved tensors that Python can still reach, and then
 * values of the region's graph, each named by its `origin`. Its outputs are the last call's differentiable
 * ones. python/wholestep/replay/fusing.py chooses the calls. */
#pragma once

#include "capture/tape/tape.h"

/* `calls` is a list of (entry, sources, outputs), oldest first, whose node ids are those of `region`.
 *
 * Each source is (call, number, tensor). Its gradient goes to that output of that earlier call, or with a
 * call of -1 to that input. `tensor`, as for each output, is its place among the saved tensors, or -1. */
ws_template *ws_fuse(const ws_graph *region, PyObject *calls, int inputs, int tensors, PyObject *eager_nodes);

/* Gives `outputs` one placeholder. `tensors` are the template's first sources, and `renamed` maps the
 * region's ids to the session's. */
int ws_tape_fused(ws_session *session, ws_template *template, PyObject *const *tensors, Py_ssize_t count,
                  PyObject *const *outputs, const ws_id *renamed);
