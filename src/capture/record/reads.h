/* Calls that need real values. The caller has hidden our modes.
 *
 * A pending value that is cheap bookkeeping (a counter, a test of a mask, a constant) is computed on the
 * side. Any other breaks the graph. */
#pragma once

#include "capture/record/record.h"

PyObject *ws_call_reading(ws_session *session, const ws_call *call);
PyObject *ws_call_exposing(ws_session *session, const ws_call *call);
/* Whether the graph reads or writes any of the call's tensors, as far as can be told. */
int ws_touches_graph(ws_session *session, const ws_call *call);
/* A new reference to a real tensor with this one's elements, which `call` needs. It may be a break. */
PyObject *ws_values_for(ws_session *session, const ws_call *call, const ws_tensor *tensor);
