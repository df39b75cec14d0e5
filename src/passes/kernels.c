/* Groups steps into kernels. A group keeps a few plans alive, one for each way to cut its first step. A step
 * joins if some plan can cut it so that tiles stay independent, and that is no slower than running it apart.
 * A small step that cannot join moves before the group, or waits until after it, rather than ending it. */
#include <math.h>
#include <stdlib.h>

#include "passes/cost.h"
#include "passes/cut.h"
#include "passes/passes.h"

enum { PLANS = 4, BARRIERS_TO_WAKE = 40 };

/* What the open group, and the steps waiting behind it, do with a buffer. Stale unless `group` is the open
 * one. */
typedef struct {
    int32_t group;
    bool read, written, read_by_product, waiting_read, waiting_write;
    int64_t periods[PLANS]; /* that all the group's accesses share, or 0 */
} usage;

typedef struct {
    int32_t step;
    int cuts[PLANS];
} member;

typedef struct {
    bool alive[PLANS];
    ws_cutting cuttings[PLANS];
} plans;

typedef struct {
    ws_schedule *schedule;
    ws_target target;
    usage *buffers;
    int32_t group;
    plans open;
    bool has_product, has_scatter;
    WS_ARRAY(member) members;
    WS_ARRAY(int32_t) waiting;
    WS_ARRAY(ws_step) placed;
    bool failed;
} grouper;

static usage *usage_of(const grouper *group, int32_t buffer)
{
    usage *use = &group->buffers[buffer];
    if (use->group != group->group) *use = (usage){.group = group->group};
    return use;
}

/* Placing. */

static void redirect_partial_sums(grouper *group, ws_step *step)
{
    step->accumulates = true;
    WS_EACH (access, step->accesses) {
        if (!access->writes || access->strides[step->cut]) continue;
        ws_storage total = group->schedule->buffers.items[access->buffer];
        ws_storage partial = {.space = WS_IN_PARTIAL,
                              .dtype = total.dtype,
                              .elements = total.elements,
                              .total = access->buffer};
        if (!WS_PUSH(group->schedule->buffers, partial)) group->failed = true;
        access->buffer = (int32_t)group->schedule->buffers.count - 1;
    }
}

static void place(grouper *group, const member *members, size_t count, int plan, ws_kernel kernel)
{
    kernel.first_step = (int32_t)group->placed.count;
    kernel.step_count = (int32_t)count;
    if (!WS_PUSH(group->schedule->kernels, kernel)) group->failed = true;
    for (size_t i = 0; i < count; i++) {
        ws_step *step = &group->placed.items[group->placed.count++];
        *step = group->schedule->steps.items[members[i].step];
        step->cut = kernel.units > 1 ? members[i].cuts[plan] : WS_NONE;
        if (step->cut == WS_NONE) step->fusions &= (1U << WS_FUSE_ROWS) - 1;
        if (step->cut != WS_NONE && step->reduced >> step->cut & 1) redirect_partial_sums(group, step);
    }
}

static void place_whole(grouper *group, int32_t step)
{
    place(group, &(member){.step = step}, 1, 0, (ws_kernel){.units = 1, .tile = 1});
}

/* Returns the best plan's time, or infinity if none is alive. */
static double best_plan(const grouper *group, const plans *choices, int *plan, ws_kernel *kernel)
{
    double best = INFINITY;
    for (int i = 0; i < PLANS; i++) {
        ws_kernel shape = {0};
        double time =
            choices->alive[i] ? ws_cutting_time(&choices->cuttings[i], &group->target, &shape) : INFINITY;
        if (time >= best) continue;
        best = time;
        if (plan) *plan = i;
        if (kernel) *kernel = shape;
    }
    return best;
}

static void close_group(grouper *group)
{
    int plan = 0;
    ws_kernel kernel = {.units = 1, .tile = 1};
    best_plan(group, &group->open, &plan, &kernel);
    if (group->members.count) place(group, group->members.items, group->members.count, plan, kernel);
    WS_EACH (step, group->waiting)
        place_whole(group, *step);
    group->members.count = group->waiting.count = 0;
    group->open = (plans){0};
    group->has_product = group->has_scatter = false;
    group->group++;
}

/* Joining. */

static void admit(grouper *group, const member *newcomer, const plans *choices)
{
    const ws_step *step = &group->schedule->steps.items[newcomer->step];
    WS_EACH (access, step->accesses) {
        if (access->buffer == WS_NONE) continue;
        usage *use = usage_of(group, access->buffer);
        for (int i = 0; i < PLANS; i++) {
            int64_t period = choices->alive[i] ? ws_access_period(step, access, newcomer->cuts[i]) : 0;
            use->periods[i] = (use->read || use->written) && use->periods[i] != period ? 0 : period;
        }
        *(access->writes ? &use->written : &use->read) = true;
        use->read_by_product |= !access->writes && ws_step_multiplies(step);
    }
    group->open = *choices;
    group->has_product |= ws_step_multiplies(step);
    group->has_scatter |= step->kind == WS_STEP_SCATTER;
    if (!WS_PUSH(group->members, *newcomer)) group->failed = true;
}

/* The plans of a group that the step would start: its outermost axes. */
static plans plans_alone(const grouper *group, member *first)
{
    const ws_step *step = &group->schedule->steps.items[first->step];
    plans choices = {0};
    int count = 0;
    for (int axis = 0; axis < step->rank && count < PLANS; axis++) {
        if (!ws_can_cut(group->schedule, step, axis)) continue;
        ws_cutting_add(&choices.cuttings[count], group->schedule, step, axis);
        first->cuts[count] = axis;
        choices.alive[count++] = true;
    }
    return choices;
}

/* The bytes that the step would find in cache, or -1 if its tiles would depend on other tiles. */
static double bytes_reused(const grouper *group, const ws_step *step, int plan, int axis)
{
    double reused = 0;
    WS_EACH (access, step->accesses) {
        if (access->buffer == WS_NONE) continue;
        const usage *use = usage_of(group, access->buffer);
        if (!use->read && !use->written) continue;
        bool aligned = use->periods[plan] && use->periods[plan] == ws_access_period(step, access, axis);
        if (!aligned && (use->written || access->writes)) return -1;
        /* What is handed over in cache was also written there. */
        if (aligned) reused += ws_access_bytes(group->schedule, step, access) * (use->written ? 2 : 1);
    }
    return reused;
}

static unsigned fusions_of_joining(const grouper *group, const ws_step *step, int axis)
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

static plans plans_joined(const grouper *group, member *newcomer)
{
    const ws_step *step = &group->schedule->steps.items[newcomer->step];
    plans choices = {0};
    for (int i = 0; i < PLANS; i++) {
        double best = INFINITY;
        for (int axis = 0; group->open.alive[i] && axis < step->rank; axis++) {
            if (!ws_can_cut(group->schedule, step, axis) ||
                fusions_of_joining(group, step, axis) & group->target.disabled)
                continue;
            double reused = bytes_reused(group, step, i, axis);
            if (reused <= 0) continue;
            ws_cutting cutting = group->open.cuttings[i];
            ws_cutting_add(&cutting, group->schedule, step, axis);
            cutting.reused += reused;
            double time = ws_cutting_time(&cutting, &group->target, &(ws_kernel){0});
            if (cutting.units == 1 || time >= best) continue;
            best = time;
            choices.alive[i] = true;
            choices.cuttings[i] = cutting;
            newcomer->cuts[i] = axis;
        }
    }
    return choices;
}

static bool conflicts(const grouper *group, const ws_step *step, bool with_waiting)
{
    WS_EACH (access, step->accesses) {
        if (access->buffer == WS_NONE) continue;
        const usage *use = usage_of(group, access->buffer);
        bool read = with_waiting ? use->waiting_read : use->read,
             written = with_waiting ? use->waiting_write : use->written;
        if (written || (read && access->writes)) return true;
    }
    return false;
}

static void postpone(grouper *group, int32_t number)
{
    WS_EACH (access, group->schedule->steps.items[number].accesses) {
        if (access->buffer == WS_NONE) continue;
        usage *use = usage_of(group, access->buffer);
        *(access->writes ? &use->waiting_write : &use->waiting_read) = true;
    }
    if (!WS_PUSH(group->waiting, number)) group->failed = true;
}

static bool try_joining(grouper *group, int32_t number, double time_alone)
{
    member newcomer = {.step = number};
    plans choices = plans_joined(group, &newcomer);
    int plan = 0;
    double time = best_plan(group, &choices, &plan, NULL);
    if (isinf(time) || time > best_plan(group, &group->open, NULL, NULL) + time_alone + 1) return false;
    ws_step *step = &group->schedule->steps.items[number];
    step->fusions |= fusions_of_joining(group, step, newcomer.cuts[plan]);
    admit(group, &newcomer, &choices);
    return true;
}

static void take_step(grouper *group, int32_t number)
{
    const ws_step *step = &group->schedule->steps.items[number];
    member first = {.step = number};
    plans alone = plans_alone(group, &first);
    bool is_fence = ws_step_is_fence(group->schedule, step), waits = conflicts(group, step, true);
    if (group->members.count && !is_fence) {
        if (!waits && try_joining(group, number, best_plan(group, &alone, NULL, NULL))) return;
        if (ws_step_cost(group->schedule, step) < group->target.barrier_cost) {
            if (waits || conflicts(group, step, false))
                postpone(group, number);
            else
                place_whole(group, number);
            return;
        }
    }
    close_group(group);
    admit(group, &first, &alone);
    if (is_fence || !alone.alive[0]) close_group(group);
}

bool ws_form_kernels(ws_schedule *schedule, const ws_target *target)
{
    size_t count = schedule->steps.count;
    grouper group = {.schedule = schedule,
                     .target = *target,
                     .buffers = calloc(schedule->buffers.count + 1, sizeof(usage))};
    if (!group.buffers || !WS_RESERVE(group.placed, count)) {
        free(group.buffers);
        return false;
    }
    /* Waking other threads costs more than a small program takes. */
    double work = 0;
    WS_EACH (step, schedule->steps)
        work += step->kind == WS_STEP_DELEGATE ? 0 : ws_step_cost(schedule, step);
    if (work < BARRIERS_TO_WAKE * target->barrier_cost) group.target.threads = 1;

    for (size_t at = 0; at < count && !group.failed; at++)
        take_step(&group, (int32_t)at);
    if (!group.failed) close_group(&group);
    for (size_t at = 0; at < count && !group.failed; at++)
        schedule->steps.items[at] = group.placed.items[at];
    free(group.buffers);
    free(group.members.items);
    free(group.waiting.items);
    free(group.placed.items);
    return !group.failed;
}
