/* A session records one call of a compiled function, on one thread.
 *
 * Calls append to `graph` and return tensors whose bytes are not written yet. A flush runs the graph and
 * starts a new one, in a new epoch: node ids from an earlier epoch mean nothing. */
#pragma once
#include "capture/session/arguments.h"
#include "capture/session/memory.h"
#include "support/map.h"

typedef struct ws_entry ws_entry;

/* Past this many nodes, a step runs in pieces. */
enum { WS_NODE_LIMIT = 500000 };

typedef struct {
    void *data;
    size_t bytes;
    PyObject *owner; /* the storage */
    int device;
} ws_slot;

typedef struct {
    ws_id node;
    PyObject *object; /* a CHECK's ir.Failure, or the function that a DELEGATE calls */
    bool communicates;
} ws_fallible_node;

typedef struct {
    ws_id position; /* the length of the graph when the change was made */
    PyObject *undo; /* a function and its arguments, in one tuple */
} ws_change;

typedef struct {
    PyObject *node; /* PyTorch's own */
    ws_entry *entry;
    int first_output; /* the entry's output that is the node's output 0 */
} ws_view_node;

/* Where the graph runs. The streams are for execute/cuda.c. */
typedef struct {
    int device;
    void *stream;
    bool has_stream, several_devices, several_streams;
} ws_placement;

/* For flush/precheck.h. */
typedef struct {
    ws_id node;
    bool is_on_host;
} ws_waiting_node;

typedef struct {
    WS_ARRAY(ws_waiting_node) waiting; /* CHECK and DELEGATE nodes of the call being recorded */
    /* A loop with a check in each turn must not start from the beginning each time. So a node that a second
     * side graph needs is stored by that one, and read by the rest. */
    ws_map computed;            /* from nodes to their places in `stored`, or to INT_MAX */
    WS_ARRAY(ws_tensor) stored; /* owned */
    ws_session *side;           /* holds the side graph and its bindings; or NULL */
} ws_prechecks;

/* What one call did, and where its time went. */
typedef struct {
    double seconds, building, learning, interpreting, running;
    int operators, delegates, unrecorded; /* PyTorch runs the last two, inside and outside the graph */
    int graphs, interpreted, builds, learned;
    int sized;                   /* graphs that ran code for sizes that vary */
    int calls, backwards, reads; /* that the step's own Python made, other than for metadata; and of those */
    int endings;                 /* calls of the kind that ends a step that `auto` found */
    uint64_t shapes;             /* a hash of those that depended on values */
    bool is_eager, is_watched;
    bool has_slept; /* it left some of the call to eager PyTorch, for breaking too often */
    bool is_forced; /* it is recorded whatever that costs */
} ws_call_costs;

/* What a session leaves behind. The lists of Breaks are the receiver's, and NULL if they are empty. */
typedef struct {
    ws_call_costs costs;
    PyObject *breaks, *delegated;
} ws_call_report;

/* The decisions that a session leaves to whoever began it. */
typedef struct {
    PyObject *programs, *side_programs; /* lists of executables, the latest used first */
    /* Adds code for a graph to `programs`, and returns whether it did, or -1. `known` is NULL if they have
     * none, or else code for sizes that vary, which has a wish at these `symbols`. */
    int (*compile)(ws_session *session, PyObject *programs, const ws_graph *graph,
                   struct ws_executable *known, const int64_t *symbols);
    void (*interpreted)(ws_session *session, const ws_graph *graph, double seconds);
    /* Whether to flush before the update that follows a reduction across ranks. */
    bool (*splits_at_update)(ws_session *session);
    /* Whether the rest of the call had better run eagerly. */
    bool (*gives_up)(ws_session *session);
    bool uses_data;   /* between a forward and its backward, where a write bumps no version */
    char fullgraph;   /* a break raises */
    char is_symbolic; /* its graphs are not run, and no tensor's present values may be relied on */
} ws_runner;

typedef struct ws_session {
    ws_runner *runner;
    int signature;   /* the runner's */
    bool sizes_vary; /* from call to call, as far as it knows */
    ws_listener *listeners;
    struct ws_session *outer;
    uint64_t serial, epoch; /* both unique in the process */
    uint64_t flushed_epoch; /* the one before */

    ws_graph graph;
    WS_ARRAY(ws_slot) slots;
    ws_placement placement;
    size_t unweighed_bytes; /* of the inputs added since the dropped ones were last added up */
    WS_ARRAY(double) scalars;
    WS_ARRAY(ws_fallible_node) checks, delegates;
    ws_memory memory;

    ws_prechecks prechecks;

    /* What to undo if a node fails when the graph runs. */
    bool may_fail;
    WS_ARRAY(ws_change) journal;
    ws_map journaled; /* the objects changed since the last node that may fail */

    /* The tape. */
    ws_entry *entries; /* a list of the living, which does not own them */
    WS_ARRAY(ws_view_node) views;
    ws_map view_index;
    bool hooked; /* Python may have hooked a node, so only PyTorch's engine can run backward */

    PyObject *reductions; /* see collective.h; or NULL */
    bool communicates;    /* it has recorded a collective */
    bool matches_ranks;   /* other ranks compute what is recorded now, and must get the same bits */

    WS_ARRAY(PyObject *) spent_grads; /* dropped by zero_grad, for backward to fill again */

    bool has_stopped;             /* it has left the rest of the call to eager PyTorch */
    bool is_provisional;          /* later calls will record other graphs, so these are not worth compiling */
    int general_depth;            /* above zero, the dispatch mode records; at zero it is only a backstop */
    ws_reason flush_soon;         /* why the graph must run as soon as this call is recorded */
    PyObject *tentative;          /* a break, which counts only if something is recorded after it */
    PyObject *breaks, *delegated; /* lists, or NULL while empty */
    ws_call_costs costs;

    /* Scratch. */
    ws_arguments arguments;
    WS_ARRAY(ws_id) renamed;
    ws_id pasted_at; /* where the latest template's nodes begin */
} ws_session;

/* The session that records this thread's calls, or NULL. */
extern _Thread_local ws_session *ws_active;

/* For a backward pass that reaches a placeholder outside any step. */
extern ws_runner *ws_default_runner;

/* Makes a new session the active one. The modes are the caller's to push, and flush/flush.h ends it. */
ws_session *ws_session_begin(ws_runner *runner);
void ws_session_release(ws_session *session);
void ws_listen(ws_session *session, ws_listener *listener, const ws_listener_events *events);
void ws_stop_listening(ws_listener *listener);
/* Forgets the graph, once it has run. */
void ws_session_reset(ws_session *session);

/* A SCALAR node with this value. */
ws_id ws_add_scalar(ws_session *session, double number);
/* A slot for this memory, which `owner` keeps alive. */
int ws_add_slot(ws_session *session, const ws_tensor_desc *layout, PyObject *owner);
/* Leaves the reductions that are still to come to DistributedDataParallel's own hooks. Keeps an exception. */
int ws_hand_over_reductions(ws_session *session);

static inline void ws_drop_spent_grads(ws_session *session)
{
    while (session->spent_grads.count)
        Py_DECREF(session->spent_grads.items[--session->spent_grads.count]);
}
