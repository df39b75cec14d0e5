#include "kernels/cuda/plan.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/cuda/walk.h"
#include "passes/passes.h"
#include "passes/schedule/loop.h"

enum { WANTED_BLOCKS = 512, LEAST_SPLIT_POINTS = 8192, SMALL_UPDATE = 16384, SPARSEST_COPIED = 4 };

bool ws_cuda_add_buffer(ws_cuda_plan *plan, const ws_step *loop, ws_dtype dtype, ws_access *access)
{
    ws_storage buffer = {.space = WS_IN_ARENA, .dtype = dtype, .elements = 1};
    access->buffer = (int32_t)plan->schedule.buffers.count;
    for (int axis = loop->rank - 1; axis >= 0; axis--) {
        access->strides[axis] = loop->sizes[axis] > 1 ? buffer.elements : 0;
        buffer.elements *= loop->sizes[axis];
    }
    return WS_PUSH(plan->schedule.buffers, buffer);
}

bool ws_cuda_add_transfer(const ws_cuda_plan *plan, ws_step *loop, ws_op op, ws_access from, ws_access to)
{
    ws_instruction line = {
        .op = WS_INPUT, .dtype = ws_cuda_dtype(plan, &from), .operands = {WS_NONE, WS_NONE, WS_NONE}};
    from.writes = false;
    to.writes = true;
    line.operands[0] = ws_loop_add(loop, line, &from);
    line.op = op;
    return line.operands[0] != WS_NONE && ws_loop_add(loop, line, &to) != WS_NONE;
}

int64_t ws_cuda_alignment(const ws_cuda_plan *plan, const ws_access *access)
{
    const ws_storage *buffer = &plan->schedule.buffers.items[access->buffer];
    int64_t alignment = ws_dtype_bytes(buffer->dtype), offset = access->offset * alignment;
    bool known = buffer->space == WS_IN_ARENA || plan->slots[access->buffer].movable;
    while (known && alignment < WS_CUDA_ALIGNMENT && offset % (2 * alignment) == 0)
        alignment *= 2;
    return alignment;
}

bool ws_cuda_check_waits(const ws_cuda_plan *plan, const ws_step *step)
{
    return step->kind == WS_STEP_CHECK &&
           (plan->options.blocking_checks || ws_cuda_dtype(plan, step->accesses.items) == WS_BOOL);
}

static ws_status refuse_foreign_steps(const ws_schedule *schedule, ws_error *error)
{
    WS_EACH (step, schedule->steps) {
        bool whole = step->cut == WS_NONE && !step->accumulates;
        WS_EACH_IN_MEMORY (access, step->accesses)
            whole &= schedule->buffers.items[access->buffer].space == WS_IN_SLOT ||
                     schedule->buffers.items[access->buffer].space == WS_IN_ARENA;
        if (!whole || step->kind == WS_STEP_SLIDING)
            return ws_fail(error, WS_UNSUPPORTED, "%s has no CUDA kernel",
                           ws_ops[ws_op_of(&schedule->graph, step->node)].name);
    }
    return WS_OK;
}

/* A copy of a slot covers its whole span, so one that is written must have no gaps. */
static bool describe_slots(ws_cuda_plan *plan)
{
    const ws_schedule *schedule = &plan->schedule;
    const ws_graph *graph = &schedule->graph;
    int64_t slot_count = 0;
    WS_EACH (buffer, schedule->buffers)
        if (buffer->space == WS_IN_SLOT && buffer->at >= slot_count) slot_count = buffer->at + 1;
    ws_id *nodes = calloc((size_t)slot_count + 1, sizeof *nodes);
    plan->slots = calloc(schedule->buffers.count + 1, sizeof *plan->slots);
    if (!nodes || !plan->slots) {
        free(nodes);
        return false;
    }
    for (ws_id id = 0; id < ws_count(graph); id++)
        if ((ws_op_of(graph, id) == WS_INPUT || ws_op_of(graph, id) == WS_OUTPUT) &&
            ws_attrs(graph, id)[0] < slot_count)
            nodes[ws_attrs(graph, id)[0]] = id;
    WS_EACH (step, schedule->steps)
        WS_EACH (access, step->accesses)
            if (access->writes) plan->slots[access->buffer].written = true;
    WS_EACH (buffer, schedule->buffers) {
        if (buffer->space != WS_IN_SLOT) continue;
        ws_cuda_slot *slot = &plan->slots[buffer - schedule->buffers.items];
        ws_shape shape = ws_shape_of(graph, nodes[buffer->at]);
        ws_layout layout = ws_slot_layout(graph, nodes[buffer->at]);
        int64_t elements = ws_shape_elements(&shape);
        slot->input = ws_op_of(graph, nodes[buffer->at]) == WS_INPUT;
        slot->movable = !buffer->overlaps &&
                        (slot->written ? buffer->elements == elements && ws_layout_distinct(&shape, &layout)
                                       : buffer->elements <= SPARSEST_COPIED * elements);
    }
    free(nodes);
    return true;
}

/* Long reductions. */

/* How many parts `*axis` should be split into so that the step fills the GPU. */
static int64_t choose_split(const ws_cuda_plan *plan, const ws_step *step, int *axis)
{
    if (step->kind != WS_STEP_LOOP || !step->reduced || step->rank == WS_MAX_AXES) return 1;
    ws_cuda_walk walk = ws_cuda_walk_of(plan, step);
    int64_t blocks = ws_ceil_div(walk.kept.points, ws_cuda_block_items(&walk)), best = 1;
    int64_t wanted = ws_step_points(step) / LEAST_SPLIT_POINTS;
    wanted = (wanted < WANTED_BLOCKS ? wanted : WANTED_BLOCKS) / blocks;
    for (int i = 0; wanted >= 4 && i < walk.inner.count; i++) {
        int64_t size = step->sizes[walk.inner.axes[i]];
        bool in_packs = walk.inner.axes[i] == step->rank - 1 && size % WS_CUDA_LANES == 0;
        for (int64_t parts = wanted; parts > best; parts--) {
            if (size % (in_packs ? parts * WS_CUDA_LANES : parts)) continue;
            best = parts;
            *axis = walk.inner.axes[i];
        }
    }
    return best;
}

static void prepend(int64_t *numbers, int count, int64_t first)
{
    memmove(numbers + 1, numbers, (size_t)count * sizeof *numbers);
    numbers[0] = first;
}

/* The parts become a kept axis of `step`, and `total` reduces them. */
static bool split_reduction(ws_cuda_plan *plan, ws_step *step, int axis, int64_t parts, ws_step *total)
{
    step->sizes[axis] /= parts;
    WS_EACH (access, step->accesses)
        prepend(access->strides, step->rank, access->strides[axis] * step->sizes[axis]);
    prepend(step->sizes, step->rank++, parts);
    step->reduced <<= 1;
    *total =
        (ws_step){.kind = WS_STEP_LOOP, .node = step->node, .rank = step->rank, .reduced = 1, .cut = WS_NONE};
    ws_access partial = {.writes = true};
    for (int i = 0; i < step->rank; i++)
        total->sizes[i] = step->reduced >> i & 1 ? 1 : step->sizes[i];
    WS_EACH (line, step->body) {
        if (!ws_is_reduction(line->op)) continue;
        ws_access *result = &step->accesses.items[line->access];
        if (!ws_cuda_add_buffer(plan, total, line->dtype, &partial) ||
            !ws_cuda_add_transfer(plan, total, line->op, partial, *result))
            return false;
        *result = partial;
    }
    ws_loop_tidy(total);
    return true;
}

static bool split_long_reductions(ws_cuda_plan *plan)
{
    ws_schedule *schedule = &plan->schedule;
    for (size_t at = 0; at < schedule->steps.count; at++) {
        int axis = 0;
        int64_t parts = choose_split(plan, &schedule->steps.items[at], &axis);
        if (parts == 1) continue;
        if (!WS_RESERVE(schedule->steps, 1)) return false;
        ws_step *step = &schedule->steps.items[at];
        memmove(step + 2, step + 1, (schedule->steps.count++ - at - 1) * sizeof *step);
        if (!split_reduction(plan, step, axis, parts, step + 1)) return false;
    }
    return true;
}

/* Moves the small updates that nothing waits for to the end, where they share one launch and one function. */
static bool defer_small_updates(ws_cuda_plan *plan)
{
    enum { READ = 1, WRITTEN = 2 };
    ws_schedule *schedule = &plan->schedule;
    WS_EACH (buffer, schedule->buffers)
        if (buffer->overlaps) return true;
    size_t count = schedule->steps.count, deferred = 0;
    char *later = calloc(schedule->buffers.count + 1, 1);
    ws_step *steps = schedule->steps.items, *moved = malloc((count + 1) * sizeof *moved);
    for (size_t at = count; later && moved && at-- > 0;) {
        const ws_step *step = &steps[at];
        bool waits = step->kind == WS_STEP_LOOP && !step->reduced && ws_step_points(step) <= SMALL_UPDATE &&
                     ws_step_overwrites(schedule, step);
        WS_EACH_IN_MEMORY (access, step->accesses)
            waits &= !(later[access->buffer] & (access->writes ? READ | WRITTEN : WRITTEN));
        WS_EACH (access, step->accesses)
            if (!waits && access->buffer != WS_NONE) later[access->buffer] |= access->writes ? WRITTEN : READ;
        if (waits)
            moved[count - ++deferred] = *step;
        else
            steps[at + deferred] = *step;
    }
    bool succeeded = later && moved;
    if (deferred) {
        memmove(steps, steps + deferred, (count - deferred) * sizeof *steps);
        memcpy(steps + count - deferred, moved + count - deferred, deferred * sizeof *steps);
    }
    free(later);
    free(moved);
    return succeeded;
}

ws_status ws_cuda_plan_graph(const ws_graph *graph, const ws_cuda_options *options, ws_cuda_plan *plan,
                             ws_error *error)
{
    *plan = (ws_cuda_plan){.options = *options};
    ws_target target = {.threads = 1, .disabled = options->disabled};
    ws_status status = ws_schedule_graph(graph, &target, &plan->schedule, error);
    if (status == WS_OK) status = refuse_foreign_steps(&plan->schedule, error);
    if (status != WS_OK) return status;
    /* Memory is planned afresh, since the steps of a launch run at once and so can hand none on. */
    target.disabled |= 1U << WS_FUSE_IN_PLACE;
    /* clang-format off */
    bool succeeded = ws_cuda_prepare_products(plan) &&
                     split_long_reductions(plan) &&
                     defer_small_updates(plan) &&
                     describe_slots(plan) &&
                     ws_cuda_form_launches(plan) &&
                     ws_plan_memory(&plan->schedule, &target);
    /* clang-format on */
    return succeeded ? WS_OK : ws_fail(error, WS_NO_MEMORY, "out of memory while planning a graph for CUDA");
}

void ws_cuda_plan_free(ws_cuda_plan *plan)
{
    ws_schedule_free(&plan->schedule);
    free(plan->slots);
    free(plan->steps);
    free(plan->jobs.items);
    free(plan->launches.items);
    *plan = (ws_cuda_plan){0};
}
