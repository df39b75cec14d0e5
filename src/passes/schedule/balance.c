/* Leaves to each run what its sizes should decide. Where a kernel's units vary, the tile that the passes
 * chose is only the largest: a run takes the fewest tiles of at most that size that its threads can share
 * evenly. And a run too small to repay waking the threads does without them. */
#include "passes/schedule/cost.h"
#include "passes/schedule/passes.h"

/* A sum of fixed size, such as the norm of a gradient, must round alike whatever the other sizes are. */
static bool shares_a_fixed_sum(const ws_schedule *schedule, const ws_kernel *kernel)
{
    for (int32_t at = kernel->first_nest; at < kernel->first_nest + kernel->nest_count; at++) {
        const ws_nest *nest = &schedule->nests.items[at];
        if (nest->accumulates && !ws_varies(ws_nest_points(nest))) return true;
    }
    return false;
}

void ws_balance_tiles(ws_schedule *schedule, const ws_target *target)
{
    int64_t work = ws_varying_cost(schedule), least = (int64_t)ws_cost_of_waking(target);
    int64_t wakes = ws_varies(work) && least > 0 ? ws_smaller(ws_whole_parts(work, least), 1) : 1;
    WS_EACH (kernel, schedule->kernels) {
        if (kernel->parallel && !shares_a_fixed_sum(schedule, kernel)) kernel->parallel = wakes;
        if (!ws_varies(kernel->units)) continue;
        int64_t threads = ws_plus(1, ws_times(kernel->parallel, target->threads - 1));
        int64_t tiles = ws_padded(ws_parts(kernel->units, kernel->tile), threads);
        kernel->tile = ws_padded(ws_parts(kernel->units, tiles), kernel->grain);
    }
}
