/* Makes a node that may fail raise at its own line, before the step's Python goes on to catch the error or to
 * store what eager would never have computed.
 *
 * All that the node depends on is run at once, as a graph on the side which writes to no tensor. The step's
 * own graph stays whole. If the side graph fails, a flush follows and raises eager's exception. A replay
 * needs none of this, since one that fails has changed nothing and is run again in Python. */
#pragma once
#include "capture/session/session.h"

/* Runs the waiting nodes, and sets the session's `flush_soon` unless they are then known to pass. */
int ws_precheck(ws_session *session);
