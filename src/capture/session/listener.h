/* A call that reaches capture, and the one interface through which others hear what becomes of it.
 *
 * A listener embeds a ws_listener, and links it into a session. It sets the events that it wants. An event
 * fails by leaving an exception set, and its object arguments are borrowed. */
#pragma once

#include "capture/session/reasons.h"
#include "capture/torch/host.h"
#include "ir/cone.h"

typedef struct {
    PyObject *function, *args, *kwargs; /* borrowed; kwargs may be NULL */
    bool is_operator;                   /* it came to the dispatch mode, beneath autograd */
} ws_call;

/* What to do with a call. python/wholestep/capture/calls.py gives each function one of these, by name. */
/* clang-format off */
#define WS_HANDLINGS(X) \
    X(METADATA)    /* touches no element, and calls no operator: make the real call */ \
    X(DIRECT)      /* touches no element: make the real call, with the dispatch mode hidden */ \
    X(LEARN)       /* record it from a template */ \
    X(ARITHMETIC)  /* the same, and its numbers are data */ \
    X(FOREACH)     /* the same, and so are its lists of numbers */ \
    X(GET_ITEM) X(SET_ITEM) /* from a template, unless the index is plain and autograd has no part */ \
    X(SEQUENCE)    /* from a template, with what follows from any lengths as data */ \
    X(PER_VALUE)   /* the learner's reply when the numbers cannot be data after all */ \
    X(GENERAL)     /* make the real call, and record its operators beneath PyTorch's autograd */ \
    X(READ)        /* gives values to Python, or needs them for a shape, and writes to nothing */ \
    X(EXPOSE)      /* hands out a tensor's memory */ \
    X(SERIALISE)   /* may read any tensor, and writes to none */ \
    X(OPAQUE)      /* flush, then make the real call */ \
    X(ALIASED)     /* the same, since it meets pending memory in a way that the graph cannot follow */ \
    X(LITERAL)     /* makes a tensor from Python data */ \
    X(COLLECTIVE)  /* exchanges a tensor with other ranks */ \
    X(BACKWARD) X(AUTOGRAD) X(SET_GRAD) X(HOOK) X(GRAD_FN) X(VALIDATE)

typedef enum {
    WS_FAILED = -1,
#define WS_HANDLING(name) WS_##name,
    WS_HANDLINGS(WS_HANDLING)
#undef WS_HANDLING
    WS_RECORDED,
} ws_handling;
/* clang-format on */

typedef struct ws_listener ws_listener;
struct ws_template;
struct ws_executable;

typedef struct {
    /* Around each call that the function mode gets. The second may replace `result`, which is NULL on
     * failure. */
    void (*calling)(ws_listener *self, const ws_call *call);
    void (*called)(ws_listener *self, const ws_call *call, PyObject **result);
    /* How a call is finally carried out, and the result of one that touched no element. */
    void (*handling)(ws_listener *self, const ws_call *call, ws_handling handling);
    void (*made)(ws_listener *self, const ws_call *call, PyObject *result);
    /* The latest nodes came from `function`, which may be NULL. Or they are the derivative of the call that
     * left that epoch's graph `length` nodes long. */
    void (*recorded)(ws_listener *self, PyObject *function);
    void (*derived)(ws_listener *self, uint64_t epoch, ws_id length);

    /* A region's graph is kept, and the listener may set `notes` on it. They come back each time that it has
     * been pasted, when `renamed` has the session's id for each of its nodes. */
    void (*keeping)(ws_listener *self, PyObject **notes);
    void (*pasted)(ws_listener *self, PyObject *notes, const ws_id *renamed);

    /* `tensor` becomes an input. It is `source` itself, a copy of it, or was drawn by it from `generator`. */
    void (*input)(ws_listener *self, PyObject *tensor, PyObject *source, PyObject *generator);
    /* The template's scalars, filled from the session's arguments, are the session's latest. */
    void (*scalars)(ws_listener *self, const struct ws_template *template);
    /* The scalar `slot` is group[key], or item `index` of that. With WS_NONE for a slot, only its truth
     * matters. */
    void (*setting)(ws_listener *self, PyObject *group, PyObject *key, int index, int slot);
    /* These come first, and the listener may set `result` to stand in for the draw or the pending value. */
    void (*drawing)(ws_listener *self, PyObject *draw, PyObject *generator, PyObject **result);
    void (*reading)(ws_listener *self, const ws_call *call, PyObject **result);
    /* Python gets the cone's last value. `elements` has it, if it was computed by ws_evaluate_cone. */
    void (*peeked)(ws_listener *self, const ws_cone *cone, const void *elements);

    /* A counter is computed on the side (record/counters.h), from tensors' elements, from constants or the
     * scalar `slot`, and by functions of one or two earlier terms. The listener may tag each. Python gets the
     * last. */
    void (*element_term)(ws_listener *self, const void *address, ws_dtype dtype, int *tag);
    void (*number_term)(ws_listener *self, PyObject *number, int slot, int *tag);
    void (*function_term)(ws_listener *self, PyObject *function, int first, int second, int *tag);
    void (*counted)(ws_listener *self, PyObject *number, int tag);

    /* Before a break, which an exception prevents. `call` may be NULL. */
    void (*breaking)(ws_listener *self, ws_reason reason, const ws_call *call);
    /* Around a graph's run. `executable` is NULL if it is interpreted. The graph runs even if the first
     * fails. */
    void (*flushing)(ws_listener *self, struct ws_executable *executable, bool is_new);
    void (*flushed)(ws_listener *self, bool succeeded);
} ws_listener_events;

struct ws_listener {
    const ws_listener_events *events;
    struct ws_session *session;
    ws_listener *next;
};

#define WS_NOTIFY(session, event, ...) \
    for (ws_listener *each = (session)->listeners; each; each = each->next) \
    each->events->event ? each->events->event(each, __VA_ARGS__) : (void)0
