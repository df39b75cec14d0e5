#include "passes/schedule/group.h"

#include <math.h>
#include <stdlib.h>

#include "passes/schedule/cost.h"
#include "passes/schedule/loop.h"

/* What the members do with a buffer. It is stale unless it is of the group's generation. */
typedef struct ws_usage {
    int32_t generation;
    bool read, written, read_by_product;
    int64_t periods[WS_CHOICES]; /* that all their accesses share, or 0 */
} usage;

static usage *usage_of(const ws_group *group, int32_t buffer)
{
    usage *use = &group->buffers[buffer];
    if (use->generation != group->generation) *use = (usage){.generation = group->generation};
    return use;
}

bool ws_group_start(ws_group *group, const ws_schedule *schedule, const ws_target *target)
{
    *group = (ws_group){.schedule = schedule,
                        .target = target,
                        .buffers = calloc(schedule->buffers.count + 1, sizeof(usage))};
    return group->buffers != NULL;
}

void ws_group_empty(ws_group *group)
{
    group->members.count = 0;
    group->choices = (ws_choices){0};
    group->has_product = group->has_scatter = false;
    group->generation++;
}

void ws_group_free(ws_group *group)
{
    free(group->buffers);
    free(group->members.items);
}

double ws_best_time(const ws_choices *choices, const ws_target *target, int *choice, ws_kernel *kernel)
{
    double best = INFINITY;
    for (int i = 0; i < WS_CHOICES; i++) {
        ws_kernel shape = {0};
        double time = choices->alive[i] ? ws_tiling_time(&choices->tilings[i], target, &shape) : INFINITY;
        if (time >= best) continue;
        best = time;
        if (choice) *choice = i;
        if (kernel) *kernel = shape;
    }
    return best;
}

ws_offer ws_offer_alone(const ws_group *group, int32_t nest)
{
    const ws_nest *first = &group->schedule->nests.items[nest];
    ws_offer offer = {.member.nest = nest};
    for (int axis = 0, count = 0; axis < first->rank && count < WS_CHOICES; axis++) {
        if (!ws_can_cut(group->schedule, first, axis)) continue;
        ws_tiling_add(&offer.choices.tilings[count], group->schedule, group->target, first, axis);
        offer.member.cuts[count] = axis;
        offer.choices.alive[count++] = true;
    }
    return offer;
}

/* Adds the bytes that the nest would find in cache. False if its tiles would depend on other tiles. */
static bool add_reuse(const ws_group *group, const ws_nest *nest, int choice, int axis, ws_tiling *tiling)
{
    WS_EACH_IN_MEMORY (access, nest->accesses) {
        const usage *use = usage_of(group, access->buffer);
        if (!use->read && !use->written) continue;
        bool aligned = use->periods[choice] && use->periods[choice] == ws_access_period(nest, access, axis);
        if (!aligned && (use->written || access->writes)) return false;
        if (!aligned) continue;
        double bytes = ws_access_bytes(group->schedule, nest, access);
        double moved =
            bytes * (use->written ? 2 : 1); /* what is handed over in cache was also written there */
        tiling->reused += moved;
        if (ws_byte_cost(group->target, bytes) > WS_FAR_BYTE) tiling->reused_remote += moved;
    }
    return true;
}

static unsigned fusions_of_joining(const ws_group *group, const ws_nest *nest, int axis)
{
    unsigned fusions = nest->reduced >> axis & 1 ? 1U << WS_FUSE_RUNNING_SUM : 0;
    if (ws_nest_multiplies(nest)) return fusions | 1U << WS_FUSE_CHAIN;
    if (!ws_nest_overwrites(group->schedule, nest) || !(group->has_product || group->has_scatter))
        return fusions | 1U << (group->has_product ? WS_FUSE_EPILOGUE : WS_FUSE_ROWS);
    WS_EACH (access, nest->accesses)
        if (access->writes && usage_of(group, access->buffer)->read_by_product)
            fusions |= 1U << WS_FUSE_SHARED_SWEEP;
    return fusions | (unsigned)group->has_product << WS_FUSE_PANEL_UPDATE |
           (unsigned)group->has_scatter << WS_FUSE_EMBEDDING_ROWS;
}

/* Products of one shape, such as one weight's gradients from several batches, are usually added up next. */
static bool is_sibling(const ws_group *group, const ws_nest *nest, int choice, int axis)
{
    const ws_member *last = &group->members.items[group->members.count - 1];
    const ws_nest *other = &group->schedule->nests.items[last->nest];
    if (!ws_nest_is_product(nest) || !ws_nest_is_product(other)) return false;
    const ws_access *result = &nest->accesses.items[2], *twin = &other->accesses.items[2];
    int64_t period = ws_access_period(nest, result, axis);
    return ws_access_elements(nest, result) == ws_access_elements(other, twin) && period &&
           period == ws_access_period(other, twin, last->cuts[choice]);
}

/* A nest that shares nothing with the group may still share its threads, if it is worth tiling. It must be
 * small, or one of a run of updates. */
static bool only_spares_a_barrier(const ws_group *group, const ws_nest *nest)
{
    const ws_target *target = group->target;
    if (target->threads == 1 || 2 * ws_nest_cost(group->schedule, nest) <= target->barrier_cost) return false;
    return ws_nest_bytes(group->schedule, nest) <= (double)target->cache_bytes ||
           (ws_nest_overwrites(group->schedule, nest) && !group->has_product && !group->has_scatter);
}

ws_offer ws_offer_joined(const ws_group *group, int32_t nest)
{
    const ws_nest *next = &group->schedule->nests.items[nest];
    ws_offer offer = {.member.nest = nest};
    for (int i = 0; i < WS_CHOICES; i++) {
        double best = INFINITY;
        for (int axis = 0; group->choices.alive[i] && axis < next->rank; axis++) {
            if (!ws_can_cut(group->schedule, next, axis)) continue;
            unsigned fusions = fusions_of_joining(group, next, axis);
            ws_tiling tiling = group->choices.tilings[i];
            if (!add_reuse(group, next, i, axis, &tiling)) continue;
            if (tiling.reused == group->choices.tilings[i].reused && !is_sibling(group, next, i, axis)) {
                if (!only_spares_a_barrier(group, next)) continue;
                fusions = (fusions & 1U << WS_FUSE_RUNNING_SUM) | 1U << WS_FUSE_SMALL_STEPS;
            }
            if (fusions & group->target->disabled) continue;
            ws_tiling_add(&tiling, group->schedule, group->target, next, axis);

            double time = ws_tiling_time(&tiling, group->target, &(ws_kernel){0});
            if (tiling.units == 1 || time >= best) continue;
            best = time;
            offer.choices.alive[i] = true;
            offer.choices.tilings[i] = tiling;
            offer.member.cuts[i] = axis;
            offer.member.fusions[i] = fusions;
        }
    }
    return offer;
}

bool ws_group_admit(ws_group *group, const ws_offer *offer)
{
    const ws_nest *nest = &group->schedule->nests.items[offer->member.nest];
    WS_EACH_IN_MEMORY (access, nest->accesses) {
        usage *use = usage_of(group, access->buffer);
        for (int i = 0; i < WS_CHOICES; i++) {
            int64_t period =
                offer->choices.alive[i] ? ws_access_period(nest, access, offer->member.cuts[i]) : 0;
            use->periods[i] = (use->read || use->written) && use->periods[i] != period ? 0 : period;
        }
        *(access->writes ? &use->written : &use->read) = true;
        use->read_by_product |= !access->writes && ws_nest_multiplies(nest);
    }
    group->choices = offer->choices;
    group->has_product |= ws_nest_multiplies(nest);
    group->has_scatter |= nest->kind == WS_NEST_SCATTER;
    return WS_PUSH(group->members, offer->member);
}

bool ws_choices_after(ws_group *group, const ws_offer *offer, ws_nest *next, ws_choices *choices)
{
    const ws_nest *nest = &group->schedule->nests.items[offer->member.nest];
    usage *saved = calloc(nest->accesses.count + 1, sizeof *saved);
    if (!saved) return false;
    WS_EACH_IN_MEMORY (access, nest->accesses)
        saved[access - nest->accesses.items] = group->buffers[access->buffer];
    ws_group before = *group;
    bool admitted = ws_group_admit(group, offer);
    bool split = admitted && ws_group_reshapes(group, next);
    if (admitted) *choices = ws_offer_joined(group, (int32_t)(next - group->schedule->nests.items)).choices;
    if (split) ws_loop_tidy(next);
    before.members.items = group->members.items;
    before.members.capacity = group->members.capacity;
    *group = before;
    WS_EACH_IN_MEMORY (access, nest->accesses)
        group->buffers[access->buffer] = saved[access - nest->accesses.items];
    free(saved);
    return admitted;
}

bool ws_group_reshapes(const ws_group *group, ws_nest *nest)
{
    int choice = 0;
    if (nest->kind != WS_NEST_LOOP || isinf(ws_best_time(&group->choices, group->target, &choice, NULL)))
        return false;
    WS_EACH_IN_MEMORY (access, nest->accesses) {
        const usage *use = usage_of(group, access->buffer);
        if (use->written && use->periods[choice] && ws_loop_split(nest, access, use->periods[choice]))
            return true;
    }
    return false;
}

bool ws_group_precedes(const ws_group *group, const ws_nest *nest)
{
    WS_EACH_IN_MEMORY (access, nest->accesses) {
        const usage *use = usage_of(group, access->buffer);
        if (use->written || (use->read && access->writes)) return true;
    }
    return false;
}
