/* The derivatives of the structured operators that have no formula in the operator table. */
#pragma once

#include "autograd/sums.h"

/* Adds a term for each wanted operand of node `id`, of which there is at least one.
 * `gradient` has the node's dtype and shape. */
typedef void (*ws_rule)(ws_sums *sums, ws_id id, ws_id gradient);

extern const ws_rule ws_rules[WS_OP_COUNT]; /* NULL where there is none */
