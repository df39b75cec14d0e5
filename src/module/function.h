/* A compiled function, `_core.Step`: its settings, its programs and its figures. */
#pragma once

#include "capture/session/session.h"
#include "module/policy.h"
#include "module/varying.h"
#include "replay/regions/regions.h"

typedef struct {
    PyObject ob_base;
    ws_runner runner; /* see runner.h */
    PyObject *function;
    PyObject *observer;   /* see observer.h; or NULL */
    int calls_to_observe; /* this many more recorded calls are observed, even if the step is warm */
    char compiles_at_once, interpret_only;
    char disabled; /* it only calls its function */
    ws_policy policy;
    ws_varying varying;
    char replays_whole, replays_regions; /* settings */
    ws_replayer replayer;
    ws_regions regions;
    const ws_tracker *tracker; /* of the call in progress, or NULL */
    int pressure;              /* see call.c */
    bool has_new_regions;      /* its latest recorded call watched some */

    /* Totals. */
    long long calls, compiles;
    double compile_seconds;
    /* Of the latest call. */
    int graphs, interpreted;
    PyObject *breaks, *delegated;         /* lists, or NULL */
    ws_signature signature;               /* a copy */
    char ran_eagerly;                     /* by the policy's choice */
    double call_seconds, program_seconds; /* or of the latest that was timed, and built nothing */
} ws_compiled_function;

static inline ws_compiled_function *ws_step_of(const ws_session *session)
{
    return (ws_compiled_function *)((char *)session->runner - offsetof(ws_compiled_function, runner));
}

/* clang-format off */
#define WS_STEP_TABLE(X) \
    X(obstacle) X(must_be_reproducible) X(announce_build) X(report_build) X(orphans) \
    X(interrupt_threads) X(start_waiting) X(stop_waiting) X(wrap_signal_handlers) X(unwrap_signal_handlers)
/* clang-format on */
WS_DECLARE_TABLE(step, WS_STEP_TABLE)
