#include "passes/schedule/schedule.h"

#include <inttypes.h>
#include <stdlib.h>

#define NAME(id, name) name,
const char *const ws_step_names[WS_STEP_KIND_COUNT] = {WS_STEP_KINDS(NAME)};

void ws_step_free(ws_step *step)
{
    free(step->accesses.items);
    free(step->body.items);
    free(step->nodes.items);
    *step = (ws_step){0};
}

void ws_schedule_free(ws_schedule *schedule)
{
    WS_EACH (step, schedule->steps)
        ws_step_free(step);
    ws_graph_free(&schedule->graph);
    free(schedule->renamed);
    free(schedule->buffers.items);
    free(schedule->steps.items);
    free(schedule->kernels.items);
    *schedule = (ws_schedule){0};
}

int64_t ws_step_points(const ws_step *step)
{
    int64_t points = 1;
    for (int axis = 0; axis < step->rank; axis++)
        if (__builtin_mul_overflow(points, step->sizes[axis], &points)) return INT64_MAX;
    return points;
}

int64_t ws_access_elements(const ws_step *step, const ws_access *access)
{
    int64_t elements = 1;
    for (int axis = 0; axis < step->rank; axis++)
        if (access->strides[axis]) elements *= step->sizes[axis];
    return elements;
}

void ws_access_range(const ws_step *step, const ws_access *access, int64_t *low, int64_t *high)
{
    *low = *high = access->offset;
    for (int axis = 0; axis < step->rank; axis++)
        *(access->strides[axis] < 0 ? low : high) += access->strides[axis] * (step->sizes[axis] - 1);
}

int64_t ws_access_period(const ws_step *step, const ws_access *access, int axis)
{
    int64_t slab = access->strides[axis], period = slab * step->sizes[axis];
    if (slab <= 0) return 0;
    int64_t ends[2] = {access->offset % period, access->offset % period};
    for (int other = 0; other < step->rank; other++) {
        int64_t stride = access->strides[other];
        if (other != axis && stride % period) ends[stride > 0] += stride * (step->sizes[other] - 1);
    }
    return ends[0] >= 0 && ends[1] < slab ? period : 0;
}

int64_t ws_storage_bytes(const ws_storage *buffer)
{
    int64_t bytes = buffer->elements * ws_dtype_bytes(buffer->dtype);
    return ws_round_up(ws_max(bytes, 1), WS_ALIGNMENT);
}

bool ws_step_overwrites(const ws_schedule *schedule, const ws_step *step)
{
    WS_EACH (access, step->accesses)
        if (access->writes && schedule->buffers.items[access->buffer].overwritten) return true;
    return false;
}

bool ws_step_is_fence(const ws_schedule *schedule, const ws_step *step)
{
    WS_EACH (access, step->accesses)
        if (access->writes && schedule->buffers.items[access->buffer].overlaps) return true;
    return ws_step_may_fail(step);
}

/* Dumps. An axis is marked + if it is reduced and / if it is cut. */

static void dump_access(const ws_schedule *schedule, const ws_step *step, const ws_access *access,
                        ws_text *out)
{
    static const char *const spaces[] = {"slot", "scalar", "b", "tile", "partial"};
    if (access->buffer == WS_NONE) return;
    const ws_storage *buffer = &schedule->buffers.items[access->buffer];
    int64_t number = buffer->space < WS_IN_ARENA      ? buffer->at
                     : buffer->space == WS_IN_PARTIAL ? buffer->total
                                                      : access->buffer;
    ws_print(out, " %s%s%" PRId64, access->writes ? ">" : "", spaces[buffer->space], number);
    for (int axis = 0; axis < step->rank; axis++)
        ws_print(out, "%c%" PRId64 "%s", axis ? ',' : '(', access->strides[axis],
                 axis == step->rank - 1 ? ")" : "");
}

void ws_step_dump(const ws_schedule *schedule, const ws_step *step, ws_text *out)
{
    ws_print(out, "%s[", ws_step_names[step->kind]);
    for (int axis = 0; axis < step->rank; axis++)
        ws_print(out, "%s%" PRId64 "%s%s", axis ? "," : "", step->sizes[axis],
                 step->reduced >> axis & 1 ? "+" : "", axis == step->cut ? "/" : "");
    ws_print(out, "]");
    WS_EACH (line, step->body)
        if (ws_is_elementwise(line->op) || ws_is_reduction(line->op))
            ws_print(out, " %s", ws_ops[line->op].name);
    ws_print(out, ":");
    WS_EACH (access, step->accesses)
        dump_access(schedule, step, access, out);
}

void ws_schedule_dump(const ws_schedule *schedule, ws_text *out)
{
    size_t kernels = 0;
    WS_EACH (step, schedule->steps) {
        const ws_kernel *next = kernels < schedule->kernels.count ? &schedule->kernels.items[kernels] : NULL;
        if (next && next->first_step == step - schedule->steps.items) {
            ws_print(out, "kernel of %" PRId64 " tiles%s\n", ws_ceil_div(next->units, next->tile),
                     next->parallel ? ", parallel" : "");
            kernels++;
        }
        ws_print(out, "    ");
        ws_step_dump(schedule, step, out);
        ws_print(out, "\n");
    }
}
