/* Records calls on packed sequences, whose shapes follow from the values of their lengths.
 * python/wholestep/capture/packing.py decides what is recorded in their place. */
#pragma once

#include "capture/session/session.h"

/* As ws_record, for a call classified as SEQUENCE. */
ws_handling ws_record_sequence(ws_session *session, const ws_call *call, PyObject **result);
