/* What `auto` does on its thread: it notices loops, and begins and ends the iterations of their steps.
 * docs/auto.md tells the story, and python/wholestep/finding makes the decisions.
 *
 * Until there is a step it hooks nothing, and hears only of backward passes and modules (sensors.c). Between
 * iterations it hooks the calls that the loop's own frames make, to find the next beginning. Any call that
 * does not lead there runs with no hook and no mode. */
#pragma once

#include "module/finding/iteration.h"

typedef struct {
    PyObject *owner;    /* a Finder of Python's, or NULL if there is no block */
    PyObject *awaited;  /* a list of the Bounds whose beginning may come next */
    ws_map leads;       /* the code of the frames from which one may. The owner keeps it alive */
    PyObject *survey;   /* gets each call of PyTorch's; or NULL */
    PyObject *forwards; /* a dict from a module's class and caller, hashed, to its step or None */
    ws_iteration *iteration;

    /* Calls in progress. */
    int torch_calls, compiled_steps, modules, backwards;
    bool is_aside; /* in one that leads nowhere */

    bool has_mode, has_run_backward;
    double surveyed_at;   /* the time of the survey's latest call */
    int kept_frames;      /* the outermost ones that have not changed since then */
    long long iterations; /* of all steps */
    int idle_calls;       /* since the latest iteration, or call of the survey's */
} ws_finder;

extern _Thread_local ws_finder ws_thread_finder;

/* Whether the program is at a place where the finder has a say. */
bool ws_is_finding(void);
/* Once an eager backward pass is over. */
int ws_note_backward(void);
/* Calls a compiled function, with the finder out of its way. */
PyObject *ws_call_beside_finder(ws_compiled_function *step, PyObject *args, PyObject *kwargs);

extern PyMethodDef ws_finder_functions[];
