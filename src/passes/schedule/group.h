/* A run of steps that may become one kernel. It keeps a few plans alive, one for each way to cut its first
 * step, and a plan dies when some step cannot follow it with tiles that stay independent. */
#ifndef WS_PASSES_SCHEDULE_GROUP_H
#define WS_PASSES_SCHEDULE_GROUP_H

#include "passes/schedule/tiling.h"

enum { WS_PLANS = 4 };

typedef struct {
    int32_t step;
    int cuts[WS_PLANS];
    unsigned fusions[WS_PLANS];
} ws_member;

typedef struct {
    bool alive[WS_PLANS];
    ws_cutting cuttings[WS_PLANS];
} ws_plans;

/* A step, and what the group's plans would be with it. */
typedef struct {
    ws_member member;
    ws_plans plans;
} ws_offer;

typedef struct {
    const ws_schedule *schedule;
    const ws_target *target;
    struct ws_usage *buffers;
    int32_t generation;
    ws_plans plans;
    bool has_product, has_scatter;
    WS_ARRAY(ws_member) members;
} ws_group;

bool ws_group_start(ws_group *group, const ws_schedule *schedule, const ws_target *target);
void ws_group_empty(ws_group *group);
void ws_group_free(ws_group *group);

ws_offer ws_offer_alone(const ws_group *group, int32_t step);
/* No plan survives a large step that would find nothing of the group's in cache. */
ws_offer ws_offer_joined(const ws_group *group, int32_t step);
bool ws_group_admit(ws_group *group, const ws_offer *offer); /* false if memory runs out */

/* The plans that would survive if the group admitted the offer and then `next`. Both are left as they were.
 */
bool ws_plans_after(ws_group *group, const ws_offer *offer, ws_step *next, ws_plans *plans);

/* Splits an axis of a loop, if only then can it be cut as the group's best plan cuts what it reads. */
bool ws_group_reshapes(const ws_group *group, ws_step *step);

/* Whether the step must stay after some member. */
bool ws_group_precedes(const ws_group *group, const ws_step *step);

/* The best plan's time, or infinity if none is alive. `plan` and `kernel` may be NULL. */
double ws_plans_time(const ws_plans *plans, const ws_target *target, int *plan, ws_kernel *kernel);

#endif
