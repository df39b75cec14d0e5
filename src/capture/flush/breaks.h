/* What comes before and after each recorded call, and the breaks that end a graph early. */
#pragma once

#include "capture/session/session.h"

/* The first settles a tentative break, and so raises under fullgraph. The second may flush. `function`, which
 * may be NULL, is what was called. */
int ws_before_recording(ws_session *session);
int ws_after_recording(ws_session *session, PyObject *function);

/* A Break at the user's current line. Here and below, `call` is what caused it, or NULL. */
PyObject *ws_locate(ws_reason reason, const ws_call *call);
/* Flushes, and reports it. A tentative break is forgotten if the step records nothing more. */
int ws_break(ws_session *session, ws_reason reason, const ws_call *call, bool tentative);
/* Flushes, and leaves the rest of the call to eager PyTorch. `found` is the Break to report. */
int ws_stop_recording(ws_session *session, PyObject *found);
