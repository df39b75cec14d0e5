#include "kernels/cuda/schedule.h"

#include <stdlib.h>

int64_t ws_cuda_alignment(const ws_cuda_schedule *cuda, const ws_access *access)
{
    const ws_storage *buffer = &cuda->schedule.buffers.items[access->buffer];
    int64_t alignment = ws_dtype_bytes(buffer->dtype), offset = ws_times(access->offset, alignment);
    bool known = buffer->space == WS_IN_ARENA || cuda->slots[access->buffer].movable;
    while (known && alignment < WS_CUDA_ALIGNMENT && !ws_remainder(offset, 2 * alignment))
        alignment *= 2;
    return alignment;
}

bool ws_cuda_check_waits(const ws_cuda_schedule *cuda, const ws_nest *nest)
{
    return nest->kind == WS_NEST_CHECK &&
           (cuda->options.blocking_checks || ws_cuda_dtype(cuda, nest->accesses.items) == WS_BOOL);
}

bool ws_cuda_is_capturable(const ws_cuda_schedule *cuda, const ws_nest *nest)
{
    return nest->kind == WS_NEST_DELEGATE && cuda->options.capturable &&
           cuda->options.capturable[ws_attrs(&cuda->schedule.graph, nest->node)[0]];
}

void ws_cuda_schedule_free(ws_cuda_schedule *cuda)
{
    ws_schedule_free(&cuda->schedule);
    free(cuda->slots);
    free(cuda->nests);
    free(cuda->jobs.items);
    free(cuda->launches.items);
    free(cuda->sizes.numbers.items);
    *cuda = (ws_cuda_schedule){0};
}
