/* Gives each buffer its offset, reusing memory by liveness. Tiles interleave, so a buffer in the arena lives
 * through the whole of every tiled kernel that touches it. One that only a tile sees goes in scratch, and
 * lives by steps. */
#include <stdlib.h>
#include <string.h>

#include "passes/schedule/loop.h"
#include "passes/schedule/passes.h"

typedef struct {
    int64_t at, bytes;
} block;

typedef struct {
    WS_ARRAY(block) gaps; /* by address, never touching */
    int64_t top;
} pool;

typedef struct {
    int32_t first, last; /* steps, or WS_NONE */
    int32_t kernel;      /* the last to touch it */
    int64_t period;      /* that all of that kernel's accesses share, or 0 */
    bool has_gaps;       /* a tile of it is not one stretch */
    bool slides;         /* a convolution or pooling touches it, whose layout must stay */
    bool held;           /* it has memory, which it must give back */
} lifetime;

typedef struct {
    ws_schedule *schedule;
    const ws_target *target;
    lifetime *lives;
    pool arena, scratch;
    bool failed;
} planner;

static void remove_gap(pool *memory, block *gap)
{
    memmove(gap, gap + 1, (size_t)(memory->gaps.items + --memory->gaps.count - gap) * sizeof *gap);
}

/* The smallest gap that fits, or else the end. */
static int64_t take(pool *memory, int64_t bytes)
{
    block *best = NULL;
    WS_EACH (gap, memory->gaps) {
        if (gap->bytes >= bytes && (!best || gap->bytes < best->bytes)) best = gap;
        if (gap->bytes == bytes) break;
    }
    if (!best) {
        block *last = memory->gaps.count ? &memory->gaps.items[memory->gaps.count - 1] : NULL;
        int64_t at = memory->top;
        if (last && last->at + last->bytes == memory->top) at = memory->gaps.items[--memory->gaps.count].at;
        memory->top = at + bytes;
        return at;
    }
    int64_t at = best->at;
    *best = (block){at + bytes, best->bytes - bytes};
    if (!best->bytes) remove_gap(memory, best);
    return at;
}

static bool give_back(pool *memory, block freed)
{
    if (!WS_RESERVE(memory->gaps, 1)) return false;
    block *gaps = memory->gaps.items;
    size_t at = memory->gaps.count++;
    for (; at > 0 && gaps[at - 1].at > freed.at; at--)
        gaps[at] = gaps[at - 1];
    gaps[at] = freed;
    for (size_t left = at + 1; left-- > 0 && left + 1 >= at;) {
        if (left + 1 == memory->gaps.count || gaps[left].at + gaps[left].bytes != gaps[left + 1].at) continue;
        gaps[left].bytes += gaps[left + 1].bytes;
        remove_gap(memory, &gaps[left + 1]);
    }
    return true;
}

static void note_use(const planner *plan, int32_t buffer, int32_t kernel, int32_t step, int64_t period)
{
    lifetime *life = &plan->lives[buffer];
    life->period = life->first == WS_NONE || life->kernel != kernel || life->period == period ? period : 0;
    if (life->first == WS_NONE) life->first = step;
    life->last = step;
    life->kernel = kernel;
}

static void find_lifetimes(const planner *plan)
{
    ws_schedule *schedule = plan->schedule;
    for (size_t i = 0; i < schedule->buffers.count; i++)
        plan->lives[i].first = plan->lives[i].last = WS_NONE;
    for (int32_t number = 0; number < (int32_t)schedule->kernels.count; number++) {
        const ws_kernel *kernel = &schedule->kernels.items[number];
        for (int32_t at = kernel->first_step; at < kernel->first_step + kernel->step_count; at++) {
            const ws_step *step = &schedule->steps.items[at];
            WS_EACH_IN_MEMORY (access, step->accesses) {
                note_use(plan, access->buffer, number, at,
                         step->cut == WS_NONE ? 0 : ws_access_period(step, access, step->cut));
                plan->lives[access->buffer].slides |= step->kind == WS_STEP_SLIDING;
                const ws_storage *buffer = &schedule->buffers.items[access->buffer];
                if (buffer->space == WS_IN_PARTIAL) note_use(plan, buffer->total, number, at, 0);
            }
        }
    }
}

/* A tile is one stretch of each period. In scratch those stretches lie side by side. */
static void close_gaps(ws_access *access, int64_t period, const ws_kernel *kernel)
{
    int64_t stretch = period / kernel->units * kernel->tile;
    access->offset = access->offset / period * stretch + access->offset % period;
    for (int axis = 0; axis < WS_MAX_AXES; axis++)
        if (access->strides[axis] % period == 0)
            access->strides[axis] = access->strides[axis] / period * stretch;
}

static void move_into_tiles(const planner *plan)
{
    ws_schedule *schedule = plan->schedule;
    for (size_t i = 0; i < schedule->buffers.count; i++) {
        ws_storage *buffer = &schedule->buffers.items[i];
        lifetime *life = &plan->lives[i];
        if (buffer->space != WS_IN_ARENA || !life->period || buffer->elements % life->period) continue;
        life->has_gaps = life->period != buffer->elements;
        if (life->has_gaps && (life->slides || !plan->target->cache_bytes)) continue;
        const ws_kernel *kernel = &schedule->kernels.items[life->kernel];
        if (life->first < kernel->first_step) continue;
        buffer->space = WS_IN_TILE;
        buffer->elements = buffer->elements / kernel->units * kernel->tile;
    }
    WS_EACH (step, schedule->steps) {
        WS_EACH_IN_MEMORY (access, step->accesses) {
            if (schedule->buffers.items[access->buffer].space != WS_IN_TILE) continue;
            const lifetime *life = &plan->lives[access->buffer];
            if (life->has_gaps) close_gaps(access, life->period, &schedule->kernels.items[life->kernel]);
        }
    }
}

static pool *pool_of(planner *plan, const ws_storage *buffer)
{
    return buffer->space == WS_IN_ARENA ? &plan->arena : &plan->scratch;
}

/* The buffer that a loop's store can take over: it dies in this step, which reads it only where it writes. */
static int32_t find_dying_twin(const planner *plan, int32_t at, const ws_access *store)
{
    const ws_step *step = &plan->schedule->steps.items[at];
    const ws_storage *buffers = plan->schedule->buffers.items, *made = &buffers[store->buffer];
    if (step->kind != WS_STEP_LOOP || !ws_enabled(plan->target, WS_FUSE_IN_PLACE) ||
        !ws_access_is_full(step, store) ||
        (made->space == WS_IN_ARENA && ws_step_points(step) != made->elements))
        return WS_NONE;
    WS_EACH (load, step->accesses) {
        if (load->writes || load->buffer == WS_NONE) continue;
        const ws_storage *dying = &buffers[load->buffer];
        const lifetime *life = &plan->lives[load->buffer];
        bool suits = life->held && life->last == at && dying->space == made->space &&
                     dying->elements == made->elements &&
                     ws_dtypes[dying->dtype].bytes == ws_dtypes[made->dtype].bytes &&
                     (step->cut == WS_NONE || life->period);
        ws_access twin = *store;
        twin.buffer = load->buffer;
        WS_EACH (other, step->accesses)
            suits &= other->buffer != load->buffer || (!other->writes && ws_access_same(other, &twin));
        if (suits) return load->buffer;
    }
    return WS_NONE;
}

static void allocate(planner *plan, int32_t number)
{
    ws_storage *buffer = &plan->schedule->buffers.items[number];
    if (buffer->space < WS_IN_ARENA || plan->lives[number].held) return;
    buffer->at = take(pool_of(plan, buffer), ws_storage_bytes(buffer));
    plan->lives[number].held = true;
}

static void allocate_results(planner *plan, int32_t at)
{
    ws_step *step = &plan->schedule->steps.items[at];
    ws_storage *buffers = plan->schedule->buffers.items;
    WS_EACH_IN_MEMORY (access, step->accesses) {
        if (plan->lives[access->buffer].first != at) continue;
        if (buffers[access->buffer].space < WS_IN_ARENA || plan->lives[access->buffer].held) continue;
        int32_t twin = find_dying_twin(plan, at, access);
        if (twin == WS_NONE) {
            allocate(plan, access->buffer);
            continue;
        }
        buffers[access->buffer].at = buffers[twin].at;
        plan->lives[access->buffer].held = true;
        plan->lives[twin].held = false;
        step->fusions |= 1U << WS_FUSE_IN_PLACE;
    }
}

static void release(planner *plan, int32_t number, int32_t at)
{
    const ws_storage *buffer = &plan->schedule->buffers.items[number];
    if (!plan->lives[number].held || plan->lives[number].last != at) return;
    plan->lives[number].held = false;
    if (!give_back(pool_of(plan, buffer), (block){buffer->at, ws_storage_bytes(buffer)})) plan->failed = true;
}

/* Frees what dies in step `at`: everything, or only what is in a tile. */
static void release_dead(planner *plan, int32_t at, bool everything)
{
    WS_EACH_IN_MEMORY (access, plan->schedule->steps.items[at].accesses) {
        const ws_storage *buffer = &plan->schedule->buffers.items[access->buffer];
        if (everything || buffer->space == WS_IN_TILE) release(plan, access->buffer, at);
        if (everything && buffer->space == WS_IN_PARTIAL) release(plan, buffer->total, at);
    }
}

static void plan_kernel(planner *plan, const ws_kernel *kernel)
{
    int32_t end = kernel->first_step + kernel->step_count;
    for (int32_t at = kernel->first_step; at < end; at++) {
        WS_EACH (access, plan->schedule->steps.items[at].accesses) {
            if (!access->writes || plan->schedule->buffers.items[access->buffer].space != WS_IN_PARTIAL)
                continue;
            allocate(plan, access->buffer);
            allocate(plan, plan->schedule->buffers.items[access->buffer].total);
        }
    }
    for (int32_t at = kernel->first_step; at < end; at++) {
        allocate_results(plan, at);
        release_dead(plan, at, kernel->units == 1);
    }
    for (int32_t at = kernel->first_step; at < end; at++)
        release_dead(plan, at, true);
}

bool ws_plan_memory(ws_schedule *schedule, const ws_target *target)
{
    planner plan = {.schedule = schedule,
                    .target = target,
                    .lives = calloc(schedule->buffers.count + 1, sizeof(lifetime))};
    if (!plan.lives) return false;
    find_lifetimes(&plan);
    move_into_tiles(&plan);
    WS_EACH (kernel, schedule->kernels)
        plan_kernel(&plan, kernel);
    schedule->arena_bytes = plan.arena.top;
    schedule->scratch_bytes = plan.scratch.top;
    free(plan.lives);
    free(plan.arena.gaps.items);
    free(plan.scratch.gaps.items);
    return !plan.failed;
}
