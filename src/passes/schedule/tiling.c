#include "passes/schedule/tiling.h"

#include <math.h>
#include <stdlib.h>

#include "passes/schedule/cost.h"
#include "passes/schedule/loop.h"
#include "passes/schedule/sliding.h"

enum { TILE_CALL_COST = 40, RUN_BYTES = 256, NEAREST_CACHES = 8, FEWEST_PRODUCT_ROWS = 4 };
enum { PRODUCT_GRAIN = 12 }; /* rows that register tiles of most heights cover exactly */

/* Tiles that share a result each add to a copy of it, which suits only a float sum that fills its buffer. */
static bool can_sum_partially(const ws_schedule *schedule, const ws_nest *nest)
{
    WS_EACH (line, nest->body)
        if (line->op == WS_MAX || line->op == WS_MIN) return false;
    WS_EACH (access, nest->accesses) {
        if (!access->writes || ws_access_elements(nest, access) == ws_nest_points(nest)) continue;
        const ws_storage *buffer = ws_storage_of(schedule, access);
        if (!ws_is_float(buffer->dtype) || ws_access_elements(nest, access) != buffer->elements) return false;
    }
    return true;
}

bool ws_can_cut(const ws_schedule *schedule, const ws_nest *nest, int axis)
{
    if (nest->sizes[axis] == 1 || nest->whole >> axis & 1) return false;
    bool sums = nest->reduced >> axis & 1;
    WS_EACH (access, nest->accesses)
        if (access->writes && !(sums && !access->strides[axis]) && !ws_access_period(nest, access, axis))
            return false;
    return !sums || can_sum_partially(schedule, nest);
}

static int64_t most_tiles(const ws_schedule *schedule, const ws_target *target, const ws_nest *nest, int axis)
{
    if (nest->kind == WS_NEST_LIBRARY && axis >= nest->rank - 3 && target->engine->least_side) {
        const int64_t least =
            target->engine->least_side(ws_storage_of(schedule, nest->accesses.items)->dtype);
        return ws_max(ws_typical(nest->sizes[axis]) / least, target->threads);
    }
    if (nest->rank == 1) return ws_typical(nest->sizes[0]); /* often a number for each row of a larger nest */
    int64_t fewest = nest->kind == WS_NEST_GEMM && axis >= nest->rank - 3 ? FEWEST_PRODUCT_ROWS : 1;
    WS_EACH (access, nest->accesses) {
        int64_t stride = llabs(ws_typical(access->strides[axis]));
        bool streamed =
            nest->kind == WS_NEST_LOOP ? axis == nest->rank - 1 || access->writes : access->writes;
        if (streamed && stride && stride * fewest < WS_COST_LANES)
            fewest = ws_ceil_div(WS_COST_LANES, stride);
    }
    return ws_ceil_div(ws_typical(nest->sizes[axis]), fewest);
}

/* How many separate stretches of memory a tile touches. The processor reads ahead past the end of each, into
 * lines that another thread may be writing. */
static double count_runs(const ws_nest *nest, const ws_access *access, int axis)
{
    double runs = 1;
    for (int other = 0; other < nest->rank; other++)
        if (llabs(ws_typical(access->strides[other])) > llabs(ws_typical(access->strides[axis])) &&
            other != axis)
            runs *= (double)ws_typical(nest->sizes[other]);
    return runs;
}

/* An update's load and store are one stretch of memory. */
static bool repeats_earlier(const ws_nest *nest, const ws_access *access)
{
    WS_EACH (other, nest->accesses)
        if (other < access && ws_access_same(other, access)) return true;
    return false;
}

void ws_tiling_add(ws_tiling *tiling, const ws_schedule *schedule, const ws_target *target,
                   const ws_nest *nest, int axis)
{
    int64_t most = most_tiles(schedule, target, nest, axis);
    if (!tiling->units || most < tiling->most_tiles) tiling->most_tiles = most;
    tiling->units = ws_common_factor(tiling->units, nest->sizes[axis]);
    tiling->cuts_rows |=
        ws_nest_is_product(nest) && axis == nest->rank - 3 && nest->sizes[axis] == tiling->units;
    tiling->work += ws_nest_cost(schedule, nest);
    tiling->per_tile += TILE_CALL_COST;
    double width = 0;
    WS_EACH (access, nest->accesses) {
        double bytes = ws_access_bytes(schedule, nest, access);
        if (nest->kind == WS_NEST_SLIDING && !access->strides[axis])
            tiling->per_tile += ws_sliding_tile_cost(nest, access, axis);
        bool indexed = (nest->kind == WS_NEST_GATHER && access == nest->accesses.items);
        double far = indexed ? WS_FAR_BYTE : ws_byte_cost(target, bytes);
        if (nest->kind != WS_NEST_SCATTER) tiling->work += (far - WS_FAR_BYTE) * bytes;
        if (access->strides[axis]) {
            if (indexed || repeats_earlier(nest, access)) continue;
            width += bytes;
            if (bytes * NEAREST_CACHES > (double)target->cache_bytes)
                tiling->per_tile +=
                    (count_runs(nest, access, axis) - 1) * RUN_BYTES * far * (access->writes ? 2 : 1);
        } else if (access->writes) {
            tiling->per_tile += 2 * (bytes > (double)target->cache_bytes ? far : WS_NEAR_BYTE) * bytes;
            tiling->per_thread += 3 * far * bytes;
        } else if (ws_nest_multiplies(nest)) {
            tiling->work -= far * bytes;
            tiling->per_tile += far * bytes;
        } else if (nest->kind == WS_NEST_SCATTER && access == nest->accesses.items) {
            tiling->per_tile += 2 * (double)ws_typical(ws_access_elements(nest, access));
        }
    }
    if (width > tiling->width) tiling->width = width;
}

static double time_for(const ws_tiling *tiling, const ws_target *target, int64_t tile, int threads)
{
    int64_t units = ws_typical(tiling->units), tiles = ws_ceil_div(units, tile),
            rounds = ws_ceil_div(tiles, threads);
    double share = rounds * tile < units ? (double)(rounds * tile) / (double)units : 1;
    double touched = tiling->width * (double)tile / (double)units;
    double fits = touched > 0 ? (double)target->cache_bytes / touched : 1;
    double saved =
        tiling->reused * fmin(fits, 1) * (WS_FAR_BYTE - WS_NEAR_BYTE) +
        tiling->reused_remote * fmin(WS_SHARED_CACHES / 4.0 * fits, 1) * (WS_REMOTE_BYTE - WS_FAR_BYTE);
    if (saved > tiling->work * 0.9) saved = tiling->work * 0.9;
    double time = (tiling->work - saved) * share + (double)rounds * tiling->per_tile;
    if (tiles > 1) time += tiling->per_thread * (double)(tiles < threads ? tiles : threads);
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

static int64_t grain_for(const ws_tiling *tiling, int64_t tile)
{
    int64_t grain = WS_COST_LANES;
    while (grain > 1 && tile < 8 * grain)
        grain /= 2;
    return !tiling->cuts_rows || tile < PRODUCT_GRAIN ? grain
           : tile < 4 * (int64_t)PRODUCT_GRAIN        ? PRODUCT_GRAIN / 2
                                                      : PRODUCT_GRAIN;
}

double ws_tiling_time(const ws_tiling *tiling, const ws_target *target, ws_kernel *kernel)
{
    int64_t units = ws_typical(tiling->units), limit = ws_min(tiling->most_tiles, units);
    double best = time_for(tiling, target, units, 1);
    kernel->units = kernel->tile = 1;
    kernel->parallel = false;
    for (int64_t tiles = 2; tiles < 2 * limit;
         tiles = tiles < target->threads && 2 * tiles > target->threads ? target->threads : 2 * tiles) {
        int64_t tile = round_tile(units, tiles < limit ? tiles : limit);
        for (int parallel = 0; parallel <= (target->threads > 1) && tile < units; parallel++) {
            double time = time_for(tiling, target, tile, parallel ? target->threads : 1);
            if (time >= best) continue;
            best = time;
            kernel->units = tiling->units;
            kernel->tile = tile;
            kernel->parallel = parallel;
        }
    }
    if (ws_varies(kernel->units)) {
        kernel->grain = grain_for(tiling, kernel->tile);
        kernel->tile = ws_round_up(kernel->tile, kernel->grain);
    }
    return best;
}
