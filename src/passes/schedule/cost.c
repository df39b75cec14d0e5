#include "passes/schedule/cost.h"

#include "passes/schedule/recurrent.h"
#include "passes/schedule/routine.h"
#include "passes/schedule/sliding.h"

enum { CALL_COST = 20, DELEGATE_COST = 20000, MULTIPLY_ADD_BYTES = 100, BARRIERS_TO_WAKE = 88 };
enum { MOST_MEASURES = 32, PRECISION = 256 };

double ws_body_cost(const ws_nest *loop)
{
    double cost = 0;
    WS_EACH (line, loop->body)
        if (line->op != WS_CONST) cost += ws_ops[line->op].cost * (ws_dtypes[line->dtype].bytes == 8 ? 2 : 1);
    return cost;
}

double ws_access_bytes(const ws_schedule *schedule, const ws_nest *nest, const ws_access *access)
{
    if (access->buffer == WS_NONE) return 0;
    const ws_storage *buffer = ws_storage_of(schedule, access);
    int64_t elements = nest->kind == WS_NEST_DELEGATE ? buffer->elements : ws_access_elements(nest, access);
    return (double)ws_typical(elements) * (double)ws_dtypes[buffer->dtype].bytes;
}

double ws_byte_cost(const ws_target *target, double bytes)
{
    return target->cache_bytes && bytes > WS_SHARED_CACHES * (double)target->cache_bytes ? WS_REMOTE_BYTE
                                                                                         : WS_FAR_BYTE;
}

double ws_nest_bytes(const ws_schedule *schedule, const ws_nest *nest)
{
    double bytes = 0;
    WS_EACH (access, nest->accesses)
        bytes += ws_access_bytes(schedule, nest, access);
    return bytes;
}

static double arithmetic_cost(const ws_schedule *schedule, const ws_nest *nest)
{
    double points = 1;
    for (int axis = 0; axis < nest->rank; axis++)
        points *= (double)ws_typical(nest->sizes[axis]);
    switch (nest->kind) {
    case WS_NEST_LOOP: {
        int64_t row = nest->rank ? ws_typical(nest->sizes[nest->rank - 1]) : 1;
        return points / (double)row * (double)ws_ceil_div(row, WS_COST_LANES) * ws_body_cost(nest);
    }
    case WS_NEST_GEMM:
    case WS_NEST_LIBRARY:
        return points * (double)ws_dtypes[ws_storage_of(schedule, nest->accesses.items)->dtype].bytes /
               MULTIPLY_ADD_BYTES;
    case WS_NEST_SLIDING: return ws_sliding_cost(&schedule->graph, nest);
    case WS_NEST_RECURRENT: return ws_recurrent_cost(&schedule->graph, nest->node);
    case WS_NEST_ROUTINE: return ws_routine_cost(&schedule->graph, nest->node);
    case WS_NEST_DELEGATE: return DELEGATE_COST;
    default: return 2 * points;
    }
}

double ws_nest_cost(const ws_schedule *schedule, const ws_nest *nest)
{
    const ws_access *accesses = nest->accesses.items;
    if (nest->kind == WS_NEST_GATHER || nest->kind == WS_NEST_SCATTER) {
        /* Only the elements that are picked count, not the whole of what is indexed. */
        bool gathers = nest->kind == WS_NEST_GATHER;
        return CALL_COST + 2 * WS_FAR_BYTE * ws_access_bytes(schedule, nest, &accesses[gathers ? 2 : 1]) +
               4 * (double)ws_typical(ws_access_elements(nest, &accesses[gathers ? 1 : 0]));
    }
    return CALL_COST + arithmetic_cost(schedule, nest) + WS_FAR_BYTE * ws_nest_bytes(schedule, nest);
}

double ws_cost_from(const ws_schedule *schedule, size_t first)
{
    double cost = 0;
    for (size_t at = first; at < schedule->nests.count; at++)
        if (schedule->nests.items[at].kind != WS_NEST_DELEGATE)
            cost += ws_nest_cost(schedule, &schedule->nests.items[at]);
    return cost;
}

/* What a nest's cost is in proportion to, if that varies. Else 0. */
static int64_t measure_of(const ws_nest *nest)
{
    if (nest->kind == WS_NEST_LOOP || ws_nest_is_product(nest))
        return ws_varies(ws_nest_points(nest)) ? ws_nest_points(nest) : 0;
    int64_t largest = 0;
    WS_EACH (access, nest->accesses) {
        int64_t elements = ws_access_elements(nest, access);
        if (ws_varies(elements) && ws_typical(elements) > ws_typical(largest)) largest = elements;
    }
    return largest;
}

int64_t ws_varying_cost(const ws_schedule *schedule)
{
    int64_t measures[MOST_MEASURES];
    double costs[MOST_MEASURES] = {0}, varying = 0;
    int count = 0;
    WS_EACH (nest, schedule->nests) {
        int64_t measure = measure_of(nest);
        int at = 0;
        while (at < count && measures[at] != measure)
            at++;
        if (!measure || at == MOST_MEASURES) continue;
        if (at == count) measures[count++] = measure;
        costs[at] += ws_nest_cost(schedule, nest);
        varying += ws_nest_cost(schedule, nest);
    }
    if (!count) return 0;
    int64_t total = ws_stand_in((int64_t)(PRECISION * (ws_cost_from(schedule, 0) - varying)));
    for (int i = 0; i < count; i++)
        total = ws_plus(total, ws_times(measures[i], 1 + (int64_t)(PRECISION * costs[i] /
                                                                   (double)ws_typical(measures[i]))));
    return ws_whole_parts(total, PRECISION);
}

double ws_cost_of_waking(const ws_target *target)
{
    return BARRIERS_TO_WAKE * target->barrier_cost;
}
