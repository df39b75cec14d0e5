#include "runtime/bindings.h"

#include <stdlib.h>
#include <string.h>

/* The numbers that describe one access. */
enum { AT, OFFSET, SIZES, STRIDES = SIZES + WS_MAX_RANK, NUMBERS = STRIDES + WS_MAX_RANK };

static ws_id value_of(const ws_graph *graph, const ws_nest *nest, int access)
{
    int operands = ws_operand_count(graph, nest->node);
    return access < operands ? ws_operand(graph, nest->node, access) : nest->node + 1 + access - operands;
}

static void find_numbers(const ws_schedule *schedule, const ws_nest *nest, int number,
                         int64_t numbers[NUMBERS])
{
    const ws_access *access = &nest->accesses.items[number];
    const ws_shape shape = ws_shape_of(&schedule->graph, value_of(&schedule->graph, nest, number));
    numbers[AT] = ws_storage_of(schedule, access)->at;
    numbers[OFFSET] = access->offset;
    memcpy(numbers + SIZES, shape.sizes, sizeof shape.sizes);
    memcpy(numbers + STRIDES, access->strides, sizeof shape.sizes);
}

void ws_list_delegate(const ws_schedule *schedule, const ws_nest *nest, ws_size_list *list)
{
    for (int access = 0; access < (int)nest->accesses.count; access++) {
        int64_t numbers[NUMBERS];
        find_numbers(schedule, nest, access, numbers);
        for (int i = 0; i < NUMBERS; i++)
            ws_list_size(list, numbers[i]);
    }
}

static ws_buffer describe(const ws_storage *storage, int rank, const ws_bindings *bindings, char *arena_start,
                          const int64_t *numbers)
{
    char *start = storage->space == WS_IN_SLOT      ? bindings->buffers[numbers[AT]]
                  : storage->space == WS_IN_SCALARS ? (char *)(bindings->scalars + numbers[AT])
                                                    : arena_start + numbers[AT];
    ws_buffer buffer = {.data = start, .dtype = storage->dtype, .shape.rank = rank};
    memcpy(buffer.shape.sizes, numbers + SIZES, sizeof buffer.shape.sizes);
    if (numbers[OFFSET]) buffer.data = start + numbers[OFFSET] * ws_dtype_bytes(storage->dtype);
    /* An axis that addresses nothing gets the stride it would have in a contiguous tensor. */
    ws_row_major(&buffer.shape, buffer.strides);
    for (int axis = 0; axis < rank; axis++)
        if (buffer.shape.sizes[axis] > 1) buffer.strides[axis] = numbers[STRIDES + axis];
    return buffer;
}

ws_status ws_run_delegate(const ws_schedule *schedule, const ws_nest *nest, const ws_bindings *bindings,
                          char *arena_start, const int64_t *numbers)
{
    const ws_graph *graph = &schedule->graph;
    int count = (int)nest->accesses.count, operands = ws_operand_count(graph, nest->node);
    ws_buffer *buffers = malloc(((size_t)count + 1) * sizeof *buffers);
    if (!buffers) return WS_NO_MEMORY;
    for (int i = 0; i < count; i++) {
        int64_t fixed[NUMBERS];
        if (!numbers) find_numbers(schedule, nest, i, fixed);
        buffers[i] = describe(ws_storage_of(schedule, &nest->accesses.items[i]),
                              ws_at(graph, value_of(graph, nest, i))->rank, bindings, arena_start,
                              numbers ? numbers + (ptrdiff_t)i * NUMBERS : fixed);
    }
    bool succeeded = bindings->delegate(bindings->host, ws_attrs(graph, nest->node)[0], buffers, operands,
                                        buffers + operands, count - operands);
    free(buffers);
    return succeeded ? WS_OK : WS_NODE_FAILED;
}
