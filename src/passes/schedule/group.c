#include "passes/schedule/group.h"

#include <math.h>
#include <stdlib.h>

#include "passes/schedule/cost.h"
#include "passes/schedule/loop.h"

/* What the members do with a buffer. It is stale unless it is of the group's generation. */
typedef struct ws_usage {
    int32_t generation;
    bool read, written, read_by_product;
    int64_t periods[WS_PLANS]; /* that all their accesses share, or 0 */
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
    group->plans = (ws_plans){0};
    group->has_product = group->has_scatter = false;
    group->generation++;
}

void ws_group_free(ws_group *group)
{
    free(group->buffers);
    free(group->members.items);
}

double ws_plans_time(const ws_plans *plans, const ws_target *target, int *plan, ws_kernel *kernel)
{
    double best = INFINITY;
    for (int i = 0; i < WS_PLANS; i++) {
        ws_kernel shape = {0};
        double time = plans->alive[i] ? ws_cutting_time(&plans->cuttings[i], target, &shape) : INFINITY;
        if (time >= best) continue;
        best = time;
        if (plan) *plan = i;
        if (kernel) *kernel = shape;
    }
    return best;
}

ws_offer ws_offer_alone(const ws_group *group, int32_t step)
{
    const ws_step *first = &group->schedule->steps.items[step];
    ws_offer offer = {.member.step = step};
    for (int axis = 0, count = 0; axis < first->rank && count < WS_PLANS; axis++) {
        if (!ws_can_cut(group->schedule, first, axis)) continue;
        ws_cutting_add(&offer.plans.cuttings[count], group->schedule, group->target, first, axis);
        offer.member.cuts[count] = axis;
        offer.plans.alive[count++] = true;
    }
    return offer;
}

/* Adds the bytes that the step would find in cache. False if its tiles would depend on other tiles. */
static bool add_reuse(const ws_group *group, const ws_step *step, int plan, int axis, ws_cutting *cutting)
{
    WS_EACH_IN_MEMORY (access, step->accesses) {
        const usage *use = usage_of(group, access->buffer);
        if (!use->read && !use->written) continue;
        bool aligned = use->periods[plan] && use->periods[plan] == ws_access_period(step, access, axis);
        if (!aligned && (use->written || access->writes)) return false;
        if (!aligned) continue;
        double bytes = ws_access_bytes(group->schedule, step, access);
        double moved =
            bytes * (use->written ? 2 : 1); /* what is handed over in cache was also written there */
        cutting->reused += moved;
        if (ws_byte_cost(group->target, bytes) > WS_FAR_BYTE) cutting->reused_remote += moved;
    }
    return true;
}

static unsigned fusions_of_joining(const ws_group *group, const ws_step *step, int axis)
{
    unsigned fusions = step->reduced >> axis & 1 ? 1U << WS_FUSE_RUNNING_SUM : 0;
    if (ws_step_multiplies(step)) return fusions | 1U << WS_FUSE_CHAIN;
    if (!ws_step_overwrites(group->schedule, step) || !(group->has_product || group->has_scatter))
        return fusions | 1U << (group->has_product ? WS_FUSE_EPILOGUE : WS_FUSE_ROWS);
    WS_EACH (access, step->accesses)
        if (access->writes && usage_of(group, access->buffer)->read_by_product)
            fusions |= 1U << WS_FUSE_SHARED_SWEEP;
    return fusions | (unsigned)group->has_product << WS_FUSE_PANEL_UPDATE |
           (unsigned)group->has_scatter << WS_FUSE_EMBEDDING_ROWS;
}

/* Products of one shape, such as the gradients of one weight from several batches, are usually added up next.
 */
static bool is_sibling(const ws_group *group, const ws_step *step, int plan, int axis)
{
    const ws_member *last = &group->members.items[group->members.count - 1];
    const ws_step *other = &group->schedule->steps.items[last->step];
    if (step->kind != WS_STEP_PRODUCT || other->kind != step->kind) return false;
    const ws_access *result = &step->accesses.items[2], *twin = &other->accesses.items[2];
    int64_t period = ws_access_period(step, result, axis);
    return ws_access_elements(step, result) == ws_access_elements(other, twin) && period &&
           period == ws_access_period(other, twin, last->cuts[plan]);
}

/* A step that shares nothing with the group may still share its threads, if it is worth cutting. It must be
 * small, or one of a run of updates. */
static bool only_spares_a_barrier(const ws_group *group, const ws_step *step)
{
    const ws_target *target = group->target;
    if (target->threads == 1 || 2 * ws_step_cost(group->schedule, step) <= target->barrier_cost) return false;
    return ws_step_bytes(group->schedule, step) <= (double)target->cache_bytes ||
           (ws_step_overwrites(group->schedule, step) && !group->has_product && !group->has_scatter);
}

ws_offer ws_offer_joined(const ws_group *group, int32_t step)
{
    const ws_step *next = &group->schedule->steps.items[step];
    ws_offer offer = {.member.step = step};
    for (int i = 0; i < WS_PLANS; i++) {
        double best = INFINITY;
        for (int axis = 0; group->plans.alive[i] && axis < next->rank; axis++) {
            if (!ws_can_cut(group->schedule, next, axis)) continue;
            unsigned fusions = fusions_of_joining(group, next, axis);
            ws_cutting cutting = group->plans.cuttings[i];
            if (!add_reuse(group, next, i, axis, &cutting)) continue;
            if (cutting.reused == group->plans.cuttings[i].reused && !is_sibling(group, next, i, axis)) {
                if (!only_spares_a_barrier(group, next)) continue;
                fusions = (fusions & 1U << WS_FUSE_RUNNING_SUM) | 1U << WS_FUSE_SMALL_STEPS;
            }
            if (fusions & group->target->disabled) continue;
            ws_cutting_add(&cutting, group->schedule, group->target, next, axis);

            double time = ws_cutting_time(&cutting, group->target, &(ws_kernel){0});
            if (cutting.units == 1 || time >= best) continue;
            best = time;
            offer.plans.alive[i] = true;
            offer.plans.cuttings[i] = cutting;
            offer.member.cuts[i] = axis;
            offer.member.fusions[i] = fusions;
        }
    }
    return offer;
}

bool ws_group_admit(ws_group *group, const ws_offer *offer)
{
    const ws_step *step = &group->schedule->steps.items[offer->member.step];
    WS_EACH_IN_MEMORY (access, step->accesses) {
        usage *use = usage_of(group, access->buffer);
        for (int i = 0; i < WS_PLANS; i++) {
            int64_t period =
                offer->plans.alive[i] ? ws_access_period(step, access, offer->member.cuts[i]) : 0;
            use->periods[i] = (use->read || use->written) && use->periods[i] != period ? 0 : period;
        }
        *(access->writes ? &use->written : &use->read) = true;
        use->read_by_product |= !access->writes && ws_step_multiplies(step);
    }
    group->plans = offer->plans;
    group->has_product |= ws_step_multiplies(step);
    group->has_scatter |= step->kind == WS_STEP_SCATTER;
    return WS_PUSH(group->members, offer->member);
}

bool ws_plans_after(ws_group *group, const ws_offer *offer, ws_step *next, ws_plans *plans)
{
    const ws_step *step = &group->schedule->steps.items[offer->member.step];
    usage *saved = calloc(step->accesses.count + 1, sizeof *saved);
    if (!saved) return false;
    WS_EACH_IN_MEMORY (access, step->accesses)
        saved[access - step->accesses.items] = group->buffers[access->buffer];
    ws_group before = *group;
    bool admitted = ws_group_admit(group, offer);
    bool split = admitted && ws_group_reshapes(group, next);
    if (admitted) *plans = ws_offer_joined(group, (int32_t)(next - group->schedule->steps.items)).plans;
    if (split) ws_loop_tidy(next);
    before.members.items = group->members.items;
    before.members.capacity = group->members.capacity;
    *group = before;
    WS_EACH_IN_MEMORY (access, step->accesses)
        group->buffers[access->buffer] = saved[access - step->accesses.items];
    free(saved);
    return admitted;
}

bool ws_group_reshapes(const ws_group *group, ws_step *step)
{
    int plan = 0;
    if (step->kind != WS_STEP_LOOP || isinf(ws_plans_time(&group->plans, group->target, &plan, NULL)))
        return false;
    WS_EACH_IN_MEMORY (access, step->accesses) {
        const usage *use = usage_of(group, access->buffer);
        if (use->written && use->periods[plan] && ws_loop_split(step, access, use->periods[plan]))
            return true;
    }
    return false;
}

bool ws_group_precedes(const ws_group *group, const ws_step *step)
{
    WS_EACH_IN_MEMORY (access, step->accesses) {
        const usage *use = usage_of(group, access->buffer);
        if (use->written || (use->read && access->writes)) return true;
    }
    return false;
}
