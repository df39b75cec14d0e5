/* Skips the Python of a warm step, or of a region in it. docs/replay.md says when; watch/watch.h and
 * plan/plan.h say how.
 *
 * A watch costs many recorded calls, so a step has an allowance of them, which only replays earn back. */
#pragma once
#include "replay/watch/watch.h"

/* The plans of a step, or of a region. Start it zeroed. */
typedef struct {
    PyObject *plans;    /* a list, the latest used first; or NULL */
    PyObject *refusal;  /* a Break that says why it does not replay; or NULL */
    PyObject *counters; /* see watch/integers.c; or NULL */
    long long replays, watches;
    long long spent;              /* of the allowance */
    long long next_trial;         /* the call from which one with none left is watched once more */
    int fruitless;                /* watches since the latest replay */
    int resizings, sized_watches; /* watches that followed a change of sizes; and that followed the sizes */
    int widenings;                /* of a plan's domain, since the latest replay */
    bool is_sized;                /* it has had a plan for sizes that vary */
    bool has_delegates;           /* some replay had, and so may be slower than eager */
    bool awaits_code;             /* the latest call met a plan whose graph is not compiled yet */
} ws_replayer;

/* False while a profiler, debugger or watch must see Python run. */
bool ws_may_skip_python(void);

/* 1 with the step's result, 0 if its Python must run, or -1. `roots` are the step's function, its arguments,
 * and its keywords or NULL. On success `report` is filled, with the program's time too if `is_timed`. */
int ws_replay_step(ws_replayer *replayer, PyObject *programs, PyObject *const *roots, bool is_timed,
                   PyObject **result, ws_call_report *report);
/* The same for a region, with our modes hidden. `roots` are its function and each of its arguments. */
int ws_replay_region(ws_replayer *replayer, ws_session *session, PyObject *const *roots, PyObject **result);

/* For one replay. Much of a watch's cost is fixed, so a larger region repays it in fewer. */
static inline void ws_earn(long long *spent, int operators)
{
    *spent -= Py_MIN(*spent, 1 + operators / 8);
}

/* Whether a watch is affordable, or is due in the step's call number `call`. */
bool ws_is_worth_watching(const ws_replayer *replayer, long long call);
/* Whether a few more watches may give it a plan for sizes that vary. */
bool ws_is_fitting(const ws_replayer *replayer);
/* Leaves only the trials. */
void ws_spend_allowance(ws_replayer *replayer);
/* A watch that listens to this session. */
ws_watch *ws_begin_watching(ws_replayer *replayer, ws_session *session, PyObject *function, long long call,
                            bool is_region);
/* Once its graph has run. Frees the watch, and passes `result`, which may be NULL, through. */
PyObject *ws_learn_from_watch(ws_replayer *replayer, ws_watch *watch, PyObject *result);

int ws_traverse_replayer(const ws_replayer *replayer, visitproc visit, void *arg);
void ws_clear_replayer(ws_replayer *replayer);

/* Adds replay's functions and constants to wholestep._core. */
int ws_add_replay(PyObject *module);
