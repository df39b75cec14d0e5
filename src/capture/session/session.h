/* A session records one call of a compiled function, on one thread.
 *
 * Calls append to `graph` and return tensors whose bytes are not written yet. A flush runs the graph and
 * starts a new one, in a new epoch: node ids from an earlier epoch mean nothing. */
#ifndef WS_CAPTURE_SESSION_SESSION_H
#define WS_CAPTURE_SESSION_SESSION_H

#include "capture/flush/precheck.h"
#include "capture/session/arguments.h"
#include "capture/session/memory.h"
#include "module/policy.h"
#include "support/map.h"

typedef struct ws_compiled_function ws_compiled_function;
typedef struct ws_entry ws_entry;

/* Past this many nodes, a step runs in pieces. */
enum { WS_NODE_LIMIT = 200000 };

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

/* Where the graph runs: see device.h. */
typedef struct {
    int device;
    void *stream;
    bool has_stream, several_devices, several_streams;
} ws_placement;

typedef struct ws_session {
    ws_compiled_function *step; /* borrowed */
    struct ws_session *outer;
    uint64_t serial, epoch; /* both unique in the process */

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
    bool in_step;         /* other ranks compute what is recorded now, and must get the same bits */

    WS_ARRAY(PyObject *) spent_grads; /* dropped by zero_grad, for backward to fill again */

    int general_depth;            /* above zero, the dispatch mode records; at zero it is only a backstop */
    const char *flush_soon;       /* why the graph must run as soon as this call is recorded, or NULL */
    PyObject *tentative;          /* a break, which counts only if something is recorded after it */
    PyObject *breaks, *delegated; /* lists, or NULL while empty */
    ws_call_costs costs;
    int signature; /* in the step's policy */

    PyObject *origins; /* a list of the observer's notes on this graph, or NULL if it is not observed */
    ws_id noted;       /* the nodes that they cover */

    /* Scratch. */
    ws_arguments arguments;
    WS_ARRAY(ws_id) renamed;
    ws_id pasted_at; /* where the latest template's nodes begin */
} ws_session;

/* The session that records this thread's calls, or NULL. */
extern _Thread_local ws_session *ws_active;

/* Makes a new session the active one. The modes are the caller's to push. */
ws_session *ws_session_begin(ws_compiled_function *step);
/* Flushes, hands the call's figures to the step and to `costs`, and frees the session. It keeps an exception
 * that is set, unless the flush raises an earlier one. */
int ws_session_end(ws_session *session, ws_call_costs *costs);
void ws_session_free(ws_session *session);
/* Forgets the graph, once it has run. */
void ws_session_reset(ws_session *session);

/* A SCALAR node with this value. */
ws_id ws_add_scalar(ws_session *session, double number);
/* A slot for this memory, which `owner` keeps alive. */
int ws_add_slot(ws_session *session, const ws_tensor_desc *layout, PyObject *owner);

/* Both bracket each recorded call. The first settles a tentative break, and so raises under fullgraph. */
int ws_before_recording(ws_session *session);
int ws_after_recording(ws_session *session);

/* Flushes because of `call`, which may be NULL, and reports it. In `reason`, {} stands for the call's name
 * and {cause} for what keeps it out of the graph. A tentative break is forgotten if the step records nothing
 * more. */
int ws_break(ws_session *session, const char *reason, const ws_call *call, bool tentative);
/* Flushes, and leaves the rest of the call to eager PyTorch. `found` is the Break to report. */
int ws_stop_recording(ws_session *session, PyObject *found);
int ws_note_delegated(ws_session *session, PyObject *delegate);

#endif
