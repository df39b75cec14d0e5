/* The passes that a GPU adds to those of passes/pipeline.c. */
#include "passes/pipeline.h"

#include <stdlib.h>

#include "kernels/cuda/schedule.h"
#include "passes/schedule/passes.h"

enum { SPARSEST_COPIED = 4 };

static ws_status refuse_foreign_nests(const ws_schedule *schedule, ws_error *error)
{
    WS_EACH (nest, schedule->nests) {
        bool whole = nest->cut == WS_NONE;
        WS_EACH_IN_MEMORY (access, nest->accesses)
            whole &= ws_storage_of(schedule, access)->space == WS_IN_SLOT ||
                     ws_storage_of(schedule, access)->space == WS_IN_ARENA;
        if (!whole || !ws_cuda_has_kernel(ws_op_of(&schedule->graph, nest->node)))
            return ws_fail(error, WS_UNSUPPORTED, "%s has no CUDA kernel",
                           ws_ops[ws_op_of(&schedule->graph, nest->node)].name);
    }
    return WS_OK;
}

/* A copy of a slot covers its whole span, so one that is written must have no gaps. */
static bool describe_slots(ws_cuda_schedule *cuda)
{
    const ws_schedule *schedule = &cuda->schedule;
    const ws_graph *graph = &schedule->graph;
    if (!(cuda->slots = calloc(schedule->buffers.count + 1, sizeof *cuda->slots))) return false;
    WS_EACH (nest, schedule->nests) {
        WS_EACH_IN_MEMORY (access, nest->accesses) {
            cuda->slots[access->buffer].written |= access->writes;
            cuda->slots[access->buffer].frozen |=
                nest->kind == WS_NEST_LIBRARY || ws_cuda_is_capturable(cuda, nest);
        }
    }
    WS_EACH (buffer, schedule->buffers) {
        if (buffer->space != WS_IN_SLOT) continue;
        ws_cuda_slot *slot = &cuda->slots[buffer - schedule->buffers.items];
        ws_shape shape = ws_shape_of(graph, buffer->node);
        ws_layout layout = ws_slot_layout(graph, buffer->node);
        int64_t elements = ws_shape_elements(&shape);
        slot->input = ws_op_of(graph, buffer->node) == WS_INPUT;
        slot->movable =
            !buffer->overlaps &&
            (slot->written ? buffer->elements == elements && ws_layout_distinct(&shape, &layout)
                           : ws_typical(buffer->elements) <= SPARSEST_COPIED * ws_typical(elements));
    }
    return true;
}

static bool takes_all(const ws_offered_product *product)
{
    (void)product;
    return true;
}

ws_status ws_cuda_schedule_graph(const ws_graph *graph, const ws_cuda_options *options,
                                 ws_cuda_schedule *cuda, ws_error *error)
{
    *cuda = (ws_cuda_schedule){.options = *options};
    const ws_engine cublas = {takes_all, .takes_beta = true, options->bias_epilogues, .takes_batches = true};
    ws_target target = {.threads = 1, .disabled = options->disabled, .engine = &cublas};
    ws_pipeline run = {graph, &cuda->schedule, .error = error, .checks_may_lag = true};
    if ((run.status = ws_schedule_graph(graph, &target, &cuda->schedule, error))) return run.status;
    if ((run.status = refuse_foreign_nests(&cuda->schedule, error))) return run.status;
    cuda->schedule.kernels.count = 0; /* launches take their place */

    if (!ws_after_pass(&run, "cuda-1-split", ws_cuda_split_long_reductions(cuda), NULL)) return run.status;
    if (!ws_after_pass(&run, "cuda-2-defer", ws_cuda_defer_small_updates(cuda), NULL)) return run.status;
    if (!ws_after_pass(&run, "cuda-3-launches", describe_slots(cuda) && ws_cuda_form_launches(cuda), NULL))
        return run.status;
    /* Buffers are placed afresh, since the nests of a launch run at once and so can hand none on. */
    target.disabled |= 1U << WS_FUSE_IN_PLACE;
    ws_after_pass(&run, "schedule", ws_place_buffers(&cuda->schedule, &target), NULL);
    return run.status;
}
