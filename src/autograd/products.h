/* The derivative of MATMUL.
 *
 * An unrolled recurrence uses one weight in many thin products. Adding their gradients one at a time would
 * pass over the whole weight for each, so they are kept aside and become one product of concatenated factors.
 */
#pragma once

#include "autograd/sums.h"

/* Call it for every wanted MATMUL before the sweep. */
void ws_count_product(ws_sums *sums, ws_id id);
void ws_matmul_rule(ws_sums *sums, ws_id id, ws_id gradient);
/* Adds the products that were kept aside for a wanted node. Call it before taking the node's total. */
void ws_settle_products(ws_sums *sums, ws_id id);
