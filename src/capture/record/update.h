/* The IR of one parameter's update. It is built once for each shape, and then pasted. */
#pragma once

#include "capture/record/optimizer_table.h"
#include "capture/session/session.h"

/* As `kind->update`, in the session's graph. A setting or state that is not used is WS_NONE. */
ws_id ws_append_update(ws_session *session, const ws_optimizer *kind, const ws_group_flags *flags,
                       const ws_id *settings, ws_id parameter, ws_id gradient, ws_id *states);
