/* What work costs, in rough cycles of one core with 64-byte vectors. Only ratios matter. Sizes that vary
 * count as their typical values. */
#pragma once

#include "passes/schedule/schedule.h"

enum { WS_SHARED_CACHES = 16 }; /* the shared cache, in a target's `cache_bytes` */

#define WS_REMOTE_BYTE (1.0 / 4) /* moving a byte to or from memory that no cache holds */
#define WS_FAR_BYTE (1.0 / 16)   /* that only the shared cache holds */
#define WS_NEAR_BYTE (1.0 / 64)  /* that the core's own cache holds */

double ws_body_cost(const ws_nest *loop);
double ws_access_bytes(const ws_schedule *schedule, const ws_nest *nest, const ws_access *access);
double ws_byte_cost(const ws_target *target, double bytes); /* for each of so many, swept again much later */
double ws_nest_bytes(const ws_schedule *schedule, const ws_nest *nest);
double ws_nest_cost(const ws_schedule *schedule, const ws_nest *nest);

/* Of the nests from `first` on, but for delegates. */
double ws_cost_from(const ws_schedule *schedule, size_t first);
/* The same for all, as a formula in the sizes that vary. It is 0 if none does. */
int64_t ws_varying_cost(const ws_schedule *schedule);
/* A program that costs less than this is quicker on one thread. */
double ws_cost_of_waking(const ws_target *target);
