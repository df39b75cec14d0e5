/* Where a kernel's units vary, the tile that the passes chose is only the largest. Each run takes the fewest
 * tiles of at most that size that its threads can share evenly. */
#include "passes/schedule/passes.h"

void ws_balance_tiles(ws_schedule *schedule, const ws_target *target)
{
    WS_EACH (kernel, schedule->kernels) {
        if (!ws_varies(kernel->units)) continue;
        int64_t threads = kernel->parallel ? target->threads : 1;
        int64_t tiles = ws_padded(ws_parts(kernel->units, kernel->tile), threads);
        kernel->tile = ws_padded(ws_parts(kernel->units, tiles), kernel->grain);
    }
}
