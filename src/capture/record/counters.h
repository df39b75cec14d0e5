/* Reads a pending number that is simple arithmetic on single elements, such as an optimizer's step count.
 *
 * It is computed on Python's numbers, by functions that a listener can call again. */
#pragma once

#include "capture/session/session.h"
#include "ir/cone.h"

/* `item()` of a tensor of one element, as a C function for a guard. It raises ValueError rather than flush.
 */
PyObject *ws_current_item(void);

/* What `item()` would give, passed through `conversion` unless that is None. None if it is not so simple. */
PyObject *ws_read_counter(ws_session *session, const ws_cone *cone, PyObject *conversion);
