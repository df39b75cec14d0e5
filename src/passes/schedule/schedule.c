#include "passes/schedule/schedule.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "passes/passes.h"

#define NAME(id, name) name,
const char *const ws_fusion_names[WS_FUSION_COUNT] = {WS_FUSIONS(NAME)};
const char *const ws_step_names[WS_STEP_KIND_COUNT] = {WS_STEP_KINDS(NAME)};

static ws_id *new_renaming(const ws_graph *graph)
{
    return calloc((size_t)ws_count(graph) + 1, sizeof(ws_id));
}

/* The passes from graph to graph. Gives the schedule its graph, and returns that graph's values or NULL. */
static ws_value *rewrite(const ws_graph *graph, const ws_target *target, ws_schedule *schedule)
{
    ws_graph simple = {0}, rebuilt = {0};
    ws_id *moved = NULL, *again = NULL, *kept = NULL;
    ws_value *values = NULL;
    /* clang-format off */
    if ((schedule->renamed = new_renaming(graph)) && ws_simplify(graph, target, &simple, schedule->renamed) &&
        (moved = new_renaming(&simple)) && (again = new_renaming(&simple)) &&
        ws_rebuild_late_values(&simple, target, &rebuilt, moved, again) &&
        (kept = new_renaming(&rebuilt)) && ws_prune(&rebuilt, &schedule->graph, kept))
        values = calloc((size_t)ws_count(&schedule->graph) + 1, sizeof *values);
    /* clang-format on */
    for (ws_id id = 0; values && id < ws_count(graph); id++)
        schedule->renamed[id] = kept[moved[schedule->renamed[id]]];
    for (ws_id id = 0; values && id < ws_count(&simple); id++) {
        ws_id first = kept[moved[id]], second = again[id] == WS_NONE ? WS_NONE : kept[again[id]];
        if (first != WS_NONE) values[first].original = true;
        if (first != WS_NONE && second != WS_NONE) values[first].repeated = values[second].repeated = true;
    }
    ws_graph_free(&simple);
    ws_graph_free(&rebuilt);
    free(moved);
    free(again);
    free(kept);
    return values;
}

ws_status ws_schedule_graph(const ws_graph *graph, const ws_target *target, ws_schedule *schedule,
                            ws_error *error)
{
    *schedule = (ws_schedule){0};
    ws_value *values = NULL;
    int32_t *epochs = NULL;
    /* clang-format off */
    bool succeeded = (values = rewrite(graph, target, schedule)) &&
                     ws_choose_layouts(&schedule->graph, values) &&
                     ws_choose_inlining(&schedule->graph, target, values) &&
                     ws_lower(schedule, target, values) &&
                     (epochs = calloc(schedule->steps.count + 1, sizeof *epochs)) &&
                     ws_order_steps(schedule, epochs) &&
                     ws_merge_loops(schedule, target, epochs) &&
                     ws_form_kernels(schedule, target) &&
                     ws_plan_memory(schedule, target);
    /* clang-format on */
    free(values);
    free(epochs);
    return succeeded ? WS_OK : ws_fail(error, WS_NO_MEMORY, "out of memory while scheduling a graph");
}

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

ws_status ws_parse_fusions(const char *names, unsigned *fusions, ws_error *error)
{
    *fusions = 0;
    while (names && *(names += strspn(names, ", "))) {
        size_t length = strcspn(names, ", ");
        unsigned named = length == 3 && !strncmp(names, "all", length) ? (1U << WS_FUSION_COUNT) - 1 : 0;
        for (int i = 0; i < WS_FUSION_COUNT; i++)
            if (strlen(ws_fusion_names[i]) == length && !strncmp(names, ws_fusion_names[i], length))
                named = 1U << i;
#define LISTED(id, name) ", " name
        if (!named)
            return ws_fail(error, WS_INVALID,
                           "no fusion is named \"%.*s\"; the names are all" WS_FUSIONS(LISTED), (int)length,
                           names);
        *fusions |= named;
        names += length;
    }
    return WS_OK;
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
    WS_EACH (kernel, schedule->kernels) {
        ws_print(out, "kernel of %" PRId64 " tiles%s\n", ws_ceil_div(kernel->units, kernel->tile),
                 kernel->parallel ? ", parallel" : "");
        for (int32_t at = kernel->first_step; at < kernel->first_step + kernel->step_count; at++) {
            ws_print(out, "    ");
            ws_step_dump(schedule, &schedule->steps.items[at], out);
            ws_print(out, "\n");
        }
    }
}
