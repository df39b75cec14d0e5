/* One iteration of a training step that `auto` found. Unlike a function's call, it may begin in one Python
 * frame and end in another. It is recorded, or else timed as it runs eagerly. */
#pragma once

#include "module/call.h"
#include "module/finding/bounds.h"

typedef struct {
    ws_recording recording; /* without a session if it is eager */
    ws_step_call call;
    ws_bounds *bounds;
    double start;
    bool has_update, is_typical;
    int backwards, endings; /* of an eager one */
    int calls_by_backward;  /* of PyTorch's, once the last backward is over; or WS_NONE */
    int late_python_calls;
    int holders; /* its finder, and the hooked calls that began in it */
} ws_iteration;

typedef PyObject *(*ws_around)(ws_tracker *tracker, const ws_python_call *call);

/* If it is recorded, this pushes the dispatch mode, and hooks Python's calls. The function mode is the
 * caller's. */
ws_iteration *ws_begin_iteration(ws_bounds *bounds, PyObject *args, PyObject *kwargs, ws_around around);
/* Runs its graph. Keeps an exception. */
int ws_end_iteration(ws_iteration *iteration);
void ws_release_iteration(ws_iteration *iteration);

/* For a call that has returned. `callee` is a code object or a function. */
void ws_note_return(ws_iteration *iteration, const PyCodeObject *caller, PyObject *callee);
bool ws_is_past_backward(const ws_iteration *iteration);
bool ws_is_finished(const ws_iteration *iteration);
/* Whether the program must have gone another way than to the iteration's end. */
bool ws_has_strayed(const ws_iteration *iteration);
