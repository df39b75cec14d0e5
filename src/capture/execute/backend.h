/* A back end builds and runs the graphs of one kind of device. Nothing above this table asks which kind that
 * is.
 *
 * A graph runs on the GPU if any of its slots is there. The functions return -1 with an exception if the host
 * fails, and otherwise 0, with the back end's own outcome in a ws_status. */
#pragma once

#include "capture/session/session.h"
#include "passes/schedule/schedule.h"
#include "sizes/family.h"

typedef struct ws_backend ws_backend;

/* A graph and its code: `_core.Program`. */
typedef struct ws_executable {
    PyObject ob_base;
    ws_graph graph;
    const ws_backend *backend;
    int device;
    void *code;      /* the back end's; NULL if it could not be built, or was rejected */
    bool is_trusted; /* if not, it runs only once a trial has agreed with PyTorch */
    PyObject *notes; /* the host's; or NULL */
    long long runs;
    double *seconds; /* the least that a timed run gave for each entry of ws_bindings.seconds; or NULL */

    /* Code for sizes that vary has a fitted family, whose examples are graphs. `graph` is then the latest
     * that was tried against it. */
    ws_family family;
    int64_t least[WS_MAX_SYMBOLS], greatest[WS_MAX_SYMBOLS], commonest[WS_MAX_SYMBOLS]; /* in its runs */
    int lead;    /* of the runs at those symbols over all others, as in a majority vote */
    int untuned; /* runs at sizes that it is not tuned for */
} ws_executable;

typedef struct {
    const ws_schedule *schedule;
    const char *source;
    int64_t work_bytes;
} ws_code_description;

struct ws_backend {
    /* A run only enqueues its work, so it cannot be timed, and it may decline when the host's settings
     * change. */
    bool is_asynchronous;
    const char *library; /* that computes its library calls */
    bool (*supports)(ws_op op);
    /* Whether eager too would go on past a failed check, and report it later. NULL for never. */
    bool (*checks_lag)(void);
    /* After each recorded call, and before and after a flush's run. Each may be NULL. */
    int (*note_call)(ws_session *session);
    int (*before_flush)(ws_session *session);
    int (*after_flush)(ws_session *session);

    int (*build)(ws_executable *executable, const ws_session *session, ws_status *built, ws_error *error);
    /* The outcome is WS_NODE_FAILED, and nothing has run, if the code cannot be used just now. */
    int (*run)(ws_executable *executable, ws_bindings *bindings, ws_status *outcome);
    /* For code whose sizes vary: whether it is right for these symbols, and fast. */
    bool (*fits)(const void *code, const int64_t *symbols);
    bool (*is_tuned_for)(const void *code, const int64_t *symbols);
    ws_code_description (*describe)(const void *code, int threads);
    void (*free)(void *code);
};

extern const ws_backend ws_cpu_backend, ws_cuda_backend;

static inline const ws_backend *ws_backend_of(int device)
{
    return device ? &ws_cuda_backend : &ws_cpu_backend;
}
