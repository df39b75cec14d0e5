#include "passes/schedule/tiling.h"

#include <math.h>
#include <stdlib.h>

#include "passes/schedule/cost.h"
#include "passes/schedule/loop.h"
#include "passes/schedule/sliding.h"

enum { TILE_CALL_COST = 40, RUN_BYTES = 256, NEAREST_CACHES = 8, FEWEST_PRODUCT_ROWS = 4 };

/* Tiles that share a result each add to a copy of it, which suits only a float sum that fills its buffer. */
static bool can_sum_partially(const ws_schedule *schedule, const ws_step *step)
{
    WS_EACH (line, step->body)
        if (line->op == WS_MAX || line->op == WS_MIN) return false;
    WS_EACH (access, step->accesses) {
        if (!access->writes || ws_access_elements(step, access) == ws_step_points(step)) continue;
        const ws_storage *buffer = &schedule->buffers.items[access->buffer];
        if (!ws_is_float(buffer->dtype) || ws_access_elements(step, access) != buffer->elements) return false;
    }
    return true;
}

bool ws_can_cut(const ws_schedule *schedule, const ws_step *step, int axis)
{
    if (step->sizes[axis] == 1 || step->whole >> axis & 1) return false;
    bool sums = step->reduced >> axis & 1;
    WS_EACH (access, step->accesses)
        if (access->writes && !(sums && !access->strides[axis]) && !ws_access_period(step, access, axis))
            return false;
    return !sums || can_sum_partially(schedule, step);
}

static int64_t most_tiles(const ws_step *step, int axis)
{
    if (step->rank == 1) return step->sizes[0]; /* one number for each row must not hold back the rows */
    int64_t fewest = step->kind == WS_STEP_PRODUCT && axis >= step->rank - 3 ? FEWEST_PRODUCT_ROWS : 1;
    WS_EACH (access, step->accesses) {
        int64_t stride = llabs(access->strides[axis]);
        bool streamed =
            step->kind == WS_STEP_LOOP ? axis == step->rank - 1 || access->writes : access->writes;
        if (streamed && stride && stride * fewest < WS_COST_LANES)
            fewest = ws_ceil_div(WS_COST_LANES, stride);
    }
    return ws_ceil_div(step->sizes[axis], fewest);
}

/* How many separate stretches of memory a tile touches. The processor reads ahead past the end of each, into
 * lines that another thread may be writing. */
static double count_runs(const ws_step *step, const ws_access *access, int axis)
{
    double runs = 1;
    for (int other = 0; other < step->rank; other++)
        if (llabs(access->strides[other]) > llabs(access->strides[axis]) && other != axis)
            runs *= (double)step->sizes[other];
    return runs;
}

/* An update's load and store are one stretch of memory. */
static bool repeats_earlier(const ws_step *step, const ws_access *access)
{
    WS_EACH (other, step->accesses)
        if (other < access && ws_access_same(other, access)) return true;
    return false;
}

void ws_cutting_add(ws_cutting *cutting, const ws_schedule *schedule, const ws_target *target,
                    const ws_step *step, int axis)
{
    int64_t most = most_tiles(step, axis);
    if (!cutting->units || most < cutting->most_tiles) cutting->most_tiles = most;
    cutting->units = ws_gcd(cutting->units, step->sizes[axis]);
    cutting->work += ws_step_cost(schedule, step);
    cutting->per_tile += TILE_CALL_COST;
    double width = 0;
    WS_EACH (access, step->accesses) {
        double bytes = ws_access_bytes(schedule, step, access);
        if (step->kind == WS_STEP_SLIDING && !access->strides[axis])
            cutting->per_tile += ws_sliding_tile_cost(step, access, axis);
        bool indexed = (step->kind == WS_STEP_GATHER && access == step->accesses.items);
        double far = indexed ? WS_FAR_BYTE : ws_byte_cost(target, bytes);
        if (step->kind != WS_STEP_SCATTER) cutting->work += (far - WS_FAR_BYTE) * bytes;
        if (access->strides[axis]) {
            if (indexed || repeats_earlier(step, access)) continue;
            width += bytes;
            if (bytes * NEAREST_CACHES > (double)target->cache_bytes)
                cutting->per_tile +=
                    (count_runs(step, access, axis) - 1) * RUN_BYTES * far * (access->writes ? 2 : 1);
        } else if (access->writes) {
            cutting->per_tile += 2 * (bytes > (double)target->cache_bytes ? far : WS_NEAR_BYTE) * bytes;
            cutting->per_thread += 3 * far * bytes;
        } else if (ws_step_multiplies(step)) {
            cutting->work -= far * bytes;
            cutting->per_tile += far * bytes;
        } else if (step->kind == WS_STEP_SCATTER && access == step->accesses.items) {
            cutting->per_tile += 2 * (double)ws_access_elements(step, access);
        }
    }
    if (width > cutting->width) cutting->width = width;
}

static double time_for(const ws_cutting *cutting, const ws_target *target, int64_t tile, int threads)
{
    int64_t tiles = ws_ceil_div(cutting->units, tile), rounds = ws_ceil_div(tiles, threads);
    double share = rounds * tile < cutting->units ? (double)(rounds * tile) / (double)cutting->units : 1;
    double touched = cutting->width * (double)tile / (double)cutting->units;
    double fits = touched > 0 ? (double)target->cache_bytes / touched : 1;
    double saved =
        cutting->reused * fmin(fits, 1) * (WS_FAR_BYTE - WS_NEAR_BYTE) +
        cutting->reused_remote * fmin(WS_SHARED_CACHES / 4.0 * fits, 1) * (WS_REMOTE_BYTE - WS_FAR_BYTE);
    if (saved > cutting->work * 0.9) saved = cutting->work * 0.9;
    double time = (cutting->work - saved) * share + (double)rounds * cutting->per_tile;
    if (tiles > 1) time += cutting->per_thread * (double)(tiles < threads ? tiles : threads);
    return threads > 1 ? time + target->barrier_cost * (1 + log2(threads)) / 2 : time;
}

/* Tiles of round sizes leave no partial vectors or register blocks. */
static int64_t round_tile(int64_t units, int64_t tiles)
{
    int64_t tile = ws_ceil_div(units, tiles);
    for (int64_t multiple = WS_COST_LANES; multiple > 1; multiple /= 2)
        if (tile >= 8 * multiple || (tile > multiple && tiles >= 16)) return ws_round_up(tile, multiple);
    return tile;
}

double ws_cutting_time(const ws_cutting *cutting, const ws_target *target, ws_kernel *kernel)
{
    int64_t limit = cutting->most_tiles < cutting->units ? cutting->most_tiles : cutting->units;
    double best = time_for(cutting, target, cutting->units, 1);
    kernel->units = kernel->tile = 1;
    kernel->parallel = false;
    for (int64_t tiles = 2; tiles < 2 * limit;
         tiles = tiles < target->threads && 2 * tiles > target->threads ? target->threads : 2 * tiles) {
        int64_t tile = round_tile(cutting->units, tiles < limit ? tiles : limit);
        for (int parallel = 0; parallel <= (target->threads > 1) && tile < cutting->units; parallel++) {
            double time = time_for(cutting, target, tile, parallel ? target->threads : 1);
            if (time >= best) continue;
            best = time;
            kernel->units = cutting->units;
            kernel->tile = tile;
            kernel->parallel = parallel;
        }
    }
    return best;
}
