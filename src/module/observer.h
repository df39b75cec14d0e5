/* Listens to a session for the step's observer, a Python object: python/wholestep/explaining/observing.py.
 *
 * Finding the line that each node came from is slow. So a warm step's observer hears only of graphs that have
 * no code or new code, and not where their nodes came from, unless it asks to.
 *
 * In a dry run, for export, the observer (python/wholestep/exporting/dry_run.py) is also asked to refuse
 * each break, to `read` each value that is not constant, to `draw`, and to take each graph unrun. */
#pragma once

#include "module/function.h"

typedef struct {
    ws_listener listener; /* first, so that an event can find the rest */
    bool wants_origins;
    PyObject *origins; /* a list of notes on the first `noted` nodes of `epoch`'s graph; or NULL */
    uint64_t epoch;
    ws_id noted;
    PyObject *reply; /* to call once the graph has run; or NULL */
} ws_observer;

void ws_observe(ws_observer *observer, ws_session *session, bool is_cold);
void ws_end_observing(ws_observer *observer);
