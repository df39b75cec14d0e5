#include "kernels/cuda/walk.h"

#include "ir/strides.h"

enum { BLOCK_POINTS = WS_CUDA_THREADS * WS_CUDA_LANES, SHORT_AXIS = 16 };

static bool has_atomic_add(ws_dtype dtype)
{
    return dtype == WS_F32 || dtype == WS_F64 || dtype == WS_I32 || dtype == WS_I64;
}

/* Equal indices race in PyTorch's CUDA kernels too, unless the user asks for determinism. */
static bool scatters_in_order(const ws_cuda_plan *plan, const ws_step *step, int axis)
{
    bool adds = ws_op_of(&plan->schedule.graph, step->node) == WS_SCATTER_ADD;
    return plan->options.deterministic || step->sizes[axis] <= SHORT_AXIS ||
           (adds && !has_atomic_add(ws_cuda_dtype(plan, &step->accesses.items[2])));
}

ws_cuda_walk ws_cuda_walk_of(const ws_cuda_plan *plan, const ws_step *step)
{
    ws_cuda_walk walk = {.kept.points = 1, .inner.points = 1};
    bool indexes = step->kind == WS_STEP_GATHER || step->kind == WS_STEP_SCATTER;
    unsigned inner = step->reduced;
    if (step->kind == WS_STEP_CUMSUM || step->kind == WS_STEP_SCATTER) {
        int axis = (int)ws_attrs(&plan->schedule.graph, step->node)[0];
        walk.in_order = step->kind == WS_STEP_SCATTER && scatters_in_order(plan, step, axis);
        if (walk.in_order || step->kind == WS_STEP_CUMSUM) inner = 1U << axis;
    }
    /* A loop's axes are in order already. */
    int rank = step->rank - indexes, order[WS_MAX_AXES];
    int leader = step->kind == WS_STEP_GATHER ? 2 : step->kind == WS_STEP_SCATTER;
    ws_sort_axes(
        rank, step->kind == WS_STEP_LOOP ? (int64_t[WS_MAX_AXES]){0} : step->accesses.items[leader].strides,
        order);
    for (int at = 0; at < rank; at++) {
        int axis = order[at];
        if (step->sizes[axis] == 1) continue;
        walk.along_rows = inner >> axis & 1;
        ws_cuda_axes *axes = walk.along_rows ? &walk.inner : &walk.kept;
        axes->axes[axes->count++] = axis;
        axes->points *= step->sizes[axis];
    }
    return walk;
}

int64_t ws_cuda_block_items(const ws_cuda_walk *walk)
{
    if (!walk->inner.count) return BLOCK_POINTS;
    if (walk->in_order || (!walk->along_rows && walk->inner.points <= SHORT_AXIS)) return WS_CUDA_THREADS;
    if (!walk->along_rows) return WS_CUDA_WARP;
    int64_t items = 1;
    while (items < WS_CUDA_THREADS && 2 * items * walk->inner.points <= BLOCK_POINTS)
        items *= 2;
    return items;
}

int ws_cuda_team_size(const ws_cuda_walk *walk, int64_t block_items)
{
    int64_t items = block_items < walk->kept.points ? block_items : walk->kept.points;
    int size = 1;
    /* Idle threads join the teams. Along rows, teams are also large enough to read whole lines of the cache.
     */
    while (!walk->in_order && size < WS_CUDA_THREADS && size < walk->inner.points &&
           (2 * items * size <= WS_CUDA_THREADS || (walk->along_rows && size < WS_CUDA_WARP &&
                                                    (int64_t)2 * size * WS_CUDA_LANES <= walk->inner.points)))
        size *= 2;
    return size;
}
