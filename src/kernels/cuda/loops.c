/* Reshapes and moves loops so that they fill a GPU. */
#include <stdlib.h>
#include <string.h>

#include "kernels/cuda/walk.h"
#include "passes/schedule/loop.h"

enum { WANTED_BLOCKS = 512, LEAST_SPLIT_POINTS = 8192, SMALL_UPDATE = 16384 };

/* How many parts `*axis` should be split into so that the nest fills the GPU. */
static int64_t choose_split(const ws_cuda_schedule *cuda, const ws_nest *nest, int *axis)
{
    if (nest->kind != WS_NEST_LOOP || !nest->reduced || nest->rank == WS_MAX_AXES) return 1;
    ws_cuda_walk walk = ws_cuda_walk_of(cuda, nest);
    int64_t blocks = ws_ceil_div(ws_typical(walk.kept.points), ws_cuda_block_items(&walk)), best = 1;
    int64_t wanted = ws_typical(ws_nest_points(nest)) / LEAST_SPLIT_POINTS;
    wanted = (wanted < WANTED_BLOCKS ? wanted : WANTED_BLOCKS) / blocks;
    for (int i = 0; wanted >= 4 && i < walk.inner.count; i++) {
        int64_t size = nest->sizes[walk.inner.axes[i]];
        bool in_packs = walk.inner.axes[i] == nest->rank - 1 && !ws_remainder(size, WS_CUDA_LANES);
        for (int64_t parts = wanted; parts > best; parts--) {
            if (ws_remainder(size, in_packs ? parts * WS_CUDA_LANES : parts)) continue;
            best = parts;
            *axis = walk.inner.axes[i];
        }
    }
    return best;
}

static void prepend(int64_t *numbers, int count, int64_t first)
{
    memmove(numbers + 1, numbers, (size_t)count * sizeof *numbers);
    numbers[0] = first;
}

/* The parts become a kept axis of `nest`, and `total` reduces them. */
static bool split_reduction(ws_cuda_schedule *cuda, ws_nest *nest, int axis, int64_t parts, ws_nest *total)
{
    nest->sizes[axis] = ws_quotient(nest->sizes[axis], parts);
    WS_EACH (access, nest->accesses)
        prepend(access->strides, nest->rank, ws_times(access->strides[axis], nest->sizes[axis]));
    prepend(nest->sizes, nest->rank++, parts);
    nest->reduced <<= 1;
    *total = ws_empty_loop(nest->node, nest->rank, nest->sizes, 1);
    ws_access partial = {.writes = true};
    for (int i = 0; i < nest->rank; i++)
        if (nest->reduced >> i & 1) total->sizes[i] = 1;
    WS_EACH (line, nest->body) {
        if (!ws_is_reduction(line->op)) continue;
        ws_access *result = &nest->accesses.items[line->access];
        if (!ws_loop_add_buffer(&cuda->schedule, total, line->dtype, &partial) ||
            !ws_loop_add_move(&cuda->schedule, total, line->op, partial, *result))
            return false;
        *result = partial;
    }
    ws_loop_tidy(total);
    return true;
}

bool ws_cuda_split_long_reductions(ws_cuda_schedule *cuda)
{
    ws_schedule *schedule = &cuda->schedule;
    for (size_t at = 0; at < schedule->nests.count; at++) {
        int axis = 0;
        int64_t parts = choose_split(cuda, &schedule->nests.items[at], &axis);
        if (parts == 1) continue;
        if (!WS_RESERVE(schedule->nests, 1)) return false;
        ws_nest *nest = &schedule->nests.items[at];
        memmove(nest + 2, nest + 1, (schedule->nests.count++ - at - 1) * sizeof *nest);
        if (!split_reduction(cuda, nest, axis, parts, nest + 1)) return false;
    }
    return true;
}

/* Moves the small updates that nothing waits for to the end, where they share one launch and one function. */
bool ws_cuda_defer_small_updates(ws_cuda_schedule *cuda)
{
    enum { READ = 1, WRITTEN = 2 };
    ws_schedule *schedule = &cuda->schedule;
    WS_EACH (buffer, schedule->buffers)
        if (buffer->overlaps) return true;
    size_t count = schedule->nests.count, deferred = 0;
    char *later = calloc(schedule->buffers.count + 1, 1);
    ws_nest *nests = schedule->nests.items, *moved = malloc((count + 1) * sizeof *moved);
    for (size_t at = count; later && moved && at-- > 0;) {
        const ws_nest *nest = &nests[at];
        bool waits = nest->kind == WS_NEST_LOOP && !nest->reduced &&
                     ws_typical(ws_nest_points(nest)) <= SMALL_UPDATE && ws_nest_overwrites(schedule, nest);
        WS_EACH_IN_MEMORY (access, nest->accesses)
            waits &= !(later[access->buffer] & (access->writes ? READ | WRITTEN : WRITTEN));
        WS_EACH (access, nest->accesses)
            if (!waits && access->buffer != WS_NONE) later[access->buffer] |= access->writes ? WRITTEN : READ;
        if (waits)
            moved[count - ++deferred] = *nest;
        else
            nests[at + deferred] = *nest;
    }
    bool succeeded = later && moved;
    if (deferred) {
        memmove(nests, nests + deferred, (count - deferred) * sizeof *nests);
        memcpy(nests + count - deferred, moved + count - deferred, deferred * sizeof *nests);
    }
    free(later);
    free(moved);
    return succeeded;
}
