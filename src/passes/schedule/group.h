/* A run of nests that may become one kernel. It keeps a few CHOICES of tiling alive, one for each axis along
 * which its first nest can be cut. A choice dies when a later nest cannot be cut to match it. */
#pragma once

#include "passes/schedule/tiling.h"

enum { WS_CHOICES = 4 };

typedef struct {
    int32_t nest;
    int cuts[WS_CHOICES];
    unsigned fusions[WS_CHOICES];
} ws_member;

typedef struct {
    bool alive[WS_CHOICES];
    ws_tiling tilings[WS_CHOICES];
} ws_choices;

/* A nest, and what the group's choices would be with it. */
typedef struct {
    ws_member member;
    ws_choices choices;
} ws_offer;

typedef struct {
    const ws_schedule *schedule;
    const ws_target *target;
    struct ws_usage *buffers;
    int32_t generation;
    ws_choices choices;
    bool has_product, has_scatter;
    WS_ARRAY(ws_member) members;
} ws_group;

bool ws_group_start(ws_group *group, const ws_schedule *schedule, const ws_target *target);
void ws_group_empty(ws_group *group);
void ws_group_free(ws_group *group);

ws_offer ws_offer_alone(const ws_group *group, int32_t nest);
/* No choice survives a large nest that would find nothing of the group's in cache. */
ws_offer ws_offer_joined(const ws_group *group, int32_t nest);
bool ws_group_admit(ws_group *group, const ws_offer *offer); /* false if memory runs out */

/* The choices that would survive if the group admitted the offer and then `next`. It changes neither. */
bool ws_choices_after(ws_group *group, const ws_offer *offer, ws_nest *next, ws_choices *choices);

/* Splits an axis of a loop, if only then can it be cut as the group's best choice cuts what it reads. */
bool ws_group_reshapes(const ws_group *group, ws_nest *nest);

/* Whether the nest must stay after some member. */
bool ws_group_precedes(const ws_group *group, const ws_nest *nest);

/* The best choice's time, or infinity if none is alive. `choice` and `kernel` may be NULL. */
double ws_best_time(const ws_choices *choices, const ws_target *target, int *choice, ws_kernel *kernel);
