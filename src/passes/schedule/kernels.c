/* Groups nests into kernels, in order. A nest joins the open group if that is no slower than running it
 * apart. A small nest that cannot join moves before the group, or waits to be taken again after it, rather
 * than ending it. */
#include <math.h>
#include <stdlib.h>

#include "passes/schedule/cost.h"
#include "passes/schedule/group.h"
#include "passes/schedule/loop.h"
#include "passes/schedule/passes.h"

enum {
    BARRIERS_TO_SHARE = 8,
    MOST_WAITS = 6,
    WAITING_CACHES = 8,
    NEGLIGIBLE = 64 /* times quicker than the group */
};

typedef struct {
    ws_schedule *schedule;
    ws_target target;
    ws_group open, waiting, empty;
    double open_cost, waiting_bytes;
    WS_ARRAY(int32_t) pending; /* the next nest is last */
    uint8_t *waits;            /* how often each nest has waited */
    WS_ARRAY(ws_nest) placed;
    bool last_is_small, check_waits, failed;
} former;

static void redirect_partial_sums(former *form, ws_nest *nest)
{
    nest->accumulates = true;
    WS_EACH (access, nest->accesses) {
        if (!access->writes || access->strides[nest->cut]) continue;
        ws_storage total = form->schedule->buffers.items[access->buffer];
        ws_storage partial = {.space = WS_IN_PARTIAL,
                              .dtype = total.dtype,
                              .elements = total.elements,
                              .total = access->buffer};
        if (!WS_PUSH(form->schedule->buffers, partial)) form->failed = true;
        access->buffer = (int32_t)form->schedule->buffers.count - 1;
    }
}

static void place(former *form, const ws_member *members, size_t count, int choice, ws_kernel kernel)
{
    const ws_nest *first = &form->schedule->nests.items[members->nest];
    const bool is_teamwork = ws_nest_is_teamwork(form->schedule, first);
    if (is_teamwork)
        kernel.parallel = form->target.threads > 1 &&
                          ws_nest_cost(form->schedule, first) > BARRIERS_TO_SHARE * form->target.barrier_cost;
    bool small = kernel.units == 1 && !is_teamwork && ws_enabled(&form->target, WS_FUSE_SMALL_STEPS) &&
                 !ws_nest_is_fence(form->schedule, first);
    bool shares = small && form->last_is_small;
    form->last_is_small = small;
    kernel.first_nest = (int32_t)form->placed.count;
    if (!shares && !WS_PUSH(form->schedule->kernels, kernel)) form->failed = true;
    if (form->failed) return;
    form->schedule->kernels.items[form->schedule->kernels.count - 1].nest_count += (int32_t)count;
    for (size_t i = 0; i < count; i++) {
        ws_nest *nest = &form->placed.items[form->placed.count++];
        *nest = form->schedule->nests.items[members[i].nest];
        if (shares) nest->fusions |= 1U << WS_FUSE_SMALL_STEPS;
        if (kernel.units == 1) continue;
        nest->cut = members[i].cuts[choice];
        nest->fusions |= members[i].fusions[choice];
        if (nest->reduced >> nest->cut & 1) redirect_partial_sums(form, nest);
    }
}

/* The nests that waited are taken again. */
static void close_group(former *form)
{
    int choice = 0;
    ws_kernel kernel = {.units = 1, .tile = 1};
    ws_best_time(&form->open.choices, &form->target, &choice, &kernel);

    place(form, form->open.members.items, form->open.members.count, choice, kernel);
    for (size_t i = form->waiting.members.count; i-- > 0;)
        form->pending.items[form->pending.count++] = form->waiting.members.items[i].nest;
    ws_group_empty(&form->open);
    ws_group_empty(&form->waiting);
    form->open_cost = form->waiting_bytes = 0;
    form->check_waits = false;
}

static int32_t next_nest(const former *form)
{
    return form->pending.items[form->pending.count - 1];
}

static double time_of(const former *form, const ws_choices *choices)
{
    return ws_best_time(choices, &form->target, NULL, NULL);
}

static void admit(former *form, ws_group *group, ws_offer offer)
{
    if (!ws_group_admit(group, &offer)) form->failed = true;
}

static bool must_wait(const former *form, const ws_nest *nest)
{
    return ws_group_precedes(&form->waiting, nest) ||
           (form->check_waits && ws_nest_overwrites(form->schedule, nest));
}

/* The least time for a group that admits the offer, and for the next nest, in that group or apart. */
static double time_with_next(former *form, ws_group *group, const ws_offer *offer, bool may_follow)
{
    ws_choices together = {0}, alone = ws_offer_alone(group, next_nest(form)).choices;
    if (may_follow &&
        !ws_choices_after(group, offer, &form->schedule->nests.items[next_nest(form)], &together))
        form->failed = true;
    return fmin(time_of(form, &together), time_of(form, &offer->choices) + time_of(form, &alone));
}

/* Looks one nest ahead: two products may pay for sharing a kernel only once the update that follows has
 * joined too, and a nest may have more to hand to the next than to take from the group. */
static bool pays_to_join(former *form, const ws_offer *joined, const ws_offer *alone, double allowance)
{
    double before = time_of(form, &form->open.choices) + allowance, after = time_of(form, &joined->choices);
    if (isinf(after)) return false;
    const ws_nest *next = form->pending.count ? &form->schedule->nests.items[next_nest(form)] : NULL;
    double apart = next && !ws_nest_is_fence(form->schedule, next)
                       ? time_with_next(form, &form->empty, alone, true)
                       : INFINITY;
    if (isinf(apart)) return after <= before + time_of(form, &alone->choices);
    return time_with_next(form, &form->open, joined, !must_wait(form, next)) <= before + apart;
}

/* Waiting keeps a nest's operands alive and lets them cool, which matters little if they are small. */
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
    int32_t number = alone->member.nest;
    ws_nest *nest = &form->schedule->nests.items[number];
    bool split = ws_group_reshapes(&form->open, nest);
    ws_offer joined = ws_offer_joined(&form->open, number),
             apart = split ? ws_offer_alone(&form->open, number) : *alone;
    bool pays = pays_to_join(form, &joined, &apart, allowance);
    if (pays)
        admit(form, &form->open, joined);
    else if (split)
        ws_loop_tidy(nest);
    return pays;
}

/* Returns false if the nest must end the open group. One that costs next to nothing gets out of the way or
 * else joins at a small loss, so that the nests that need it can join too. */
static bool fit_around_group(former *form, const ws_offer *alone)
{
    int32_t number = alone->member.nest;
    const ws_nest *nest = &form->schedule->nests.items[number];
    double cost = ws_nest_cost(form->schedule, nest), bytes = ws_nest_bytes(form->schedule, nest);
    double slack = time_of(form, &form->open.choices) / NEGLIGIBLE;
    bool waits = must_wait(form, nest), is_free = !waits && !ws_group_precedes(&form->open, nest),
         negligible = cost < slack;
    if (!waits && !(is_free && negligible) && join(form, alone, negligible ? slack / 4 : 1)) {
        form->open_cost += cost;
    } else if (is_free && (negligible || cost < form->target.barrier_cost)) {
        place(form, &alone->member, 1, 0, (ws_kernel){.units = 1, .tile = 1});
    } else if (may_wait(form, number, cost, bytes)) {
        admit(form, &form->waiting, *alone);
        form->waits[number]++;
        form->check_waits |= nest->kind == WS_NEST_CHECK;
        form->waiting_bytes += bytes;
    } else {
        return false;
    }
    return true;
}

static void take_nest(former *form)
{
    int32_t number = form->pending.items[--form->pending.count];
    const ws_nest *nest = &form->schedule->nests.items[number];
    ws_offer alone = ws_offer_alone(&form->open, number);
    bool is_fence = ws_nest_is_fence(form->schedule, nest);
    if (!form->open.members.count) {
        admit(form, &form->open, alone);
        form->open_cost = ws_nest_cost(form->schedule, nest);
        bool tiny = 2 * form->open_cost < form->target.barrier_cost; /* not worth tiling others for */
        if (!form->failed && (is_fence || tiny || !alone.choices.alive[0])) close_group(form);
    } else if ((is_fence && nest->kind != WS_NEST_CHECK) || !fit_around_group(form, &alone)) {
        form->pending.count++;
        close_group(form);
    }
}

/* Waking other threads costs more than a small program takes. */
static int threads_from(const ws_schedule *schedule, const ws_target *target, size_t first)
{
    return ws_cost_from(schedule, first) < ws_cost_of_waking(target) ? 1 : target->threads;
}

/* If a delegate works in the background, as an all-reduce does: the nest after the last delegate. Else 0.
 * What follows must round alike on ranks whose batches differ, so only its own work says how many threads it
 * gets. */
static size_t start_of_shared_update(const ws_schedule *schedule)
{
    size_t start = 0;
    bool in_background = false;
    WS_EACH (nest, schedule->nests) {
        if (nest->kind != WS_NEST_DELEGATE) continue;
        in_background |= !ws_attrs(&schedule->graph, nest->node)[1];
        start = (size_t)(nest - schedule->nests.items) + 1;
    }
    return in_background ? start : 0;
}

bool ws_form_kernels(ws_schedule *schedule, const ws_target *target)
{
    size_t count = schedule->nests.count;
    former form = {.schedule = schedule, .target = *target, .waits = calloc(count + 1, sizeof(uint8_t))};
    form.failed = !ws_group_start(&form.open, schedule, &form.target) ||
                  !ws_group_start(&form.waiting, schedule, &form.target) ||
                  !ws_group_start(&form.empty, schedule, &form.target) || !WS_RESERVE(form.placed, count) ||
                  !WS_RESERVE(form.pending, count) || !form.waits;
    const size_t update = start_of_shared_update(schedule);
    form.target.threads = threads_from(schedule, target, 0);

    for (size_t at = count; at-- > 0 && !form.failed;)
        form.pending.items[form.pending.count++] = (int32_t)at;
    while (!form.failed && (form.pending.count || form.open.members.count)) {
        (form.pending.count ? take_nest : close_group)(&form);
        if (update && form.placed.count == update && !form.open.members.count)
            form.target.threads = threads_from(schedule, target, update);
    }
    for (size_t at = 0; at < count && !form.failed; at++)
        schedule->nests.items[at] = form.placed.items[at];
    ws_group_free(&form.open);
    ws_group_free(&form.waiting);
    ws_group_free(&form.empty);
    free(form.placed.items);
    free(form.pending.items);
    free(form.waits);
    return !form.failed;
}
