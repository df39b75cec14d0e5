#include "runtime/bindings.h"

#include <stdlib.h>

static ws_buffer describe(const ws_schedule *schedule, const ws_bindings *bindings, char *arena_start,
                          const ws_access *access, ws_id value)
{
    const ws_storage *storage = ws_storage_of(schedule, access);
    char *start = storage->space == WS_IN_SLOT      ? bindings->buffers[storage->at]
                  : storage->space == WS_IN_SCALARS ? (char *)(bindings->scalars + storage->at)
                                                    : arena_start + storage->at;
    ws_buffer buffer = {
        .data = start, .dtype = storage->dtype, .shape = ws_shape_of(&schedule->graph, value)};
    if (access->offset) buffer.data = start + access->offset * ws_dtype_bytes(storage->dtype);
    /* An axis that addresses nothing gets the stride it would have in a contiguous tensor. */
    ws_row_major(&buffer.shape, buffer.strides);
    for (int axis = 0; axis < buffer.shape.rank; axis++)
        if (buffer.shape.sizes[axis] > 1) buffer.strides[axis] = access->strides[axis];
    return buffer;
}

ws_status ws_run_delegate(const ws_schedule *schedule, const ws_nest *nest, const ws_bindings *bindings,
                          char *arena_start)
{
    const ws_graph *graph = &schedule->graph;
    int count = (int)nest->accesses.count, operands = ws_operand_count(graph, nest->node);
    ws_buffer *buffers = malloc(((size_t)count + 1) * sizeof *buffers);
    if (!buffers) return WS_NO_MEMORY;
    for (int i = 0; i < count; i++)
        buffers[i] =
            describe(schedule, bindings, arena_start, &nest->accesses.items[i],
                     i < operands ? ws_operand(graph, nest->node, i) : nest->node + 1 + i - operands);
    bool succeeded = bindings->delegate(bindings->host, ws_attrs(graph, nest->node)[0], buffers, operands,
                                        buffers + operands, count - operands);
    free(buffers);
    return succeeded ? WS_OK : WS_NODE_FAILED;
}
