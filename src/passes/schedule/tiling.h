/* What it costs to run a group of nests tile by tile, each cut along a given axis. */
#pragma once

#include "passes/schedule/schedule.h"

/* Start it zeroed. Costs are as in cost.h. */
typedef struct {
    int64_t units;        /* the greatest common divisor of the cut axes */
    int64_t most_tiles;   /* more would leave some nest's vectors part empty */
    bool cuts_rows;       /* a unit is one row of some product */
    double work;          /* shared out among the tiles */
    double per_tile;      /* paid again by each tile, such as for an operand that is not cut */
    double per_thread;    /* adding up partial sums */
    double reused;        /* bytes that a nest finds in cache, if tiles are small enough */
    double reused_remote; /* those of them that would otherwise be in no cache at all */
    double width;         /* the most bytes that all the tiles of one nest touch */
} ws_tiling;

bool ws_can_cut(const ws_schedule *schedule, const ws_nest *nest, int axis);
void ws_tiling_add(ws_tiling *tiling, const ws_schedule *schedule, const ws_target *target,
                   const ws_nest *nest, int axis);

/* The least time for any size of tile. `kernel` gets the `units`, `tile` and `parallel` that achieve it. */
double ws_tiling_time(const ws_tiling *tiling, const ws_target *target, ws_kernel *kernel);
