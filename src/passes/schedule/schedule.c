#include "passes/schedule/schedule.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_POINTS_LOG2 = 54 }; /* no tensor has so many elements */

#define NAME(id, name) name,
const char *const ws_nest_names[WS_NEST_KIND_COUNT] = {WS_NEST_KINDS(NAME)};

void ws_nest_free(ws_nest *nest)
{
    free(nest->accesses.items);
    free(nest->body.items);
    free(nest->nodes.items);
    *nest = (ws_nest){0};
}

bool ws_insert_nest(ws_schedule *schedule, size_t at, const ws_nest *nest)
{
    if (!WS_RESERVE(schedule->nests, 1)) return false;
    ws_nest *place = &schedule->nests.items[at];
    memmove(place + 1, place, (schedule->nests.count++ - at) * sizeof *nest);
    *place = *nest;
    return true;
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

static void settle(int64_t *numbers, int count)
{
    for (int i = 0; i < count; i++)
        numbers[i] = ws_at_example(numbers[i]);
}

void ws_settle_schedule(ws_schedule *schedule)
{
    ws_graph *graph = &schedule->graph;
    WS_EACH (node, graph->nodes) {
        if (node->op == WS_CONST) continue;
        if (ws_is_varying_const(graph, (ws_id)(node - graph->nodes.items))) node->op = WS_CONST;
        settle(graph->numbers.items + node->numbers_at, node->rank + node->attr_count);
    }
    WS_EACH (buffer, schedule->buffers) {
        settle(&buffer->elements, 1);
        settle(&buffer->at, 1);
    }
    WS_EACH (nest, schedule->nests) {
        for (int axis = 0; axis < nest->rank; axis++)
            nest->varying |= (unsigned)ws_varies(nest->sizes[axis]) << axis;
        settle(nest->sizes, nest->rank);
        WS_EACH (access, nest->accesses) {
            settle(&access->offset, 1);
            settle(access->strides, WS_MAX_AXES);
        }
    }
    WS_EACH (kernel, schedule->kernels) {
        settle(&kernel->units, 1);
        settle(&kernel->tile, 1);
        settle(&kernel->parallel, 1);
    }
    settle(&schedule->arena_bytes, 1);
    settle(&schedule->scratch_bytes, 1);
}

int64_t ws_nest_points(const ws_nest *nest)
{
    if (nest->kind == WS_NEST_RECURRENT || nest->kind == WS_NEST_ROUTINE)
        return INT64_MAX; /* its axes span no one domain */
    int64_t points = 1, typical = 1;
    for (int axis = 0; axis < nest->rank; axis++) {
        if (__builtin_mul_overflow(typical, ws_typical(nest->sizes[axis]), &typical) ||
            typical >> MOST_POINTS_LOG2)
            return INT64_MAX;
        points = ws_times(points, nest->sizes[axis]);
    }
    return points;
}

int64_t ws_access_elements(const ws_nest *nest, const ws_access *access)
{
    int64_t elements = 1;
    for (int axis = 0; axis < nest->rank; axis++)
        if (access->strides[axis]) elements = ws_times(elements, nest->sizes[axis]);
    return elements;
}

void ws_access_range(const ws_nest *nest, const ws_access *access, int64_t *low, int64_t *high)
{
    *low = *high = access->offset;
    for (int axis = 0; axis < nest->rank; axis++) {
        int64_t *end = access->strides[axis] < 0 ? low : high;
        *end = ws_plus(*end, ws_extent(nest->sizes[axis], access->strides[axis]));
    }
}

int64_t ws_access_period(const ws_nest *nest, const ws_access *access, int axis)
{
    int64_t slab = access->strides[axis];
    if (slab <= 0) return 0;
    int64_t period = ws_times(slab, nest->sizes[axis]), start = ws_remainder(access->offset, period);
    int64_t ends[2] = {start, start};
    for (int other = 0; other < nest->rank; other++) {
        int64_t stride = access->strides[other];
        if (other != axis && stride && ws_remainder(stride, period))
            ends[stride > 0] = ws_plus(ends[stride > 0], ws_extent(nest->sizes[other], stride));
    }
    return ws_is_surely_below(-1, ends[0]) && ws_is_surely_below(ends[1], slab) ? period : 0;
}

int64_t ws_storage_bytes(const ws_storage *buffer)
{
    int64_t bytes = ws_times(buffer->elements, ws_dtype_bytes(buffer->dtype));
    return ws_padded(bytes ? bytes : 1, WS_ALIGNMENT);
}

int ws_count_accesses(const ws_nest *nest, int32_t buffer)
{
    int count = 0;
    WS_EACH (access, nest->accesses)
        count += access->buffer == buffer;
    return count;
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
    for (int axis = 0; axis < nest->rank; axis++) {
        ws_print(out, axis ? "," : "(");
        ws_print_number(out, access->strides[axis]);
    }
    if (nest->rank) ws_print(out, ")");
}

void ws_nest_dump(const ws_schedule *schedule, const ws_nest *nest, ws_text *out)
{
    ws_print(out, "%s[", ws_nest_names[nest->kind]);
    for (int axis = 0; axis < nest->rank; axis++) {
        if (axis) ws_print(out, ",");
        ws_print_number(out, nest->sizes[axis]);
        ws_print(out, "%s%s", nest->reduced >> axis & 1 ? "+" : "", axis == nest->cut ? "/" : "");
    }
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
            ws_print(out, "kernel of %" PRId64 " tiles%s\n",
                     ws_ceil_div(ws_at_example(next->units), ws_at_example(next->tile)),
                     next->parallel ? ", parallel" : "");
            kernels++;
        }
        ws_print(out, "    ");
        ws_nest_dump(schedule, nest, out);
        ws_print(out, "\n");
    }
}
