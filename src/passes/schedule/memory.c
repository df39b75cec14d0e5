/* Gives each buffer its offset, reusing memory by liveness. Tiles interleave, so a buffer in the arena lives
 * through the whole of every tiled kernel that touches it. One that only a tile sees goes in scratch, and
 * lives by nests. Where sizes vary, the plan is for typical ones, and stacking.h makes it right for all. */
#include <stdlib.h>
#include <string.h>

#include "passes/schedule/loop.h"
#include "passes/schedule/passes.h"
#include "passes/schedule/stacking.h"

typedef struct {
    int64_t at, bytes;
} block;

typedef struct {
    WS_ARRAY(block) gaps; /* by address, never touching */
    int64_t top;
    ws_stacking stacking;
} pool;

typedef struct {
    int32_t first, last; /* nests, or WS_NONE */
    int32_t kernel;      /* the last to touch it */
    int64_t period;      /* that all of that kernel's accesses share, or 0 */
    bool has_gaps;       /* a tile of it is not one stretch */
    bool slides;         /* a convolution or pooling touches it, whose layout must stay */
    bool held;           /* it has memory, which it must give back */
    int32_t stacked;     /* its block in its pool's stacking, or WS_NONE */
} lifetime;

typedef struct {
    ws_schedule *schedule;
    const ws_target *target;
    lifetime *lives;
    pool arena, scratch;
    bool varies; /* some buffer's size does */
    bool failed;
} placer;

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

static void note_use(const placer *place, int32_t buffer, int32_t kernel, int32_t nest, int64_t period)
{
    lifetime *life = &place->lives[buffer];
    life->period = life->first == WS_NONE || life->kernel != kernel || life->period == period ? period : 0;
    if (life->first == WS_NONE) life->first = nest;
    life->last = nest;
    life->kernel = kernel;
}

static void find_lifetimes(const placer *place)
{
    ws_schedule *schedule = place->schedule;
    for (size_t i = 0; i < schedule->buffers.count; i++)
        place->lives[i].first = place->lives[i].last = place->lives[i].stacked = WS_NONE;
    for (int32_t number = 0; number < (int32_t)schedule->kernels.count; number++) {
        const ws_kernel *kernel = &schedule->kernels.items[number];
        for (int32_t at = kernel->first_nest; at < kernel->first_nest + kernel->nest_count; at++) {
            const ws_nest *nest = &schedule->nests.items[at];
            WS_EACH_IN_MEMORY (access, nest->accesses) {
                note_use(place, access->buffer, number, at,
                         nest->cut == WS_NONE ? 0 : ws_access_period(nest, access, nest->cut));
                place->lives[access->buffer].slides |= nest->kind == WS_NEST_SLIDING;
                const ws_storage *buffer = ws_storage_of(schedule, access);
                if (buffer->space == WS_IN_PARTIAL) note_use(place, buffer->total, number, at, 0);
            }
        }
    }
}

/* A tile is one stretch of each period. In scratch those stretches lie side by side. */
static void close_gaps(ws_access *access, int64_t period, const ws_kernel *kernel)
{
    int64_t stretch = ws_times(ws_quotient(period, kernel->units), kernel->tile);
    access->offset =
        ws_plus(ws_times(ws_quotient(access->offset, period), stretch), ws_remainder(access->offset, period));
    for (int axis = 0; axis < WS_MAX_AXES; axis++)
        if (access->strides[axis] && !ws_remainder(access->strides[axis], period))
            access->strides[axis] = ws_times(ws_quotient(access->strides[axis], period), stretch);
}

static void move_into_tiles(const placer *place)
{
    ws_schedule *schedule = place->schedule;
    for (size_t i = 0; i < schedule->buffers.count; i++) {
        ws_storage *buffer = &schedule->buffers.items[i];
        lifetime *life = &place->lives[i];
        if (buffer->space != WS_IN_ARENA || !life->period || ws_remainder(buffer->elements, life->period))
            continue;
        life->has_gaps = life->period != buffer->elements;
        if (life->has_gaps && (life->slides || !place->target->cache_bytes)) continue;
        const ws_kernel *kernel = &schedule->kernels.items[life->kernel];
        if (life->first < kernel->first_nest) continue;
        buffer->space = WS_IN_TILE;
        buffer->elements = ws_times(ws_quotient(buffer->elements, kernel->units), kernel->tile);
    }
    WS_EACH (nest, schedule->nests) {
        WS_EACH_IN_MEMORY (access, nest->accesses) {
            if (ws_storage_of(schedule, access)->space != WS_IN_TILE) continue;
            const lifetime *life = &place->lives[access->buffer];
            if (life->has_gaps) close_gaps(access, life->period, &schedule->kernels.items[life->kernel]);
        }
    }
}

static pool *pool_of(placer *place, const ws_storage *buffer)
{
    return buffer->space == WS_IN_ARENA ? &place->arena : &place->scratch;
}

/* The buffer that a loop's store can take over: it dies in this nest, which reads it only where it writes. */
static int32_t find_dying_twin(const placer *place, int32_t at, const ws_access *store)
{
    const ws_nest *nest = &place->schedule->nests.items[at];
    const ws_storage *buffers = place->schedule->buffers.items, *made = &buffers[store->buffer];
    if (nest->kind != WS_NEST_LOOP || !ws_enabled(place->target, WS_FUSE_IN_PLACE) ||
        !ws_access_is_full(nest, store) ||
        (made->space == WS_IN_ARENA && ws_nest_points(nest) != made->elements))
        return WS_NONE;
    WS_EACH (load, nest->accesses) {
        if (load->writes || load->buffer == WS_NONE) continue;
        const ws_storage *dying = &buffers[load->buffer];
        const lifetime *life = &place->lives[load->buffer];
        bool suits = life->held && life->last == at && dying->space == made->space &&
                     dying->elements == made->elements &&
                     ws_dtypes[dying->dtype].bytes == ws_dtypes[made->dtype].bytes &&
                     (nest->cut == WS_NONE || life->period);
        ws_access twin = *store;
        twin.buffer = load->buffer;
        WS_EACH (other, nest->accesses)
            suits &= other->buffer != load->buffer || (!other->writes && ws_access_same(other, &twin));
        if (suits) return load->buffer;
    }
    return WS_NONE;
}

static int64_t planned_bytes(const ws_storage *buffer)
{
    return ws_storage_bytes(&(ws_storage){.dtype = buffer->dtype, .elements = ws_typical(buffer->elements)});
}

static void allocate(placer *place, int32_t number)
{
    ws_storage *buffer = &place->schedule->buffers.items[number];
    if (buffer->space < WS_IN_ARENA || place->lives[number].held) return;
    pool *memory = pool_of(place, buffer);
    lifetime *life = &place->lives[number];
    buffer->at = take(memory, planned_bytes(buffer));
    life->held = true;
    if (!place->varies) return;
    /* As polynomials, addresses could have too many terms. */
    int64_t bytes = ws_storage_bytes(buffer);
    life->stacked =
        ws_hold_block(&memory->stacking, buffer->at, ws_varies(bytes) ? ws_stand_in(bytes) : bytes);
    place->failed |= life->stacked == WS_NONE;
}

static void allocate_results(placer *place, int32_t at)
{
    ws_nest *nest = &place->schedule->nests.items[at];
    ws_storage *buffers = place->schedule->buffers.items;
    WS_EACH_IN_MEMORY (access, nest->accesses) {
        if (place->lives[access->buffer].first != at) continue;
        if (buffers[access->buffer].space < WS_IN_ARENA || place->lives[access->buffer].held) continue;
        int32_t twin = find_dying_twin(place, at, access);
        if (twin == WS_NONE) {
            allocate(place, access->buffer);
            continue;
        }
        buffers[access->buffer].at = buffers[twin].at;
        place->lives[access->buffer].held = true;
        place->lives[access->buffer].stacked = place->lives[twin].stacked;
        place->lives[twin].held = false;
        nest->fusions |= 1U << WS_FUSE_IN_PLACE;
    }
}

static void release(placer *place, int32_t number, int32_t at)
{
    const ws_storage *buffer = &place->schedule->buffers.items[number];
    if (!place->lives[number].held || place->lives[number].last != at) return;
    place->lives[number].held = false;
    if (!give_back(pool_of(place, buffer), (block){buffer->at, planned_bytes(buffer)})) place->failed = true;
    if (place->lives[number].stacked != WS_NONE)
        ws_drop_block(&pool_of(place, buffer)->stacking, place->lives[number].stacked);
}

/* Frees what dies in nest `at`: everything, or only what is in a tile. */
static void release_dead(placer *place, int32_t at, bool everything)
{
    WS_EACH_IN_MEMORY (access, place->schedule->nests.items[at].accesses) {
        const ws_storage *buffer = ws_storage_of(place->schedule, access);
        if (everything || buffer->space == WS_IN_TILE) release(place, access->buffer, at);
        if (everything && buffer->space == WS_IN_PARTIAL) release(place, buffer->total, at);
    }
}

static void place_kernel(placer *place, const ws_kernel *kernel)
{
    int32_t end = kernel->first_nest + kernel->nest_count;
    for (int32_t at = kernel->first_nest; at < end; at++) {
        WS_EACH (access, place->schedule->nests.items[at].accesses) {
            if (!access->writes || ws_storage_of(place->schedule, access)->space != WS_IN_PARTIAL) continue;
            allocate(place, access->buffer);
            allocate(place, ws_storage_of(place->schedule, access)->total);
        }
    }
    for (int32_t at = kernel->first_nest; at < end; at++) {
        allocate_results(place, at);
        release_dead(place, at, kernel->units == 1);
    }
    for (int32_t at = kernel->first_nest; at < end; at++)
        release_dead(place, at, true);
}

static bool stack_buffers(placer *place)
{
    ws_schedule *schedule = place->schedule;
    if (!ws_stack_blocks(&place->arena.stacking, &schedule->arena_bytes) ||
        !ws_stack_blocks(&place->scratch.stacking, &schedule->scratch_bytes))
        return false;
    WS_EACH (buffer, schedule->buffers) {
        int32_t stacked = place->lives[buffer - schedule->buffers.items].stacked;
        if (stacked != WS_NONE) buffer->at = pool_of(place, buffer)->stacking.blocks.items[stacked].at;
    }
    return true;
}

bool ws_place_buffers(ws_schedule *schedule, const ws_target *target)
{
    placer place = {.schedule = schedule,
                    .target = target,
                    .lives = calloc(schedule->buffers.count + 1, sizeof(lifetime))};
    if (!place.lives) return false;
    find_lifetimes(&place);
    move_into_tiles(&place);
    WS_EACH (buffer, schedule->buffers)
        place.varies |= buffer->space >= WS_IN_ARENA && ws_varies(buffer->elements);
    WS_EACH (kernel, schedule->kernels)
        place_kernel(&place, kernel);
    schedule->arena_bytes = place.arena.top;
    schedule->scratch_bytes = place.scratch.top;
    if (place.varies && !place.failed) place.failed = !stack_buffers(&place);
    ws_stacking_free(&place.arena.stacking);
    ws_stacking_free(&place.scratch.stacking);
    free(place.lives);
    free(place.arena.gaps.items);
    free(place.scratch.gaps.items);
    return !place.failed;
}
