/* Gives the target's library the products that it takes, with operands that it can address. */
#include "passes/schedule/products.h"

#include <limits.h>
#include <stdlib.h>

#include "passes/schedule/loop.h"
#include "passes/schedule/passes.h"

enum { FARTHEST_READER = 32 };

/* The axes of a matrix whose elements lie side by side down its columns, if it is not transposed. */
static ws_blas_matrix matrix_of(const ws_nest *nest, const int64_t *sizes, const ws_access *access, int down,
                                int across)
{
    ws_blas_matrix matrix = {access, .transposed = sizes[down] != 1 && access->strides[down] != 1};
    const int inner = matrix.transposed ? across : down, outer = matrix.transposed ? down : across;
    matrix.leading = sizes[outer] == 1 ? sizes[inner] : access->strides[outer];
    for (int axis = 0; axis < nest->rank - 3; axis++)
        if (sizes[axis] != 1) matrix.batch_stride = access->strides[axis];
    return matrix;
}

/* A row-major result is the column-major product of the transposes, the other way round. */
ws_blas_gemm ws_blas_gemm_of(const ws_nest *call, const int64_t *sizes)
{
    const ws_access *operands = call->accesses.items;
    const int k = call->rank - 1, n = k - 1, m = k - 2;
    const bool swapped = sizes[n] == 1 || operands[WS_PRODUCT].strides[n] == 1;
    const int down = swapped ? n : m, across = swapped ? m : n;
    ws_blas_gemm gemm = {sizes[down],
                         sizes[across],
                         sizes[k],
                         1,
                         matrix_of(call, sizes, &operands[swapped ? WS_RIGHT : WS_LEFT], down, k),
                         matrix_of(call, sizes, &operands[swapped ? WS_LEFT : WS_RIGHT], k, across),
                         matrix_of(call, sizes, &operands[WS_PRODUCT], down, across)};
    for (int axis = 0; axis < m; axis++)
        gemm.batches = ws_times(gemm.batches, sizes[axis]);
    return gemm;
}

static bool has_even_batches(const ws_nest *nest, const ws_access *access, int64_t stride)
{
    for (int axis = nest->rank - 4; axis >= 0; axis--) {
        if (nest->sizes[axis] != 1 && access->strides[axis] != stride) return false;
        stride = ws_times(stride, nest->sizes[axis]);
    }
    return true;
}

static bool is_addressable(const ws_engine *engine, const ws_nest *nest, const ws_access *access, int down,
                           int across)
{
    const ws_blas_matrix matrix = matrix_of(nest, nest->sizes, access, down, across);
    const int inner = matrix.transposed ? across : down;
    return (nest->sizes[inner] == 1 || access->strides[inner] == 1) &&
           ws_is_surely_below(ws_minus(nest->sizes[inner], 1), matrix.leading) &&
           ws_typical(matrix.leading) <= INT_MAX &&
           (!engine->takes_batches || has_even_batches(nest, access, matrix.batch_stride));
}

/* Points the operand at a row-major copy, which `copy` fills or empties. */
static bool make_dense(ws_schedule *schedule, const ws_nest *product, ws_access *operand, int unused,
                       ws_nest *copy)
{
    *copy = ws_empty_loop(product->node, product->rank, product->sizes, 0);
    copy->sizes[unused] = 1;
    ws_access dense = {.writes = operand->writes};
    if (!ws_loop_add_buffer(schedule, copy, ws_storage_of(schedule, operand)->dtype, &dense) ||
        !ws_loop_add_move(schedule, copy, WS_OUTPUT, dense.writes ? dense : *operand,
                          dense.writes ? *operand : dense))
        return false;
    ws_loop_tidy(copy);
    *operand = dense;
    return true;
}

/* Leaves `*at` on the product. */
static bool make_call(ws_schedule *schedule, const ws_engine *engine, size_t *at)
{
    for (int which = WS_LEFT; which <= WS_PRODUCT; which++) {
        ws_nest *product = &schedule->nests.items[*at], copy;
        int k = product->rank - 1, n = k - 1, m = k - 2;
        const int axes[][3] = {{m, k, n}, {k, n, m}, {m, n, k}};
        ws_access *operand = &product->accesses.items[which];
        if (is_addressable(engine, product, operand, axes[which][0], axes[which][1])) continue;
        if (make_dense(schedule, product, operand, axes[which][2], &copy) &&
            ws_insert_nest(schedule, which == WS_PRODUCT ? *at + 1 : (*at)++, &copy))
            continue;
        ws_nest_free(&copy);
        return false;
    }
    ws_nest *call = &schedule->nests.items[*at];
    call->kind = WS_NEST_LIBRARY;
    while (call->accesses.count < WS_GEMM_OPERANDS)
        if (!WS_PUSH(call->accesses, (ws_access){.buffer = WS_NONE})) return false;
    return true;
}

int32_t *ws_count_uses(const ws_schedule *schedule)
{
    int32_t *uses = calloc(schedule->buffers.count + 1, sizeof *uses);
    if (!uses) return NULL;
    WS_EACH (nest, schedule->nests)
        WS_EACH_IN_MEMORY (access, nest->accesses)
            uses[access->buffer]++;
    return uses;
}

ws_nest *ws_sole_reader(const ws_schedule *schedule, const int32_t *uses, const ws_nest *product)
{
    const ws_access *result = &product->accesses.items[WS_PRODUCT];
    const ws_storage *buffer = ws_storage_of(schedule, result);
    if (buffer->space != WS_IN_ARENA || uses[result->buffer] != 2 || result->offset ||
        ws_access_elements(product, result) != buffer->elements)
        return NULL;
    const size_t first = (size_t)(product - schedule->nests.items) + 1;
    for (size_t at = first; at < schedule->nests.count && at < first + FARTHEST_READER; at++) {
        ws_nest *nest = &schedule->nests.items[at];
        if (ws_nest_is_fence(schedule, nest)) return NULL;
        WS_EACH (access, nest->accesses) {
            if (access->buffer != result->buffer) continue;
            const bool reads_all = nest->kind == WS_NEST_LOOP && !access->writes && !access->offset &&
                                   ws_access_is_full(nest, access) &&
                                   ws_nest_points(nest) == buffer->elements;
            return reads_all ? nest : NULL;
        }
        WS_EACH (access, nest->accesses)
            if (access->writes && ws_count_accesses(product, access->buffer)) return NULL;
    }
    return NULL;
}

/* Narrow operands have no generated code, and a rebuilt product must have it, to give the same bits twice. */
static bool is_taken(const ws_schedule *schedule, const ws_engine *engine, const int32_t *uses,
                     const ws_nest *product)
{
    const ws_dtype dtype = ws_storage_of(schedule, product->accesses.items)->dtype;
    if (ws_is_half(dtype) || product->in_order) return ws_is_half(dtype);
    const ws_nest *reader = ws_sole_reader(schedule, uses, product);
    const int64_t *sizes = product->sizes + product->rank - 3;
    return engine->takes(&(ws_offered_product){dtype, sizes[0], sizes[1], sizes[2],
                                               reader && ws_nest_overwrites(schedule, reader)});
}

bool ws_call_library(ws_schedule *schedule, const ws_target *target)
{
    if (!target->engine) return true;
    int32_t *uses = ws_count_uses(schedule);
    bool succeeded = uses != NULL;
    for (size_t at = 0; succeeded && at < schedule->nests.count; at++) {
        const ws_nest *nest = &schedule->nests.items[at];
        if (nest->kind == WS_NEST_GEMM && is_taken(schedule, target->engine, uses, nest))
            succeeded = make_call(schedule, target->engine, &at);
    }
    free(uses);
    return succeeded;
}
