/* Records `x[index]` and `x[index] = value` so that an index that changes is data, where it can be. */
#pragma once

#include "capture/session/session.h"

/* As ws_record, for a call classified as GET_ITEM or SET_ITEM. */
ws_handling ws_record_indexing(ws_session *session, const ws_call *call, ws_handling handling,
                               PyObject **result);
