/* The passes over nests, in the order of pipeline.c. None calls another. Each is false if memory runs out. */
#pragma once

#include "passes/graph/passes.h"
#include "passes/schedule/schedule.h"

/* Makes the buffers, and a nest for each node that is not inlined. */
bool ws_lower(ws_schedule *schedule, const ws_target *target, const ws_value *values);

/* Sorts the nests so that values die young, and gives each its epoch. */
bool ws_order_nests(ws_schedule *schedule);
bool ws_merge_loops(ws_schedule *schedule, const ws_target *target);
bool ws_call_library(ws_schedule *schedule, const ws_target *target);
bool ws_fold_into_calls(ws_schedule *schedule, const ws_target *target);
bool ws_form_kernels(ws_schedule *schedule, const ws_target *target);
bool ws_place_buffers(ws_schedule *schedule, const ws_target *target);
void ws_balance_tiles(ws_schedule *schedule, const ws_target *target);

/* Checks what schedule.h promises, after any of them. Updates may pass a CHECK only if `checks_may_lag`. */
ws_status ws_verify_schedule(const ws_schedule *schedule, bool checks_may_lag, ws_error *error);
