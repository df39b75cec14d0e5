/* Leaves to each run what its sizes should decide. Where a kernel's units vary, the tile that the passes
 * chose is only the largest: a run takes the fewest tiles of at most that size that its threads can share
 * evenly. And a run too small to repay waking the threads does without them. */
#include "passes/schedule/cost.h"
#include "passes/schedule/passes.h"

enum { MOST_ADDED_TILES = 1 << 15 }; /* whose sums go into one total before that drifts */

/* Whether some nest's tiles add to partial sums: any, or only one of fixed size. */
static bool has_partial_sums(const ws_schedule *schedule, const ws_kernel *kernel, bool of_fixed_size)
{
    for (int32_t at = kernel->first_nest; at < kernel->first_nest + kernel->nest_count; at++) {
        const ws_nest *nest = &schedule->nests.items[at];
        if (nest->accumulates && !(of_fixed_size && ws_varies(ws_nest_points(nest)))) return true;
    }
    return false;
}

static void balance(const ws_schedule *schedule, const ws_target *target, ws_kernel *kernel)
{
    int64_t fewest = ws_parts(kernel->units, kernel->tile);
    if (has_partial_sums(schedule, kernel, false))
        ws_assume_at_most(fewest, ws_max(MOST_ADDED_TILES, 4 * ws_at_example(fewest)));
    int64_t tiles = ws_padded(fewest, ws_plus(1, ws_times(kernel->parallel, target->threads - 1)));
    kernel->tile = ws_padded(ws_parts(kernel->units, tiles), kernel->grain);
}

void ws_balance_tiles(ws_schedule *schedule, const ws_target *target)
{
    int64_t work = ws_varying_cost(schedule), least = (int64_t)ws_cost_of_waking(target);
    int64_t wakes = ws_varies(work) && least > 0 ? ws_smaller(ws_whole_parts(work, least), 1) : 1;
    WS_EACH (kernel, schedule->kernels) {
        /* A sum of fixed size, such as a gradient's norm, must round alike whatever the other sizes are. */
        if (kernel->parallel && !has_partial_sums(schedule, kernel, true)) kernel->parallel = wakes;
        if (ws_varies(kernel->units)) balance(schedule, target, kernel);
    }
}
