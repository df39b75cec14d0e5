/* Reads a pending number that is simple arithmetic on single elements, such as an optimizer's step count.
 *
 * It is computed on Python's numbers, by functions that a listener can call again. */
#pragma once

#include "capture/session/session.h"

enum { WS_LARGEST_CONE = 200 };

/* A node and all that it depends on. */
typedef struct {
    ws_id ids[WS_LARGEST_CONE]; /* ascending */
    int count;
} ws_cone;

/* What `item()` would give, passed through `conversion` unless that is None. None if it is not so simple. */
PyObject *ws_read_counter(ws_session *session, const ws_cone *cone, PyObject *conversion);
