/* What work costs, in rough cycles of one core with 64-byte vectors. Only ratios matter. */
#ifndef WS_PASSES_COST_H
#define WS_PASSES_COST_H

#include "passes/schedule.h"

enum { WS_COST_LANES = 16 };

#define WS_FAR_BYTE (1.0 / 16)  /* moving a byte to or from memory that the core does not hold */
#define WS_NEAR_BYTE (1.0 / 64) /* and from its own cache */

double ws_op_cost(ws_op op); /* for one vector */
double ws_body_cost(const ws_step *loop);
double ws_access_bytes(const ws_schedule *schedule, const ws_step *step, const ws_access *access);
double ws_step_cost(const ws_schedule *schedule, const ws_step *step);

#endif
