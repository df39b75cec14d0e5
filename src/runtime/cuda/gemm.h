/* A scheduled product, ready for cuBLAS, or for cuBLASLt if it has a bias. The caller has entered the GPU. */
#pragma once

#include "kernels/cuda/schedule.h"
#include "passes/schedule/products.h"
#include "runtime/cuda/gpu.h"

typedef struct {
    const ws_nest *nest;
    ws_blas_gemm gemm;
    unsigned operand_type, result_type, compute_type;
    ws_lt_operation operation; /* with a bias; else NULL */
    ws_lt_layout layouts[3];
    ws_lt_choice choice;
} ws_gpu_gemm;

typedef struct {
    ws_gpu *gpu;
    ws_stream stream;
    char *workspace;           /* of ws_blas_workspace_bytes, on a multiple of 256 */
    const void *one32, *one64; /* in device memory */
} ws_blas_setting;

size_t ws_blas_workspace_bytes(const ws_gpu *gpu);
/* Comes before the products of a stream. It enqueues nothing. */
void ws_blas_use(const ws_blas_setting *setting, ws_outcome *outcome);

/* False if cuBLASLt has no algorithm for its bias, or on failure. Free the product either way. */
bool ws_gpu_gemm_prepare(ws_gpu *gpu, const ws_cuda_schedule *cuda, const ws_nest *nest, bool tf32,
                         ws_gpu_gemm *product, ws_outcome *outcome);
/* `operands` has an address for each ws_gemm_operand, or NULL. */
void ws_gpu_gemm_enqueue(const ws_gpu_gemm *product, const ws_blas_setting *setting, void *const *operands,
                         ws_outcome *outcome);
void ws_gpu_gemm_free(ws_gpu_gemm *product);
