/* Computes a small value of the session's graph at once, while the graph stays whole. */
#pragma once

#include "capture/session/session.h"
#include "ir/cone.h"

bool ws_can_compute_aside(const ws_session *session, const ws_cone *cone);
/* As ws_evaluate_cone: 1, or 0 if a check fails. */
int ws_compute_aside(const ws_session *session, const ws_cone *cone, void *result, const int64_t *strides);
/* The same for what a tensor holds now. 0 if that takes a flush. The graph is left as it was, if it can be.
 */
int ws_compute_tensor(ws_session *session, const ws_tensor *tensor, void *result, const int64_t *strides);
/* The address in each slot, for PyMem_Free. */
void **ws_buffers_of(const ws_session *session);
