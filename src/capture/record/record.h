/* Records one call from its template, learning the template first if the call is new. */
#ifndef WS_CAPTURE_RECORD_RECORD_H
#define WS_CAPTURE_RECORD_RECORD_H

#include "capture/session/session.h"

/* What to do with a call. python/wholestep/capture/calls.py gives each function one of these, by name. */
/* clang-format off */
#define WS_HANDLINGS(X) \
    X(METADATA)    /* touches no element, and calls no operator: make the real call */ \
    X(DIRECT)      /* touches no element: make the real call, with the dispatch mode hidden */ \
    X(LEARN)       /* record it from a template */ \
    X(ARITHMETIC)  /* the same, and its numbers are data */ \
    X(FOREACH)     /* the same, and so are its lists of numbers */ \
    X(GET_ITEM) X(SET_ITEM) /* from a template, unless the index is plain and autograd has no part */ \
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

ws_handling ws_classify(const ws_call *call);

/* For a call classified from LEARN to FOREACH, with our modes hidden. Returns WS_RECORDED with `result` set,
 * or the handling that this particular call needs instead. */
ws_handling ws_record(ws_session *session, const ws_call *call, PyObject **result);
/* The same for GET_ITEM and SET_ITEM. */
ws_handling ws_record_indexing(ws_session *session, const ws_call *call, ws_handling handling,
                               PyObject **result);
/* a + b, for two gradients. It never flushes. */
PyObject *ws_record_add(ws_session *session, PyObject *a, PyObject *b);

#endif
