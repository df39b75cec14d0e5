/* Gives each product operands that cuBLAS can address, and hands it the work of the loop that reads it where
 * it can do that for nothing: a bias, or a scaled addition to the tensor that the loop updates. */
#include "kernels/cuda/gemm.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "passes/schedule/loop.h"

enum { FARTHEST_READER = 32 };

/* Layouts. */

static bool is_column_major(const ws_nest *nest, const ws_access *access, int down, int across,
                            int64_t *leading)
{
    *leading = nest->sizes[across] == 1 ? nest->sizes[down] : access->strides[across];
    return (nest->sizes[down] == 1 || access->strides[down] == 1) && *leading >= nest->sizes[down] &&
           *leading <= INT_MAX;
}

/* False if cuBLAS cannot address it. */
static bool describe_matrix(const ws_nest *nest, const ws_access *access, int down, int across,
                            ws_blas_matrix *matrix)
{
    *matrix = (ws_blas_matrix){.access = access};
    int64_t batches = 1;
    for (int axis = nest->rank - 4; axis >= 0; axis--) {
        if (nest->sizes[axis] == 1) continue;
        if (batches == 1) matrix->batch_stride = access->strides[axis];
        if (access->strides[axis] != matrix->batch_stride * batches) return false;
        batches *= nest->sizes[axis];
    }
    matrix->transposed = !is_column_major(nest, access, down, across, &matrix->leading);
    return !matrix->transposed || is_column_major(nest, access, across, down, &matrix->leading);
}

/* A row-major result is the column-major product of the transposes, the other way round. */
ws_blas_gemm ws_blas_gemm_of(const ws_nest *product)
{
    const ws_access *operands = product->accesses.items;
    int k = product->rank - 1, down = k - 1, across = k - 2;
    ws_blas_gemm gemm = {.k = product->sizes[k], .batches = 1};
    describe_matrix(product, &operands[WS_PRODUCT], down, across, &gemm.c);
    bool swapped = !gemm.c.transposed;
    if (!swapped) describe_matrix(product, &operands[WS_PRODUCT], --down, ++across, &gemm.c);
    describe_matrix(product, &operands[swapped ? WS_RIGHT : WS_LEFT], down, k, &gemm.a);
    describe_matrix(product, &operands[swapped ? WS_LEFT : WS_RIGHT], k, across, &gemm.b);
    gemm.m = product->sizes[down];
    gemm.n = product->sizes[across];
    for (int axis = 0; axis < k - 2; axis++)
        gemm.batches *= product->sizes[axis];
    return gemm;
}

/* Points the operand at a row-major copy, which `copy` fills or empties. */
static bool make_dense(ws_cuda_schedule *cuda, const ws_nest *product, ws_access *operand, int unused,
                       ws_nest *copy)
{
    *copy = ws_empty_loop(product->node, product->rank, product->sizes, 0);
    copy->sizes[unused] = 1;
    ws_access dense = {.writes = operand->writes};
    if (!ws_cuda_add_buffer(cuda, copy, ws_cuda_dtype(cuda, operand), &dense) ||
        !ws_cuda_add_move(cuda, copy, WS_OUTPUT, dense.writes ? dense : *operand,
                          dense.writes ? *operand : dense))
        return false;
    ws_loop_tidy(copy);
    *operand = dense;
    return true;
}

/* Leaves `*at` on the product. */
static bool make_addressable(ws_cuda_schedule *cuda, size_t *at)
{
    ws_schedule *schedule = &cuda->schedule;
    for (int which = WS_LEFT; which <= WS_PRODUCT; which++) {
        if (!WS_RESERVE(schedule->nests, 1)) return false;
        ws_nest *product = &schedule->nests.items[*at], copy;
        int k = product->rank - 1, n = k - 1, m = k - 2;
        const int axes[][3] = {{m, k, n}, {k, n, m}, {m, n, k}};
        ws_access *operand = &product->accesses.items[which];
        if (describe_matrix(product, operand, axes[which][0], axes[which][1], &(ws_blas_matrix){0})) continue;
        if (!make_dense(cuda, product, operand, axes[which][2], &copy)) {
            ws_nest_free(&copy);
            return false;
        }
        size_t place = which == WS_PRODUCT ? *at + 1 : (*at)++;
        memmove(&schedule->nests.items[place + 1], &schedule->nests.items[place],
                (schedule->nests.count++ - place) * sizeof copy);
        schedule->nests.items[place] = copy;
    }
    while (schedule->nests.items[*at].accesses.count < WS_GEMM_OPERANDS)
        if (!WS_PUSH(schedule->nests.items[*at].accesses, (ws_access){.buffer = WS_NONE})) return false;
    return true;
}

/* Folding. */

typedef struct {
    ws_nest *product, *loop;
    const ws_access *made; /* the loop's load of the product */
} pair;

static int count_readers(const ws_nest *loop, int32_t number)
{
    int count = 0;
    WS_EACH (line, loop->body)
        for (int i = 0; i < 3; i++)
            count += line->operands[i] == number;
    return count;
}

static int count_accesses(const ws_nest *nest, int32_t buffer)
{
    int count = 0;
    WS_EACH (access, nest->accesses)
        count += access->buffer == buffer;
    return count;
}

static const ws_access *loaded_by(const ws_nest *loop, int32_t number)
{
    const ws_instruction *line = &loop->body.items[number];
    return line->op == WS_INPUT ? &loop->accesses.items[line->access] : NULL;
}

static bool is_laid_out_alike(const ws_access *a, const ws_access *b)
{
    return !memcmp(a->strides, b->strides, sizeof a->strides);
}

typedef struct {
    const ws_access *tensor, *factor; /* either may be NULL */
} term;

/* A line that only one other reads, and that is a load or a load times a number in memory. */
static term term_at(const ws_nest *loop, int32_t number)
{
    const ws_instruction *line = &loop->body.items[number];
    if (count_readers(loop, number) != 1) return (term){0};
    for (int side = 0; line->op == WS_MUL && side < 2; side++) {
        const ws_access *factor = loaded_by(loop, line->operands[side]);
        if (factor && ws_access_elements(loop, factor) == 1 &&
            count_readers(loop, line->operands[!side]) == 1)
            return (term){loaded_by(loop, line->operands[!side]), factor};
    }
    return (term){loaded_by(loop, number), NULL};
}

static void give_operand(const pair *both, ws_gemm_operand which, const ws_access *access)
{
    if (!access) return;
    both->product->accesses.items[which].buffer = access->buffer;
    both->product->accesses.items[which].offset = access->offset;
}

static bool fold_bias(const pair *both, const ws_access *store, term added)
{
    const ws_nest *loop = both->loop;
    ws_blas_gemm gemm = ws_blas_gemm_of(both->product);
    if (loop->body.count != 4 || loop->rank != 2 || gemm.batches != 1 || loop->sizes[1] != gemm.m ||
        both->made->strides[1] != 1 || added.tensor->strides[0] || added.tensor->strides[1] != 1)
        return false;
    give_operand(both, WS_BIAS, added.tensor);
    give_operand(both, WS_PRODUCT, store);
    return true;
}

static bool fold_update(const pair *both, const ws_access *store, term made, term added)
{
    if (!ws_access_same(added.tensor, store) || count_accesses(both->loop, store->buffer) != 2) return false;
    give_operand(both, WS_ALPHA, made.factor);
    give_operand(both, WS_BETA, added.factor);
    give_operand(both, WS_PRODUCT, store);
    both->product->accumulates = true;
    return true;
}

/* The store whose value the product now writes itself, or NULL. */
static const ws_instruction *fold(const ws_cuda_schedule *cuda, const pair *both)
{
    const ws_nest *loop = both->loop;
    bool takes_bias =
        cuda->options.bias_epilogues && ws_cuda_dtype(cuda, both->product->accesses.items) == WS_F32;
    WS_EACH (line, loop->body) {
        if (line->op != WS_OUTPUT) continue;
        const ws_access *store = &loop->accesses.items[line->access];
        const ws_instruction *sum = &loop->body.items[line->operands[0]];
        if (sum->op != WS_ADD || !is_laid_out_alike(store, both->made) ||
            count_accesses(both->product, store->buffer))
            continue;
        for (int side = 0; side < 2; side++) {
            term made = term_at(loop, sum->operands[side]), added = term_at(loop, sum->operands[!side]);
            if (made.tensor != both->made || !added.tensor) continue;
            if (fold_update(both, store, made, added) || (takes_bias && fold_bias(both, store, added)))
                return line;
        }
    }
    return NULL;
}

/* Makes the loop load what it stored, and drops the lines that computed it. */
static bool take_from_memory(ws_cuda_schedule *cuda, ws_nest *loop, const ws_instruction *store)
{
    ws_access stored = loop->accesses.items[store->access];
    bool *needed = malloc(cuda->schedule.buffers.count);
    stored.writes = false;
    bool succeeded = needed && WS_PUSH(loop->accesses, stored);
    if (succeeded) {
        loop->body.items[store->operands[0]] = (ws_instruction){.op = WS_INPUT,
                                                                .dtype = store->dtype,
                                                                .operands = {WS_NONE, WS_NONE, WS_NONE},
                                                                .access = (int32_t)loop->accesses.count - 1};
        memset(needed, true, cuda->schedule.buffers.count);
        needed[stored.buffer] = false;
        succeeded = ws_loop_drop_stores(loop, needed);
    }
    free(needed);
    return succeeded;
}

/* The loop that alone reads all of the product, if the product can wait until just before it. */
static bool find_reader(const ws_schedule *schedule, const int32_t *uses, pair *both)
{
    const ws_access *result = &both->product->accesses.items[WS_PRODUCT];
    const ws_storage *buffer = &schedule->buffers.items[result->buffer];
    if (buffer->space != WS_IN_ARENA || uses[result->buffer] != 2 || result->offset ||
        ws_access_elements(both->product, result) != buffer->elements)
        return false;
    const ws_nest *end = schedule->nests.items + schedule->nests.count;
    for (ws_nest *nest = both->product + 1; nest < end && nest <= both->product + FARTHEST_READER; nest++) {
        if (ws_nest_is_fence(schedule, nest)) return false;
        WS_EACH (access, nest->accesses) {
            if (access->buffer != result->buffer) continue;
            *both = (pair){both->product, nest, access};
            return nest->kind == WS_NEST_LOOP && !access->writes && !access->offset &&
                   ws_access_is_full(nest, access) && ws_nest_points(nest) == buffer->elements;
        }
        WS_EACH (access, nest->accesses)
            if (access->writes && count_accesses(both->product, access->buffer)) return false;
    }
    return false;
}

static bool fold_loops(ws_cuda_schedule *cuda)
{
    ws_schedule *schedule = &cuda->schedule;
    int32_t *uses = calloc(schedule->buffers.count + 1, sizeof *uses);
    if (!uses) return false;
    WS_EACH (nest, schedule->nests)
        WS_EACH_IN_MEMORY (access, nest->accesses)
            uses[access->buffer]++;
    bool succeeded = true;
    for (size_t at = schedule->nests.count; succeeded && at-- > 0;) {
        pair both = {.product = &schedule->nests.items[at]};
        if (both.product->kind != WS_NEST_GEMM || !find_reader(schedule, uses, &both)) continue;
        const ws_instruction *store = fold(cuda, &both);
        if (!store) continue;
        ws_nest product = *both.product;
        product.fusions |= 1U << (product.accumulates ? WS_FUSE_PANEL_UPDATE : WS_FUSE_EPILOGUE);
        uses[product.accesses.items[WS_PRODUCT].buffer] = INT32_MAX;
        succeeded = take_from_memory(cuda, both.loop, store);
        memmove(both.product, both.product + 1, (size_t)(both.loop - both.product - 1) * sizeof product);
        both.loop[-1] = product;
        if (both.loop->accesses.count) continue;
        ws_nest_free(both.loop);
        memmove(both.loop, both.loop + 1,
                (size_t)(schedule->nests.items + --schedule->nests.count - both.loop) * sizeof product);
    }
    free(uses);
    return succeeded;
}

bool ws_cuda_prepare_gemms(ws_cuda_schedule *cuda)
{
    for (size_t at = 0; at < cuda->schedule.nests.count; at++)
        if (cuda->schedule.nests.items[at].kind == WS_NEST_GEMM && !make_addressable(cuda, &at)) return false;
    return cuda->options.disabled >> WS_FUSE_EPILOGUE & 1 || fold_loops(cuda);
}
