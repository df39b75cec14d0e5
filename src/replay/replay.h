/* Skips the Python of a warm step. docs/replay.md says when; watch.h and plan.h say how.
 *
 * A watch costs many recorded calls, so a step has an allowance of them, which only replays earn back. */
#ifndef WS_REPLAY_REPLAY_H
#define WS_REPLAY_REPLAY_H

#include "capture/torch/host.h"
#include "module/policy.h"

typedef struct ws_compiled_function ws_compiled_function;
typedef struct ws_watch ws_watch;

/* Start it zeroed. */
typedef struct {
    PyObject *plans;   /* a list, the latest used first; or NULL */
    PyObject *refusal; /* a Break that says why the step does not replay; or NULL */
    long long watches;
    long long spent;      /* of the allowance */
    long long next_trial; /* the call from which a step with none left is watched once more */
    char enabled;
    bool has_delegates; /* some replay had, and so may be slower than eager */
} ws_replayer;

/* 1 with the step's result, 0 if its Python must run, or -1. `kwargs` is NULL unless it has a keyword, and
 * `costs` may be NULL. */
int ws_try_replay(ws_compiled_function *step, PyObject *args, PyObject *kwargs, PyObject **result,
                  ws_call_costs *costs);

/* A watch for the call that is about to be recorded; or NULL, perhaps with an exception. */
ws_watch *ws_watch_if_worthwhile(ws_compiled_function *step, int signature);
/* Calls the step's function, once our modes are pushed. */
PyObject *ws_watch_function(ws_watch *watch, PyObject *args, PyObject *kwargs);
/* Once the session has ended. Frees the watch, and passes `result`, which may be NULL, through. */
PyObject *ws_learn_from_watch(ws_compiled_function *step, ws_watch *watch, PyObject *result);

/* Adds replay's functions and constants to wholestep._core. */
int ws_add_replay(PyObject *module);

#endif
