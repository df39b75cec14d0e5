#include "passes/schedule/schedule.h"

#include <inttypes.h>
#include <stdlib.h>

#define NAME(id, name) name,
const char *const ws_nest_names[WS_NEST_KIND_COUNT] = {WS_NEST_KINDS(NAME)};

void ws_nest_free(ws_nest *nest)
{
    free(nest->accesses.items);
    free(nest->body.items);
    free(nest->nodes.items);
    *nest = (ws_nest){0};
}

void ws_schedule_free(ws_schedule *schedule)
{
    WS_EACH (nest, schedule->nests)
        ws_nest_free(nest);
    ws_graph_free(&schedule->graph);
    free(schedule->renamed);
    free(schedule->buffers.items);
    free(schedule->nests.items);
    free(schedule->kernels.items);
    *schedule = (ws_schedule){0};
}

int64_t ws_nest_points(const ws_nest *nest)
{
    int64_t points = 1;
    for (int axis = 0; axis < nest->rank; axis++)
        if (__builtin_mul_overflow(points, nest->sizes[axis], &points)) return INT64_MAX;
    return points;
}

int64_t ws_access_elements(const ws_nest *nest, const ws_access *access)
{
    int64_t elements = 1;
    for (int axis = 0; axis < nest->rank; axis++)
        if (access->strides[axis]) elements *= nest->sizes[axis];
    return elements;
}

void ws_access_range(const ws_nest *nest, const ws_access *access, int64_t *low, int64_t *high)
{
    *low = *high = access->offset;
    for (int axis = 0; axis < nest->rank; axis++)
        *(access->strides[axis] < 0 ? low : high) += access->strides[axis] * (nest->sizes[axis] - 1);
}

int64_t ws_access_period(const ws_nest *nest, const ws_access *access, int axis)
{
    int64_t slab = access->strides[axis], period = slab * nest->sizes[axis];
    if (slab <= 0) return 0;
    int64_t ends[2] = {access->offset % period, access->offset % period};
    for (int other = 0; other < nest->rank; other++) {
        int64_t stride = access->strides[other];
        if (other != axis && stride % period) ends[stride > 0] += stride * (nest->sizes[other] - 1);
    }
    return ends[0] >= 0 && ends[1] < slab ? period : 0;
}

int64_t ws_storage_bytes(const ws_storage *buffer)
{
    int64_t bytes = buffer->elements * ws_dtype_bytes(buffer->dtype);
    return ws_round_up(ws_max(bytes, 1), WS_ALIGNMENT);
}

bool ws_nest_overwrites(const ws_schedule *schedule, const ws_nest *nest)
{
    WS_EACH (access, nest->accesses)
        if (access->writes && ws_storage_of(schedule, access)->overwritten) return true;
    return false;
}

bool ws_nest_is_fence(const ws_schedule *schedule, const ws_nest *nest)
{
    WS_EACH (access, nest->accesses)
        if (access->writes && ws_storage_of(schedule, access)->overlaps) return true;
    return ws_nest_may_fail(nest);
}

/* Dumps. An axis is marked + if it is reduced and / if it is cut. */

static void dump_access(const ws_schedule *schedule, const ws_nest *nest, const ws_access *access,
                        ws_text *out)
{
    static const char *const spaces[] = {"slot", "scalar", "b", "tile", "partial"};
    if (access->buffer == WS_NONE) return;
    const ws_storage *buffer = ws_storage_of(schedule, access);
    int64_t number = buffer->space < WS_IN_ARENA      ? buffer->at
                     : buffer->space == WS_IN_PARTIAL ? buffer->total
                                                      : access->buffer;
    ws_print(out, " %s%s%" PRId64, access->writes ? ">" : "", spaces[buffer->space], number);
    for (int axis = 0; axis < nest->rank; axis++)
        ws_print(out, "%c%" PRId64 "%s", axis ? ',' : '(', access->strides[axis],
                 axis == nest->rank - 1 ? ")" : "");
}

void ws_nest_dump(const ws_schedule *schedule, const ws_nest *nest, ws_text *out)
{
    ws_print(out, "%s[", ws_nest_names[nest->kind]);
    for (int axis = 0; axis < nest->rank; axis++)
        ws_print(out, "%s%" PRId64 "%s%s", axis ? "," : "", nest->sizes[axis],
                 nest->reduced >> axis & 1 ? "+" : "", axis == nest->cut ? "/" : "");
    ws_print(out, "]");
    WS_EACH (line, nest->body)
        if (ws_is_elementwise(line->op) || ws_is_reduction(line->op))
            ws_print(out, " %s", ws_ops[line->op].name);
    ws_print(out, ":");
    WS_EACH (access, nest->accesses)
        dump_access(schedule, nest, access, out);
}

void ws_schedule_dump(const ws_schedule *schedule, ws_text *out)
{
    size_t kernels = 0;
    WS_EACH (nest, schedule->nests) {
        const ws_kernel *next = kernels < schedule->kernels.count ? &schedule->kernels.items[kernels] : NULL;
        if (next && next->first_nest == nest - schedule->nests.items) {
            ws_print(out, "kernel of %" PRId64 " tiles%s\n", ws_ceil_div(next->units, next->tile),
                     next->parallel ? ", parallel" : "");
            kernels++;
        }
        ws_print(out, "    ");
        ws_nest_dump(schedule, nest, out);
        ws_print(out, "\n");
    }
}
