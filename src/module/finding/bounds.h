/* Where the iterations of a training step that `auto` found begin and end: the type `_core.Bounds`.
 *
 * python/wholestep/finding/bounds.py works them out. They only decide what is recorded, so wrong ones cost
 * time, and change no result. */
#pragma once

#include "module/function.h"

/* The calls that one function's code makes of another's, or of a function of PyTorch's that is written in C.
 */
typedef struct {
    PyObject *caller, *callee;
} ws_call_place;

typedef struct {
    double seconds;
    long long calls;
} ws_timing;

typedef struct {
    PyObject ob_base;
    PyObject *step; /* a compiled function, which is never called as one */

    ws_call_place begin;
    int line;      /* of that */
    int backwards; /* passes, after which the calls at `end` are counted */
    ws_call_place end;
    int endings;           /* that many of them end the iteration */
    char ends_with_call;   /* so does the return of the call that began it */
    int calls, late_calls; /* of PyTorch's, as a rule: in all, and after the last backward */

    /* While gradients accumulate, an iteration ends with its last backward. */
    PyObject *parameter; /* one whose version shows each update; or NULL if every iteration has one */
    long version;
    int period, latest_period, since_update; /* in iterations. The first is 0 until it has been seen */

    int misses;        /* iterations in a row that did not come to their end */
    int calls_to_time; /* eagerly, before any is recorded */
    /* Eager's must then add up to `earning_seconds`, or, if it is trusted, to a good share of the time since
     * it was found. */
    double earning_seconds, found_at;
    char is_trusted;
    ws_timing eager, compiled;
} ws_bounds;

extern PyTypeObject ws_bounds_type;

static inline bool ws_is_in_c(const ws_call_place *place)
{
    return !PyCode_Check(place->callee);
}

/* `callee` is a code object or a function. */
bool ws_is_at(const ws_call_place *place, const PyCodeObject *caller, PyObject *callee);
/* For an iteration that is beginning: whether it is too soon to record it. */
bool ws_is_on_probation(ws_bounds *bounds);
/* Likewise, whether it will go on to the update, or -1. */
int ws_expects_update(ws_bounds *bounds);
