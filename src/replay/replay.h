/* Skips the Python of a warm step. docs/replay.md says when; watch/watch.h and plan/plan.h say how.
 *
 * A watch costs many recorded calls, so a step has an allowance of them, which only replays earn back. */
#pragma once
#include "replay/watch/watch.h"

/* Start it zeroed. */
typedef struct {
    PyObject *plans;   /* a list, the latest used first; or NULL */
    PyObject *refusal; /* a Break that says why the step does not replay; or NULL */
    long long replays, watches;
    long long spent;      /* of the allowance */
    long long next_trial; /* the call from which a step with none left is watched once more */
    char enabled;
    bool has_delegates; /* some replay had, and so may be slower than eager */
} ws_replayer;

/* 1 with the step's result, 0 if its Python must run, or -1. `roots` are the step's function, its arguments,
 * and its keywords or NULL. On success `report` is filled, with the program's time too if `is_timed`. */
int ws_try_replay(ws_replayer *replayer, PyObject *const *roots, bool is_timed, PyObject **result,
                  ws_call_report *report);

/* A watch that listens to this session, the step's call number `call`; or NULL, perhaps with an exception. */
ws_watch *ws_watch_if_worthwhile(ws_replayer *replayer, ws_session *session, PyObject *function,
                                 long long call);
/* Once the session has ended. Frees the watch, and passes `result`, which may be NULL, through. */
PyObject *ws_learn_from_watch(ws_replayer *replayer, ws_watch *watch, PyObject *result,
                              const ws_call_report *report);

/* Adds replay's functions and constants to wholestep._core. */
int ws_add_replay(PyObject *module);
