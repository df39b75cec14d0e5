/* Products as cuBLAS takes them: column-major, with at most one batch axis.
 *
 * On a GPU, a product's nest computes result = alpha * a b + beta * result + bias. Its accesses are those of
 * ws_gemm_operand; an absent one has no buffer, and then alpha is 1, and beta and the bias are 0. */
#pragma once

#include "kernels/cuda/schedule.h"

typedef enum { WS_LEFT, WS_RIGHT, WS_PRODUCT, WS_ALPHA, WS_BETA, WS_BIAS, WS_GEMM_OPERANDS } ws_gemm_operand;

typedef struct {
    const ws_access *access;
    bool transposed;
    int64_t leading, batch_stride;
} ws_blas_matrix;

/* c[m, n] = a[m, k] b[k, n]. The bias has m elements. */
typedef struct {
    int64_t m, n, k, batches;
    ws_blas_matrix a, b, c;
} ws_blas_gemm;

ws_blas_gemm ws_blas_gemm_of(const ws_nest *product);
