/* Runs what a session has recorded. The caller has hidden our modes. */
#pragma once

#include "capture/session/session.h"

/* Runs the graph and starts a new one. If a node fails, only what came before it takes effect, and eager's
 * exception is raised. */
int ws_flush(ws_session *session);

/* Flushes, fills `report` and releases the session. It keeps an exception that is set, unless the flush
 * raises an earlier one. */
int ws_session_end(ws_session *session, ws_call_report *report);

/* Runs `side`, which holds a graph of precheck.h, for `session`. 1 if no node failed. */
int ws_run_aside(ws_session *session, ws_session *side);

/* The nodes, and the memories, scalars and delegates by slot, as python/wholestep/backends/running.py takes
 * them. */
PyObject *ws_contents_of(const ws_session *session, const ws_graph *graph);
/* The value of the last node of `part`, a graph over the session's slots and scalars. */
PyObject *ws_interpret_value(ws_session *session, const ws_graph *part);
