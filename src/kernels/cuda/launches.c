/* Groups nests into jobs and launches, in order. A nest joins the end of the jobs that it depends on if it
 * can, and otherwise is a job of its own in a later launch. Only the latest series of kernels takes new
 * nests, and a large nest, whose results would take memory early, goes only into the last of those. */
#include <stdlib.h>

#include "kernels/cuda/walk.h"

enum {
    MOST_JOBS = 256,
    MOST_CHAINED = 48,
    MOST_JOINED = 4,      /* jobs that one nest may follow */
    MOST_DELAYED = 2,     /* nests that a chain may put in series though they could run at once */
    MOST_SEARCHED = 1024, /* earlier uses of a buffer */
    LEAST_BLOCK_POINTS = 1024,
    MOST_BLOCK_POINTS = 8192, /* unless there are ENOUGH_BLOCKS to fill the GPU anyway */
    ENOUGH_BLOCKS = 128,
    LARGEST_HOISTED = 1 << 18, /* points */
};

typedef struct {
    int32_t nest, next; /* the use before it in the same list, or WS_NONE */
    int64_t low, high;  /* elements; WS_NONE for both if it may touch any */
    int64_t period;     /* along its nest's first kept axis, or 0 */
} use;

typedef struct {
    int32_t latest[2], launch[2]; /* of the reads, and of the writes */
} history;

/* A job while it grows. Its nests are cut into `units` equal parts that do not depend on each other. */
typedef struct {
    int32_t joined; /* the chain that took it over, or itself */
    int32_t nest_count;
    int64_t units;
    int64_t most_points, fewest_columns; /* typically */
} chain;

typedef struct {
    int32_t nest, launch, chain, depth;
} member;

typedef struct {
    ws_cuda_schedule *cuda;
    history *buffers;
    WS_ARRAY(use) uses;
    chain *chains; /* by the nest that began each */
    member *members;
    int32_t first, last; /* the latest series of kernels' launches, or WS_NONE */
    int32_t floor;       /* nothing goes into a launch before this */
    bool unread_checks, failed;
} former;

/* What a nest depends on. */
typedef struct {
    int32_t launch; /* the latest, or WS_NONE */
    int32_t chains[MOST_JOINED], count, depth;
    bool aligned; /* each unit needs only the same unit of those chains */
    bool tangled; /* there are too many to follow */
} needs;

static int32_t root_of(const former *form, int32_t number)
{
    while (form->chains[number].joined != number)
        number = form->chains[number].joined;
    return number;
}

static use use_of(const former *form, int32_t number, const ws_access *access)
{
    const ws_nest *nest = &form->cuda->schedule.nests.items[number];
    use made = {number, WS_NONE, WS_NONE, WS_NONE, 0};
    if (nest->kind == WS_NEST_LIBRARY || nest->kind == WS_NEST_DELEGATE) return made;
    ws_access_range(nest, access, &made.low, &made.high);
    ws_cuda_walk walk = ws_cuda_walk_of(form->cuda, nest);
    if (walk.kept.count) made.period = ws_access_period(nest, access, walk.kept.axes[0]);
    return made;
}

static bool is_before(const use *first, const use *second)
{
    return first->high != WS_NONE && second->low != WS_NONE && ws_is_surely_below(first->high, second->low);
}

static void note_need(const former *form, needs *found, const use *earlier, const use *own)
{
    const member *other = &form->members[earlier->nest];
    if (other->launch < found->launch) return;
    if (other->launch > found->launch) *found = (needs){.launch = other->launch, .aligned = true};
    found->aligned &= own->period && own->period == earlier->period;
    if (other->depth > found->depth) found->depth = other->depth;
    int32_t root = root_of(form, other->chain), at = 0;
    while (at < found->count && found->chains[at] != root)
        at++;
    if (at == MOST_JOINED)
        found->tangled = true;
    else if (at == found->count)
        found->chains[found->count++] = root;
}

static needs needs_of(const former *form, int32_t number)
{
    needs found = {.launch = WS_NONE, .aligned = true};
    if (!form->uses.items) return found;
    WS_EACH_IN_MEMORY (access, form->cuda->schedule.nests.items[number].accesses) {
        const history *buffer = &form->buffers[access->buffer];
        use own = use_of(form, number, access);
        for (int writes = !access->writes; writes < 2; writes++) {
            int32_t at = buffer->launch[writes] < form->first ? WS_NONE : buffer->latest[writes];
            for (int searched = 0; at != WS_NONE && searched < MOST_SEARCHED; searched++) {
                const use *earlier = &form->uses.items[at];
                if (!is_before(earlier, &own) && !is_before(&own, earlier))
                    note_need(form, &found, earlier, &own);
                at = earlier->next;
            }
            if (at != WS_NONE && buffer->launch[writes] >= found.launch)
                found = (needs){.launch = buffer->launch[writes], .tangled = true};
        }
    }
    return found;
}

static void record(former *form, int32_t number)
{
    WS_EACH_IN_MEMORY (access, form->cuda->schedule.nests.items[number].accesses) {
        history *buffer = &form->buffers[access->buffer];
        int32_t *launch = &buffer->launch[access->writes];
        use own = use_of(form, number, access);
        /* Uses before the latest series never matter again. */
        own.next = *launch < form->first ? WS_NONE : buffer->latest[access->writes];
        form->failed |= !WS_PUSH(form->uses, own);
        if (form->failed) return;
        buffer->latest[access->writes] = (int32_t)form->uses.count - 1;
        if (form->members[number].launch > *launch) *launch = form->members[number].launch;
    }
}

static chain chain_of(const former *form, int32_t number)
{
    const ws_nest *nest = &form->cuda->schedule.nests.items[number];
    ws_cuda_walk walk = ws_cuda_walk_of(form->cuda, nest);
    return (chain){number, 1, walk.kept.count ? nest->sizes[walk.kept.axes[0]] : 1,
                   ws_typical(walk.kept.points) * ws_typical(walk.inner.points),
                   walk.inner.count && !walk.along_rows ? ws_typical(walk.kept.points) : INT64_MAX};
}

static void absorb(chain *into, const chain *other)
{
    into->nest_count += other->nest_count;
    into->units = ws_common_factor(into->units, other->units);
    if (other->most_points > into->most_points) into->most_points = other->most_points;
    if (other->fewest_columns < into->fewest_columns) into->fewest_columns = other->fewest_columns;
}

/* The units of one block: enough to keep it busy, and for a warp to read neighbouring columns. */
static int64_t tile_of(const chain *job)
{
    const int64_t units = ws_typical(job->units), columns = ws_max(job->fewest_columns / units, 1);
    int64_t tile = ws_ceil_div(LEAST_BLOCK_POINTS, ws_max(job->most_points / units, 1));
    if (columns < WS_CUDA_WARP && tile * columns < WS_CUDA_WARP) tile = ws_ceil_div(WS_CUDA_WARP, columns);
    if (tile > WS_CUDA_LANES) tile = ws_round_up(tile, WS_CUDA_LANES);
    return ws_min(tile, units);
}

static bool extend_chains(former *form, int32_t number, const needs *found)
{
    chain joined = chain_of(form, number);
    for (int i = 0; i < found->count; i++)
        absorb(&joined, &form->chains[found->chains[i]]);
    if (!found->aligned) joined.units = 1;
    int64_t blocks = ws_ceil_div(ws_typical(joined.units), tile_of(&joined));
    if (form->cuda->options.disabled >> WS_FUSE_ROWS & 1 || joined.nest_count > MOST_CHAINED ||
        joined.nest_count - 1 - found->depth > MOST_DELAYED ||
        (joined.most_points / blocks > MOST_BLOCK_POINTS && blocks < ENOUGH_BLOCKS))
        return false;
    for (int i = 0; i < found->count; i++)
        form->chains[found->chains[i]].joined = number;
    form->chains[number] = joined;
    form->members[number] = (member){number, found->launch, number, joined.nest_count};
    form->cuda->launches.items[found->launch].job_count -= found->count - 1;
    return true;
}

static int32_t add_launch(former *form, ws_launch_kind kind)
{
    form->failed |= !WS_PUSH(form->cuda->launches, (ws_cuda_launch){.kind = kind});
    return (int32_t)form->cuda->launches.count - 1;
}

static void place_in_kernel(former *form, int32_t number)
{
    needs found = needs_of(form, number);
    if (found.launch >= form->first && found.launch >= form->floor && found.launch <= form->last &&
        !found.tangled && extend_chains(form, number, &found))
        return;
    chain alone = chain_of(form, number);
    int32_t launch = alone.most_points > LARGEST_HOISTED ? form->last : form->first;
    if (launch < form->floor) launch = form->floor;
    if (launch <= found.launch) launch = found.launch + 1;
    int32_t most_jobs = form->cuda->options.disabled >> WS_FUSE_SMALL_STEPS & 1 ? 1 : MOST_JOBS;
    if (launch < form->last && form->cuda->launches.items[launch].job_count == most_jobs) launch = form->last;
    if (launch > form->last || form->cuda->launches.items[launch].job_count == most_jobs) {
        launch = add_launch(form, WS_LAUNCH_KERNEL);
        if (form->first == WS_NONE || launch != form->last + 1) form->first = launch;
        form->last = launch;
    }
    if (form->failed) return;
    form->chains[number] = alone;
    form->members[number] = (member){number, launch, number, 1};
    form->cuda->launches.items[launch].job_count++;
}

static void await_checks(former *form)
{
    if (form->unread_checks) form->floor = add_launch(form, WS_LAUNCH_WAIT);
    form->unread_checks = false;
}

static void take_nest(former *form, int32_t number)
{
    const ws_schedule *schedule = &form->cuda->schedule;
    const ws_nest *nest = &schedule->nests.items[number];
    bool overlaps = !ws_nest_may_fail(nest) && ws_nest_is_fence(schedule, nest);
    if (nest->kind == WS_NEST_DELEGATE || ws_nest_overwrites(schedule, nest)) await_checks(form);
    if (overlaps) form->floor = (int32_t)form->cuda->launches.count;
    if (nest->kind == WS_NEST_LIBRARY || nest->kind == WS_NEST_DELEGATE) {
        int32_t launch =
            add_launch(form, nest->kind == WS_NEST_LIBRARY ? WS_LAUNCH_GEMM : WS_LAUNCH_DELEGATE);
        form->chains[number] = (chain){.joined = number, .nest_count = 1};
        form->members[number] = (member){number, launch, number, 1};
    } else {
        place_in_kernel(form, number);
    }
    if (overlaps || nest->kind == WS_NEST_DELEGATE) form->floor = (int32_t)form->cuda->launches.count;
    form->unread_checks |= ws_cuda_check_waits(form->cuda, nest);
    record(form, number);
}

static int by_place(const void *left, const void *right)
{
    const member *a = left, *b = right;
    return a->launch != b->launch ? a->launch - b->launch
           : a->chain != b->chain ? a->chain - b->chain
                                  : a->nest - b->nest;
}

static void give_words(ws_cuda_schedule *cuda, int32_t nest, int64_t block_items)
{
    cuda->nests[nest] = (ws_cuda_nest){block_items, cuda->words};
    cuda->words += (int32_t)cuda->schedule.nests.items[nest].accesses.count + WS_EXTRA_WORDS;
}

/* The job of the nests from `first`, which are in their final order. */
static ws_cuda_job lay_out_job(ws_cuda_schedule *cuda, const chain *job, int32_t first)
{
    ws_cuda_job made = {first, job->nest_count, 0};
    for (int32_t at = first; at < first + job->nest_count; at++) {
        const ws_nest *nest = &cuda->schedule.nests.items[at];
        ws_cuda_walk walk = ws_cuda_walk_of(cuda, nest);
        int64_t items = job->nest_count == 1
                            ? ws_cuda_block_items(&walk)
                            : ws_times(ws_quotient(walk.kept.points, job->units), tile_of(job));
        made.blocks =
            job->nest_count == 1 ? ws_parts(walk.kept.points, items) : ws_parts(job->units, tile_of(job));
        give_words(cuda, at, items);
    }
    return made;
}

static bool lay_out(former *form)
{
    ws_cuda_schedule *cuda = form->cuda;
    ws_schedule *schedule = &cuda->schedule;
    int32_t count = (int32_t)schedule->nests.count, at = 0;
    ws_nest *sorted = calloc((size_t)count + 1, sizeof *sorted);
    if (!sorted) return false;
    for (int32_t i = count - 1; i >= 0; i--)
        form->members[i].chain = form->chains[i].joined = root_of(form, i);
    qsort(form->members, (size_t)count, sizeof *form->members, by_place);
    for (int32_t i = 0; i < count; i++)
        sorted[i] = schedule->nests.items[form->members[i].nest];
    free(schedule->nests.items);
    schedule->nests.items = sorted;
    schedule->nests.capacity = (size_t)count + 1;
    WS_EACH (launch, cuda->launches) {
        launch->first_nest = at;
        launch->first_job = (int32_t)cuda->jobs.count;
        for (int32_t i = 0; i < launch->job_count; i++) {
            ws_cuda_job job = lay_out_job(cuda, &form->chains[form->members[at].chain], at);
            if (!WS_PUSH(cuda->jobs, job)) return false;
            launch->blocks = ws_plus(launch->blocks, job.blocks);
            at += job.nest_count;
        }
        if (launch->kind == WS_LAUNCH_GEMM) give_words(cuda, at, 0);
        at += launch->kind == WS_LAUNCH_GEMM || launch->kind == WS_LAUNCH_DELEGATE;
        /* More than one unit keeps each of its buffers alive from its start to its end. */
        ws_kernel kernel = {.first_nest = launch->first_nest,
                            .nest_count = at - launch->first_nest,
                            .units = ws_max(ws_typical(launch->blocks), 2),
                            .tile = launch->blocks > 1 ? 1 : 2,
                            .parallel = true};
        if (kernel.nest_count && !WS_PUSH(schedule->kernels, kernel)) return false;
    }
    return true;
}

bool ws_cuda_form_launches(ws_cuda_schedule *cuda)
{
    size_t nests = cuda->schedule.nests.count, buffers = cuda->schedule.buffers.count;
    former form = {.cuda = cuda,
                   .buffers = calloc(buffers + 1, sizeof(history)),
                   .chains = calloc(nests + 1, sizeof(chain)),
                   .members = calloc(nests + 1, sizeof(member)),
                   .first = WS_NONE,
                   .last = WS_NONE};
    cuda->nests = calloc(nests + 1, sizeof *cuda->nests);
    form.failed = !form.buffers || !form.chains || !form.members || !cuda->nests;
    for (size_t i = 0; !form.failed && i < buffers; i++)
        form.buffers[i] = (history){{WS_NONE, WS_NONE}, {WS_NONE, WS_NONE}};
    for (size_t at = 0; !form.failed && at < nests; at++)
        take_nest(&form, (int32_t)at);
    await_checks(&form);
    bool succeeded = !form.failed && lay_out(&form);
    free(form.buffers);
    free(form.uses.items);
    free(form.chains);
    free(form.members);
    return succeeded;
}
