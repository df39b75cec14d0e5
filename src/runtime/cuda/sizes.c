/* A program whose sizes vary is built once, with handles. Each run puts plain numbers in their places. */
#include <stdlib.h>
#include <string.h>

#include "runtime/cuda/parts.h"

static void note(ws_gpu_program *program, ws_size_list *numbers, int64_t *field)
{
    if (!ws_varies(*field)) return;
    numbers->failed |= !WS_PUSH(program->patched, field);
    ws_list_size(numbers, *field);
    *field = ws_at_example(*field);
}

static void note_product(ws_gpu_program *program, ws_size_list *numbers, ws_blas_gemm *gemm)
{
    int64_t *const fields[] = {&gemm->m,
                               &gemm->n,
                               &gemm->k,
                               &gemm->batches,
                               &gemm->a.leading,
                               &gemm->b.leading,
                               &gemm->c.leading,
                               &gemm->a.batch_stride,
                               &gemm->b.batch_stride,
                               &gemm->c.batch_stride};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        note(program, numbers, fields[i]);
}

bool ws_gpu_keep_sizes(ws_gpu_program *program, const ws_algebra *algebra)
{
    ws_cuda_schedule *cuda = &program->cuda;
    ws_size_list numbers = {0};
    WS_EACH (number, cuda->sizes.numbers)
        ws_list_size(&numbers, *number);
    for (int32_t word = 0; word < cuda->words; word++)
        note(program, &numbers, (int64_t *)&program->mail->table[word]);
    WS_EACH (entry, program->relocations)
        note(program, &numbers, &entry->offset);
    WS_EACH (slot, program->slots)
        note(program, &numbers, &slot->bytes);
    WS_EACH (launch, cuda->launches) {
        note(program, &numbers, &launch->blocks);
        note_product(program, &numbers, &program->gemms[launch - cuda->launches.items].gemm);
    }
    note(program, &numbers, &program->fixed_bytes);
    program->is_sized = true;
    const bool succeeded = ws_keep_sizes(&program->sizes, algebra, &cuda->schedule, &numbers);
    free(numbers.numbers.items);
    ws_settle_schedule(&cuda->schedule);
    return succeeded;
}

bool ws_gpu_resize(ws_gpu_program *program, const int64_t *symbols)
{
    ws_end_evaluation(&program->evaluation);
    if (ws_evaluate_sizes(&program->sizes, symbols, &program->evaluation) != WS_OK) return false;
    const int64_t *values = program->evaluation.values;
    const size_t in_kernels = program->cuda.sizes.numbers.count;
    memcpy((char *)program->mail + program->sizes_at, values, in_kernels * sizeof *values);
    for (size_t i = 0; i < program->patched.count; i++)
        *program->patched.items[i] = values[in_kernels + i];
    return true;
}

bool ws_gpu_fits(const ws_gpu_program *program, const int64_t *symbols)
{
    return !program->is_sized || ws_check_sizes(&program->sizes, symbols) == WS_OK;
}

bool ws_gpu_is_tuned_for(const ws_gpu_program *program, const int64_t *symbols)
{
    return ws_sizes_are_tuned_for(&program->sizes, symbols);
}
