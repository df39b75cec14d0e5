/* Groups steps into kernels, in order. A step joins the open group if that is no slower than running it
 * apart. A small step that cannot join moves before the group, or waits to be taken again after it, rather
 * than ending it. */
#include <math.h>
#include <stdlib.h>

#include "passes/schedule/cost.h"
#include "passes/schedule/group.h"
#include "passes/schedule/loop.h"
#include "passes/schedule/passes.h"

enum {
    BARRIERS_TO_WAKE = 88,
    MOST_WAITS = 6,
    WAITING_CACHES = 8,
    NEGLIGIBLE = 64 /* times quicker than the group */
};

typedef struct {
    ws_schedule *schedule;
    ws_target target;
    ws_group open, waiting, empty;
    double open_cost, waiting_bytes;
    WS_ARRAY(int32_t) pending; /* the next step is last */
    uint8_t *waits;            /* how often each step has waited */
    WS_ARRAY(ws_step) placed;
    bool last_is_small, check_waits, failed;
} former;

static void redirect_partial_sums(former *form, ws_step *step)
{
    step->accumulates = true;
    WS_EACH (access, step->accesses) {
        if (!access->writes || access->strides[step->cut]) continue;
        ws_storage total = form->schedule->buffers.items[access->buffer];
        ws_storage partial = {.space = WS_IN_PARTIAL,
                              .dtype = total.dtype,
                              .elements = total.elements,
                              .total = access->buffer};
        if (!WS_PUSH(form->schedule->buffers, partial)) form->failed = true;
        access->buffer = (int32_t)form->schedule->buffers.count - 1;
    }
}

static void place(former *form, const ws_member *members, size_t count, int plan, ws_kernel kernel)
{
    bool small = kernel.units == 1 && ws_enabled(&form->target, WS_FUSE_SMALL_STEPS) &&
                 !ws_step_is_fence(form->schedule, &form->schedule->steps.items[members->step]);
    bool shares = small && form->last_is_small;
    form->last_is_small = small;
    kernel.first_step = (int32_t)form->placed.count;
    if (!shares && !WS_PUSH(form->schedule->kernels, kernel)) form->failed = true;
    if (form->failed) return;
    form->schedule->kernels.items[form->schedule->kernels.count - 1].step_count += (int32_t)count;
    for (size_t i = 0; i < count; i++) {
        ws_step *step = &form->placed.items[form->placed.count++];
        *step = form->schedule->steps.items[members[i].step];
        if (shares) step->fusions |= 1U << WS_FUSE_SMALL_STEPS;
        if (kernel.units == 1) continue;
        step->cut = members[i].cuts[plan];
        step->fusions |= members[i].fusions[plan];
        if (step->reduced >> step->cut & 1) redirect_partial_sums(form, step);
    }
}

/* The steps that waited are taken again. */
static void close_group(former *form)
{
    int plan = 0;
    ws_kernel kernel = {.units = 1, .tile = 1};
    ws_plans_time(&form->open.plans, &form->target, &plan, &kernel);

    place(form, form->open.members.items, form->open.members.count, plan, kernel);
    for (size_t i = form->waiting.members.count; i-- > 0;)
        form->pending.items[form->pending.count++] = form->waiting.members.items[i].step;
    ws_group_empty(&form->open);
    ws_group_empty(&form->waiting);
    form->open_cost = form->waiting_bytes = 0;
    form->check_waits = false;
}

static int32_t next_step(const former *form)
{
    return form->pending.items[form->pending.count - 1];
}

static double time_of(const former *form, const ws_plans *plans)
{
    return ws_plans_time(plans, &form->target, NULL, NULL);
}

static void admit(former *form, ws_group *group, ws_offer offer)
{
    if (!ws_group_admit(group, &offer)) form->failed = true;
}

static bool must_wait(const former *form, const ws_step *step)
{
    return ws_group_precedes(&form->waiting, step) ||
           (form->check_waits && ws_step_overwrites(form->schedule, step));
}

/* The least time for a group that admits the offer, and for the next step, in that group or apart. */
static double time_with_next(former *form, ws_group *group, const ws_offer *offer, bool may_follow)
{
    ws_plans together = {0}, alone = ws_offer_alone(group, next_step(form)).plans;
    if (may_follow && !ws_plans_after(group, offer, &form->schedule->steps.items[next_step(form)], &together))
        form->failed = true;
    return fmin(time_of(form, &together), time_of(form, &offer->plans) + time_of(form, &alone));
}

/* Looks one step ahead: two products may pay for sharing a kernel only once the update that follows has
 * joined too, and a step may have more to hand to the next than to take from the group. */
static bool pays_to_join(former *form, const ws_offer *joined, const ws_offer *alone, double allowance)
{
    double before = time_of(form, &form->open.plans) + allowance, after = time_of(form, &joined->plans);
    if (isinf(after)) return false;
    const ws_step *next = form->pending.count ? &form->schedule->steps.items[next_step(form)] : NULL;
    double apart = next && !ws_step_is_fence(form->schedule, next)
                       ? time_with_next(form, &form->empty, alone, true)
                       : INFINITY;
    if (isinf(apart)) return after <= before + time_of(form, &alone->plans);
    return time_with_next(form, &form->open, joined, !must_wait(form, next)) <= before + apart;
}

/* Waiting keeps a step's operands alive and lets them cool, which matters little if they are small. */
static bool may_wait(const former *form, int32_t number, double cost, double bytes)
{
    double cache = (double)form->target.cache_bytes;
    if (form->waits[number] == MOST_WAITS) return false;
    return cost < form->target.barrier_cost ||
           (form->target.threads > 1 && cost < form->open_cost && bytes <= cache &&
            form->waiting_bytes <= WAITING_CACHES * cache);
}

static bool join(former *form, const ws_offer *alone, double allowance)
{
    int32_t number = alone->member.step;
    ws_step *step = &form->schedule->steps.items[number];
    bool split = ws_group_reshapes(&form->open, step);
    ws_offer joined = ws_offer_joined(&form->open, number),
             apart = split ? ws_offer_alone(&form->open, number) : *alone;
    bool pays = pays_to_join(form, &joined, &apart, allowance);
    if (pays)
        admit(form, &form->open, joined);
    else if (split)
        ws_loop_tidy(step);
    return pays;
}

/* Returns false if the step must end the open group. One that costs next to nothing gets out of the way or
 * else joins at a small loss, so that the steps that need it can join too. */
static bool fit_around_group(former *form, const ws_offer *alone)
{
    int32_t number = alone->member.step;
    const ws_step *step = &form->schedule->steps.items[number];
    double cost = ws_step_cost(form->schedule, step), bytes = ws_step_bytes(form->schedule, step);
    double slack = time_of(form, &form->open.plans) / NEGLIGIBLE;
    bool waits = must_wait(form, step), is_free = !waits && !ws_group_precedes(&form->open, step),
         negligible = cost < slack;
    if (!waits && !(is_free && negligible) && join(form, alone, negligible ? slack / 4 : 1)) {
        form->open_cost += cost;
    } else if (is_free && (negligible || cost < form->target.barrier_cost)) {
        place(form, &alone->member, 1, 0, (ws_kernel){.units = 1, .tile = 1});
    } else if (may_wait(form, number, cost, bytes)) {
        admit(form, &form->waiting, *alone);
        form->waits[number]++;
        form->check_waits |= step->kind == WS_STEP_CHECK;
        form->waiting_bytes += bytes;
    } else {
        return false;
    }
    return true;
}

static void take_step(former *form)
{
    int32_t number = form->pending.items[--form->pending.count];
    const ws_step *step = &form->schedule->steps.items[number];
    ws_offer alone = ws_offer_alone(&form->open, number);
    bool is_fence = ws_step_is_fence(form->schedule, step);
    if (!form->open.members.count) {
        admit(form, &form->open, alone);
        form->open_cost = ws_step_cost(form->schedule, step);
        bool tiny = 2 * form->open_cost < form->target.barrier_cost; /* its cuts must not bind what follows */
        if (!form->failed && (is_fence || tiny || !alone.plans.alive[0])) close_group(form);
    } else if ((is_fence && step->kind != WS_STEP_CHECK) || !fit_around_group(form, &alone)) {
        form->pending.count++;
        close_group(form);
    }
}

bool ws_form_kernels(ws_schedule *schedule, const ws_target *target)
{
    size_t count = schedule->steps.count;
    former form = {.schedule = schedule, .target = *target, .waits = calloc(count + 1, sizeof(uint8_t))};
    form.failed = !ws_group_start(&form.open, schedule, &form.target) ||
                  !ws_group_start(&form.waiting, schedule, &form.target) ||
                  !ws_group_start(&form.empty, schedule, &form.target) || !WS_RESERVE(form.placed, count) ||
                  !WS_RESERVE(form.pending, count) || !form.waits;
    /* Waking other threads costs more than a small program takes. */
    double work = 0;
    WS_EACH (step, schedule->steps)
        work += step->kind == WS_STEP_DELEGATE ? 0 : ws_step_cost(schedule, step);
    if (work < BARRIERS_TO_WAKE * target->barrier_cost) form.target.threads = 1;

    for (size_t at = count; at-- > 0 && !form.failed;)
        form.pending.items[form.pending.count++] = (int32_t)at;
    while (!form.failed && (form.pending.count || form.open.members.count))
        (form.pending.count ? take_step : close_group)(&form);
    for (size_t at = 0; at < count && !form.failed; at++)
        schedule->steps.items[at] = form.placed.items[at];
    ws_group_free(&form.open);
    ws_group_free(&form.waiting);
    ws_group_free(&form.empty);
    free(form.placed.items);
    free(form.pending.items);
    free(form.waits);
    return !form.failed;
}
