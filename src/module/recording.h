/* One recorded call of a step, from the beginning of its session to the end. */
#pragma once

#include "module/observer.h"

/* A call on its way. `roots` are the step's function, its arguments, and its keywords or NULL. */
typedef struct {
    ws_compiled_function *step;
    PyObject *roots[3];
    int signature;
    ws_call_report report;
} ws_step_call;

/* Hands the report's figures to the step. */
void ws_publish(ws_step_call *call, bool ran_eagerly);

typedef struct {
    ws_session *session, *outer;
    ws_observer observer;
    ws_watch *watch; /* of the whole step, or NULL */
    ws_tracker tracker;
    const ws_tracker *outer_tracker;
} ws_recording;

/* Readies all but the modes and the tracking. Unless this returns -1 the next must follow, even if an
 * exception is set. */
int ws_begin_recording(ws_step_call *call, ws_recording *recording);
/* Runs the graph. Passes `result`, which may be NULL, through. */
PyObject *ws_end_recording(ws_step_call *call, ws_recording *recording, PyObject *result);

static inline bool ws_may_skip_step(const ws_compiled_function *step)
{
    return !step->runner.is_symbolic && !step->interpret_only;
}
