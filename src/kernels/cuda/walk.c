#include "kernels/cuda/walk.h"

#include "ir/strides.h"

enum { BLOCK_POINTS = WS_CUDA_THREADS * WS_CUDA_LANES, SHORT_AXIS = 16 };

static bool has_atomic_add(ws_dtype dtype)
{
    return dtype == WS_F32 || dtype == WS_F64 || dtype == WS_I32 || dtype == WS_I64;
}

/* Equal indices race in PyTorch's CUDA kernels too, unless the user asks for determinism. */
static bool scatters_in_order(const ws_cuda_schedule *cuda, const ws_nest *nest, int axis)
{
    bool adds = ws_op_of(&cuda->schedule.graph, nest->node) == WS_SCATTER_ADD;
    return cuda->options.deterministic || ws_typical(nest->sizes[axis]) <= SHORT_AXIS ||
           (adds && !has_atomic_add(ws_cuda_dtype(cuda, &nest->accesses.items[2])));
}

ws_cuda_walk ws_cuda_walk_of(const ws_cuda_schedule *cuda, const ws_nest *nest)
{
    ws_cuda_walk walk = {.kept.points = 1, .inner.points = 1};
    bool indexes = nest->kind == WS_NEST_GATHER || nest->kind == WS_NEST_SCATTER;
    unsigned inner = nest->reduced;
    if (nest->kind == WS_NEST_CUMSUM || nest->kind == WS_NEST_SCATTER) {
        int axis = (int)ws_attrs(&cuda->schedule.graph, nest->node)[0];
        walk.in_order = nest->kind == WS_NEST_SCATTER && scatters_in_order(cuda, nest, axis);
        if (walk.in_order || nest->kind == WS_NEST_CUMSUM) inner = 1U << axis;
    }
    /* A loop's axes are in order already. */
    int rank = nest->rank - indexes, order[WS_MAX_AXES];
    int leader = nest->kind == WS_NEST_GATHER ? 2 : nest->kind == WS_NEST_SCATTER;
    ws_sort_axes(
        rank, nest->kind == WS_NEST_LOOP ? (int64_t[WS_MAX_AXES]){0} : nest->accesses.items[leader].strides,
        order);
    for (int at = 0; at < rank; at++) {
        int axis = order[at];
        if (nest->sizes[axis] == 1) continue;
        walk.along_rows = inner >> axis & 1;
        ws_cuda_axes *axes = walk.along_rows ? &walk.inner : &walk.kept;
        axes->axes[axes->count++] = axis;
        axes->points = ws_times(axes->points, nest->sizes[axis]);
    }
    return walk;
}

int64_t ws_cuda_block_items(const ws_cuda_walk *walk)
{
    const int64_t length = ws_typical(walk->inner.points);
    if (!walk->inner.count) return BLOCK_POINTS;
    if (walk->in_order || (!walk->along_rows && length <= SHORT_AXIS)) return WS_CUDA_THREADS;
    if (!walk->along_rows) return WS_CUDA_WARP;
    int64_t items = 1;
    while (items < WS_CUDA_THREADS && 2 * items * length <= BLOCK_POINTS)
        items *= 2;
    return items;
}

int ws_cuda_team_size(const ws_cuda_walk *walk, int64_t block_items)
{
    const int64_t items = ws_min(ws_typical(block_items), ws_typical(walk->kept.points));
    const int64_t length = ws_typical(walk->inner.points);
    int size = 1;
    /* Idle threads join the teams. Along rows, a team is also large enough to read whole cache lines. */
    while (!walk->in_order && size < WS_CUDA_THREADS && size < length &&
           (2 * items * size <= WS_CUDA_THREADS ||
            (walk->along_rows && size < WS_CUDA_WARP && (int64_t)2 * size * WS_CUDA_LANES <= length)))
        size *= 2;
    return size;
}
