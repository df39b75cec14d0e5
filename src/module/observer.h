/* Tells a step's observer, python/wholestep/explaining/observing.py, what a session records and runs.
 *
 * A session is observed from its start if a listener is attached to the step, or the step is curious or still
 * warming up. Otherwise the observer hears only of graphs that have no code or new code, and not where their
 * nodes came from. So a warm call pays one test per operator. */
#ifndef WS_MODULE_OBSERVER_H
#define WS_MODULE_OBSERVER_H

#include "module/function.h"

/* For a session that has just begun, and has its signature. A call that replay watches may be its graph's
 * last.
 */
int ws_observe_if_wanted(ws_session *session, bool is_watched);

/* The nodes since the last note came from the user's current line, through `function`, which may be NULL. */
int ws_note_origin(ws_session *session, PyObject *function);
/* They are the derivative of the call that left this epoch's graph `length` nodes long. */
int ws_note_derivative(ws_session *session, uint64_t epoch, ws_id length);

/* Before the graph runs, with `compiled` NULL if it will be interpreted. Returns None, or a function to call
 * with whether the graph ran to its end. */
PyObject *ws_announce_run(ws_session *session, ws_executable *compiled, bool is_new);

/* A step that rehearses, for export, must change nothing and may depend on no tensor's values. Its observer,
 * python/wholestep/exporting/dry_run.py, is asked to `refuse` each break, to `read` each value that is not
 * constant and to `draw`. This gives it the graph, in place of running that. */
int ws_rehearse(ws_session *session);

#endif
