/* Library calls: the products that oneDNN or cuBLAS computes.
 *
 * Such a nest computes result = alpha * a b + beta * result + bias. Its accesses are those of
 * ws_gemm_operand; an absent one has no buffer. Then alpha is 1 and the bias is 0, and beta is 1 if the nest
 * accumulates, and else 0. */
#pragma once

#include "passes/schedule/schedule.h"

typedef enum { WS_LEFT, WS_RIGHT, WS_PRODUCT, WS_ALPHA, WS_BETA, WS_BIAS, WS_GEMM_OPERANDS } ws_gemm_operand;

typedef struct {
    const ws_access *access;
    bool transposed;
    int64_t leading, batch_stride;
} ws_blas_matrix;

/* c[m, n] = a[m, k] b[k, n], column-major as in BLAS. The bias has m elements. */
typedef struct {
    int64_t m, n, k, batches;
    ws_blas_matrix a, b, c;
} ws_blas_gemm;

/* `sizes` are the nest's, or those of a tile of it. */
ws_blas_gemm ws_blas_gemm_of(const ws_nest *call, const int64_t *sizes);

/* The loop that alone reads all of a product, if the product can wait until just before it; or NULL. `uses`
 * counts the accesses of each buffer. */
ws_nest *ws_sole_reader(const ws_schedule *schedule, const int32_t *uses, const ws_nest *product);
int32_t *ws_count_uses(const ws_schedule *schedule); /* NULL if memory runs out */
