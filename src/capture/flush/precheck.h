/* Makes a node that may fail raise at its own line, before the step's Python goes on to catch the error or to
 * store what eager would never have computed.
 *
 * All that the node depends on is run at once, as a graph on the side which writes to no tensor. The step's
 * own graph stays whole. If the side graph fails, a flush follows and raises eager's exception. A replay
 * needs none of this, since one that fails has changed nothing and is run again in Python. */
#ifndef WS_CAPTURE_FLUSH_PRECHECK_H
#define WS_CAPTURE_FLUSH_PRECHECK_H

#include "capture/torch/tensor.h"
#include "support/map.h"

typedef struct ws_session ws_session;

typedef struct {
    WS_ARRAY(ws_id) waiting; /* CHECK and DELEGATE nodes of the call being recorded */
    /* A loop with a check in each turn must not start from the beginning each time. So a node that a second
     * side graph needs is stored by that one, and read by the rest. */
    ws_map computed;            /* from nodes to their places in `stored`, or to INT_MAX */
    WS_ARRAY(ws_tensor) stored; /* owned */
    ws_session *side;           /* holds the side graph and its bindings; or NULL */
} ws_prechecks;

/* Runs the waiting nodes, and sets the session's `flush_soon` unless they are then known to pass. */
int ws_precheck(ws_session *session);

void ws_prechecks_clear(ws_prechecks *prechecks);
void ws_prechecks_free(ws_prechecks *prechecks);

#endif
