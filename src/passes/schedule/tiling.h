/* What it costs to run a group of steps tile by tile, each cut along a given axis. */
#ifndef WS_PASSES_SCHEDULE_TILING_H
#define WS_PASSES_SCHEDULE_TILING_H

#include "passes/schedule/schedule.h"

/* Start it zeroed. Costs are as in cost.h. */
typedef struct {
    int64_t units;        /* the greatest common divisor of the cut axes */
    int64_t most_tiles;   /* more would leave some step's vectors part empty */
    double work;          /* shared out among the tiles */
    double per_tile;      /* paid again by each tile, such as for an operand that is not cut */
    double per_thread;    /* adding up partial sums */
    double reused;        /* bytes that a step finds in cache, if tiles are small enough */
    double reused_remote; /* those of them that would otherwise be in no cache at all */
    double width;         /* the most bytes that all the tiles of one step touch */
} ws_cutting;

bool ws_can_cut(const ws_schedule *schedule, const ws_step *step, int axis);
void ws_cutting_add(ws_cutting *cutting, const ws_schedule *schedule, const ws_target *target,
                    const ws_step *step, int axis);

/* The least time that the group can take. `kernel` gets the `units`, `tile` and `parallel` that achieve it.
 */
double ws_cutting_time(const ws_cutting *cutting, const ws_target *target, ws_kernel *kernel);

#endif
