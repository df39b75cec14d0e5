/* How threads walk a nest that is not a product or a delegate. schedule.h explains items and teams. */
#pragma once

#include "kernels/cuda/schedule.h"

typedef struct {
    int count, axes[WS_MAX_AXES]; /* the slowest in memory first; none has size 1 */
    int64_t points;
} ws_cuda_axes;

typedef struct {
    ws_cuda_axes kept, inner;
    bool along_rows; /* the inner axes are the fastest in memory, so a team's threads are neighbours */
    bool in_order;   /* a scatter whose items are each walked by one thread */
} ws_cuda_walk;

ws_cuda_walk ws_cuda_walk_of(const ws_cuda_schedule *cuda, const ws_nest *nest);

/* For a nest that is a job by itself. */
int64_t ws_cuda_block_items(const ws_cuda_walk *walk);
int ws_cuda_team_size(const ws_cuda_walk *walk, int64_t block_items);
