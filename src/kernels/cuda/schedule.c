#include "kernels/cuda/schedule.h"

#include <stdlib.h>

#include "passes/schedule/loop.h"

bool ws_cuda_add_buffer(ws_cuda_schedule *cuda, const ws_nest *loop, ws_dtype dtype, ws_access *access)
{
    ws_storage buffer = {.space = WS_IN_ARENA, .dtype = dtype, .elements = 1};
    access->buffer = (int32_t)cuda->schedule.buffers.count;
    for (int axis = loop->rank - 1; axis >= 0; axis--) {
        access->strides[axis] = loop->sizes[axis] > 1 ? buffer.elements : 0;
        buffer.elements *= loop->sizes[axis];
    }
    return WS_PUSH(cuda->schedule.buffers, buffer);
}

bool ws_cuda_add_move(const ws_cuda_schedule *cuda, ws_nest *loop, ws_op op, ws_access from, ws_access to)
{
    ws_instruction line = {
        .op = WS_INPUT, .dtype = ws_cuda_dtype(cuda, &from), .operands = {WS_NONE, WS_NONE, WS_NONE}};
    from.writes = false;
    to.writes = true;
    line.operands[0] = ws_loop_add(loop, line, &from);
    line.op = op;
    return line.operands[0] != WS_NONE && ws_loop_add(loop, line, &to) != WS_NONE;
}

int64_t ws_cuda_alignment(const ws_cuda_schedule *cuda, const ws_access *access)
{
    const ws_storage *buffer = &cuda->schedule.buffers.items[access->buffer];
    int64_t alignment = ws_dtype_bytes(buffer->dtype), offset = access->offset * alignment;
    bool known = buffer->space == WS_IN_ARENA || cuda->slots[access->buffer].movable;
    while (known && alignment < WS_CUDA_ALIGNMENT && offset % (2 * alignment) == 0)
        alignment *= 2;
    return alignment;
}

bool ws_cuda_check_waits(const ws_cuda_schedule *cuda, const ws_nest *nest)
{
    return nest->kind == WS_NEST_CHECK &&
           (cuda->options.blocking_checks || ws_cuda_dtype(cuda, nest->accesses.items) == WS_BOOL);
}

void ws_cuda_schedule_free(ws_cuda_schedule *cuda)
{
    ws_schedule_free(&cuda->schedule);
    free(cuda->slots);
    free(cuda->nests);
    free(cuda->jobs.items);
    free(cuda->launches.items);
    *cuda = (ws_cuda_schedule){0};
}
