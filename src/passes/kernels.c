/* Groups steps into kernels, in order. A step joins the open group if that is no slower than running it
 * apart. A small step that cannot join moves before the group, or waits until after it, rather than ending
 * it. */
#include <math.h>
#include <stdlib.h>

#include "passes/cost.h"
#include "passes/group.h"
#include "passes/passes.h"

enum { BARRIERS_TO_WAKE = 64, MOST_REPLAYED = 4 };

typedef struct {
    ws_schedule *schedule;
    ws_target target;
    ws_group open, waiting, trial;
    WS_ARRAY(ws_step) placed;
    bool last_is_small, failed;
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

static void place_whole(former *form, const ws_member *member)
{
    place(form, member, 1, 0, (ws_kernel){.units = 1, .tile = 1});
}

static void close_group(former *form)
{
    int plan = 0;
    ws_kernel kernel = {.units = 1, .tile = 1};
    ws_plans_time(&form->open.plans, &form->target, &plan, &kernel);
    if (form->open.members.count)
        place(form, form->open.members.items, form->open.members.count, plan, kernel);
    WS_EACH (member, form->waiting.members)
        place_whole(form, member);
    ws_group_empty(&form->open);
    ws_group_empty(&form->waiting);
}

static double time_of(const former *form, const ws_plans *plans)
{
    return ws_plans_time(plans, &form->target, NULL, NULL);
}

static void admit(former *form, ws_group *group, ws_offer offer)
{
    if (!ws_group_admit(group, &offer)) form->failed = true;
}

/* The time of a group in which a step is admitted as `offer` says, and the step after it follows. */
static double time_with_next(former *form, const ws_offer *offer, bool after_members)
{
    ws_group_empty(&form->trial);
    WS_EACH (member, form->open.members)
        if (after_members) admit(form, &form->trial, (ws_offer){*member, form->open.plans});
    admit(form, &form->trial, *offer);
    ws_offer next = ws_offer_joined(&form->trial, offer->member.step + 1);
    return time_of(form, &next.plans);
}

/* Two products may pay for sharing a kernel only once the update that follows them has joined it too. */
static bool pays_to_join(former *form, const ws_offer *joined, const ws_offer *alone)
{
    double before = time_of(form, &form->open.plans), after = time_of(form, &joined->plans);
    if (isinf(after)) return false;
    if (after <= before + time_of(form, &alone->plans) + 1) return true;
    size_t next = (size_t)joined->member.step + 1;
    if (form->open.members.count > MOST_REPLAYED || next == form->schedule->steps.count ||
        !ws_step_overwrites(form->schedule, &form->schedule->steps.items[next]))
        return false;
    double apart = time_with_next(form, alone, false);
    return !isinf(apart) && time_with_next(form, joined, true) < before + apart;
}

static void take_step(former *form, int32_t number)
{
    const ws_step *step = &form->schedule->steps.items[number];
    ws_offer alone = ws_offer_alone(&form->open, number);
    bool is_fence = ws_step_is_fence(form->schedule, step);
    if (form->open.members.count && !is_fence) {
        bool waits = ws_group_precedes(&form->waiting, step);
        ws_offer joined = waits ? (ws_offer){0} : ws_offer_joined(&form->open, number);
        if (pays_to_join(form, &joined, &alone)) {
            admit(form, &form->open, joined);
            return;
        }
        if (ws_step_cost(form->schedule, step) < form->target.barrier_cost) {
            if (waits || ws_group_precedes(&form->open, step))
                admit(form, &form->waiting, alone);
            else
                place_whole(form, &alone.member);
            return;
        }
    }
    close_group(form);
    admit(form, &form->open, alone);
    if (is_fence || !alone.plans.alive[0]) close_group(form);
}

bool ws_form_kernels(ws_schedule *schedule, const ws_target *target)
{
    size_t count = schedule->steps.count;
    former form = {.schedule = schedule, .target = *target};
    form.failed = !ws_group_start(&form.open, schedule, &form.target) ||
                  !ws_group_start(&form.waiting, schedule, &form.target) ||
                  !ws_group_start(&form.trial, schedule, &form.target) || !WS_RESERVE(form.placed, count);
    /* Waking other threads costs more than a small program takes. */
    double work = 0;
    WS_EACH (step, schedule->steps)
        work += step->kind == WS_STEP_DELEGATE ? 0 : ws_step_cost(schedule, step);
    if (work < BARRIERS_TO_WAKE * target->barrier_cost) form.target.threads = 1;

    for (size_t at = 0; at < count && !form.failed; at++)
        take_step(&form, (int32_t)at);
    if (!form.failed) close_group(&form);
    for (size_t at = 0; at < count && !form.failed; at++)
        schedule->steps.items[at] = form.placed.items[at];
    ws_group_free(&form.open);
    ws_group_free(&form.waiting);
    ws_group_free(&form.trial);
    free(form.placed.items);
    return !form.failed;
}
