/* Records one call from its template, learning the template first if the call is new. */
#pragma once

#include "capture/session/session.h"

ws_handling ws_classify(const ws_call *call);

/* For a call classified from LEARN to FOREACH, with our modes hidden. Returns WS_RECORDED with `result` set,
 * or the handling that this particular call needs instead. */
ws_handling ws_record(ws_session *session, const ws_call *call, PyObject **result);
/* a + b, for two gradients. It never flushes. */
PyObject *ws_record_add(ws_session *session, PyObject *a, PyObject *b);
