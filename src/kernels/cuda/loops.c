/* Reshapes and moves loops so that they fill a GPU. */
#include <stdlib.h>
#include <string.h>

#include "kernels/cuda/walk.h"
#include "passes/schedule/loop.h"

enum { WANTED_BLOCKS = 512, LEAST_SPLIT_POINTS = 8192, SMALL_UPDATE = 16384 };

/* How many parts `*axis` should be split into so that the step fills the GPU. */
static int64_t choose_split(const ws_cuda_plan *plan, const ws_step *step, int *axis)
{
    if (step->kind != WS_STEP_LOOP || !step->reduced || step->rank == WS_MAX_AXES) return 1;
    ws_cuda_walk walk = ws_cuda_walk_of(plan, step);
    int64_t blocks = ws_ceil_div(walk.kept.points, ws_cuda_block_items(&walk)), best = 1;
    int64_t wanted = ws_step_points(step) / LEAST_SPLIT_POINTS;
    wanted = (wanted < WANTED_BLOCKS ? wanted : WANTED_BLOCKS) / blocks;
    for (int i = 0; wanted >= 4 && i < walk.inner.count; i++) {
        int64_t size = step->sizes[walk.inner.axes[i]];
        bool in_packs = walk.inner.axes[i] == step->rank - 1 && size % WS_CUDA_LANES == 0;
        for (int64_t parts = wanted; parts > best; parts--) {
            if (size % (in_packs ? parts * WS_CUDA_LANES : parts)) continue;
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

/* The parts become a kept axis of `step`, and `total` reduces them. */
static bool split_reduction(ws_cuda_plan *plan, ws_step *step, int axis, int64_t parts, ws_step *total)
{
    step->sizes[axis] /= parts;
    WS_EACH (access, step->accesses)
        prepend(access->strides, step->rank, access->strides[axis] * step->sizes[axis]);
    prepend(step->sizes, step->rank++, parts);
    step->reduced <<= 1;
    *total =
        (ws_step){.kind = WS_STEP_LOOP, .node = step->node, .rank = step->rank, .reduced = 1, .cut = WS_NONE};
    ws_access partial = {.writes = true};
    for (int i = 0; i < step->rank; i++)
        total->sizes[i] = step->reduced >> i & 1 ? 1 : step->sizes[i];
    WS_EACH (line, step->body) {
        if (!ws_is_reduction(line->op)) continue;
        ws_access *result = &step->accesses.items[line->access];
        if (!ws_cuda_add_buffer(plan, total, line->dtype, &partial) ||
            !ws_cuda_add_transfer(plan, total, line->op, partial, *result))
            return false;
        *result = partial;
    }
    ws_loop_tidy(total);
    return true;
}

bool ws_cuda_split_long_reductions(ws_cuda_plan *plan)
{
    ws_schedule *schedule = &plan->schedule;
    for (size_t at = 0; at < schedule->steps.count; at++) {
        int axis = 0;
        int64_t parts = choose_split(plan, &schedule->steps.items[at], &axis);
        if (parts == 1) continue;
        if (!WS_RESERVE(schedule->steps, 1)) return false;
        ws_step *step = &schedule->steps.items[at];
        memmove(step + 2, step + 1, (schedule->steps.count++ - at - 1) * sizeof *step);
        if (!split_reduction(plan, step, axis, parts, step + 1)) return false;
    }
    return true;
}

/* Moves the small updates that nothing waits for to the end, where they share one launch and one function. */
bool ws_cuda_defer_small_updates(ws_cuda_plan *plan)
{
    enum { READ = 1, WRITTEN = 2 };
    ws_schedule *schedule = &plan->schedule;
    WS_EACH (buffer, schedule->buffers)
        if (buffer->overlaps) return true;
    size_t count = schedule->steps.count, deferred = 0;
    char *later = calloc(schedule->buffers.count + 1, 1);
    ws_step *steps = schedule->steps.items, *moved = malloc((count + 1) * sizeof *moved);
    for (size_t at = count; later && moved && at-- > 0;) {
        const ws_step *step = &steps[at];
        bool waits = step->kind == WS_STEP_LOOP && !step->reduced && ws_step_points(step) <= SMALL_UPDATE &&
                     ws_step_overwrites(schedule, step);
        WS_EACH_IN_MEMORY (access, step->accesses)
            waits &= !(later[access->buffer] & (access->writes ? READ | WRITTEN : WRITTEN));
        WS_EACH (access, step->accesses)
            if (!waits && access->buffer != WS_NONE) later[access->buffer] |= access->writes ? WRITTEN : READ;
        if (waits)
            moved[count - ++deferred] = *step;
        else
            steps[at + deferred] = *step;
    }
    bool succeeded = later && moved;
    if (deferred) {
        memmove(steps, steps + deferred, (count - deferred) * sizeof *steps);
        memcpy(steps + count - deferred, moved + count - deferred, deferred * sizeof *steps);
    }
    free(later);
    free(moved);
    return succeeded;
}
