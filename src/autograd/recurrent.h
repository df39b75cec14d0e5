/* The derivative of a RECUR. */
#pragma once

#include "autograd/sums.h"

/* Takes the gradients of the node's OUTPUTS and ENDS, which are still apart, and adds its operands'. With
 * `again` it goes through the steps one by one, in nodes that have derivatives themselves. */
ws_status ws_recurrence_rule(ws_sums *sums, ws_id id, bool again, ws_error *error);
