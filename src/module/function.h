/* A compiled function, and the programs that it has built. */
#ifndef WS_MODULE_FUNCTION_H
#define WS_MODULE_FUNCTION_H

#include "capture/session/session.h"
#include "module/policy.h"
#include "replay/replay.h"

typedef struct ws_gpu_code ws_gpu_code;

typedef struct {
    PyObject ob_base;
    ws_graph graph;
    ws_program *program; /* for the CPU */
    ws_gpu_code *gpu;    /* or for a GPU; neither, if it could not be built */
    PyObject *notes;     /* the observer's, which lead back to no step; or NULL */
    long long runs;
    double *seconds; /* the least that a timed run gave for each entry of ws_bindings.seconds; or NULL */
} ws_executable;

struct ws_compiled_function {
    PyObject ob_base;
    PyObject *function;
    PyObject *programs;      /* a list of ws_executable, the latest used first */
    PyObject *side_programs; /* the same, for the graphs of precheck.h */
    PyObject *observer;      /* see observer.h; or NULL */
    char has_listeners;      /* the observer must hear of every call, so none may be skipped */
    int calls_to_observe;    /* this many more recorded calls are observed, even if the step is warm */
    char compiles_at_once;   /* a graph is compiled at its first sighting */
    char rehearses;          /* its graphs go to the observer and are not run: see observer.h */
    ws_policy policy;
    ws_replayer replayer;
    char fullgraph, interpret_only;
    char disabled; /* it only calls its function */

    /* Totals. */
    long long calls, replays, compiles;
    double compile_seconds;
    double call_seconds, program_seconds; /* of the latest call that was timed, and built nothing */
    /* Of the latest call. */
    int graphs, interpreted;
    PyObject *breaks, *delegated;  /* lists, or NULL */
    ws_signature latest_signature; /* a copy */
    char ran_eagerly;              /* by the policy's choice */
    long long stalled_call;        /* the latest whose graph another thread had to run, or 0 */
};

extern PyTypeObject ws_step_type, ws_executable_type;
/* While this is set, every step on this thread acts as if disabled. */
extern _Thread_local bool ws_paused;

/* NULL, with no exception, if the graph has no code. */
ws_executable *ws_find_compiled(PyObject *programs, const ws_graph *graph);
/* The same, but these may build the code. A failure to build is a warning, which may be set as an exception.
 */
ws_executable *ws_compile_if_worthwhile(ws_session *session);
ws_executable *ws_compile_side_graph(ws_session *session, const ws_graph *graph);
/* Fills in the number of threads, and runs the program. */
int ws_run_compiled(ws_executable *compiled, ws_bindings *bindings, ws_status *outcome);

#endif
