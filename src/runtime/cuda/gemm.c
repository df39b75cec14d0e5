#include "runtime/cuda/gemm.h"

#include <limits.h>

enum { HOPPER = 90 };

static const unsigned data_types[WS_DTYPE_COUNT] = {
    [WS_F16] = WS_CUDA_R_16F, [WS_BF16] = WS_CUDA_R_16BF, [WS_F32] = WS_CUDA_R_32F, [WS_F64] = WS_CUDA_R_64F};

/* What NVIDIA recommends. */
size_t ws_blas_workspace_bytes(const ws_gpu *gpu)
{
    return (size_t)(gpu->architecture >= HOPPER ? 32 : 4) << 20U;
}

void ws_blas_use(const ws_blas_setting *setting, ws_outcome *outcome)
{
    /* Setting the stream resets the workspace. */
    ws_gpu *gpu = setting->gpu;
    if (WS_CALL(outcome, cublasSetStream_v2, gpu->blas, setting->stream))
        (void)WS_CALL(outcome, cublasSetWorkspace_v2, gpu->blas, setting->workspace,
                      ws_blas_workspace_bytes(gpu));
}

static unsigned transposition(const ws_blas_matrix *matrix)
{
    return matrix->transposed ? WS_CUBLAS_OP_T : WS_CUBLAS_OP_N;
}

static void describe(const ws_gpu_gemm *product, uint32_t attribute, uint32_t value, ws_outcome *outcome)
{
    (void)WS_CALL(outcome, cublasLtMatmulDescSetAttribute, product->operation, attribute, &value,
                  sizeof value);
}

static void set_bias(const ws_gpu_gemm *product, const void *bias, ws_outcome *outcome)
{
    (void)WS_CALL(outcome, cublasLtMatmulDescSetAttribute, product->operation,
                  WS_CUBLASLT_MATMUL_DESC_BIAS_POINTER, (const void *)&bias, sizeof bias);
}

static bool choose_algorithm(ws_gpu *gpu, const ws_cuda_schedule *cuda, ws_gpu_gemm *product,
                             ws_outcome *outcome)
{
    ws_lt_preference preference = NULL;
    if (!WS_CALL(outcome, cublasLtMatmulPreferenceCreate, &preference)) return false;
    uint64_t room = ws_blas_workspace_bytes(gpu);
    (void)WS_CALL(outcome, cublasLtMatmulPreferenceSetAttribute, preference,
                  WS_CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &room, sizeof room);
    /* Unless it is told otherwise, it assumes 256 bytes. */
    const ws_blas_gemm *gemm = &product->gemm;
    const struct {
        unsigned attribute;
        const ws_access *access;
    } matrices[] = {{WS_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, gemm->a.access},
                    {WS_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, gemm->b.access},
                    {WS_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, gemm->c.access},
                    {WS_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, gemm->c.access}};
    for (size_t i = 0; i < sizeof matrices / sizeof *matrices; i++) {
        uint32_t alignment = (uint32_t)ws_cuda_alignment(cuda, matrices[i].access);
        (void)WS_CALL(outcome, cublasLtMatmulPreferenceSetAttribute, preference, matrices[i].attribute,
                      &alignment, sizeof alignment);
    }
    /* The heuristic looks only at how the bias's address is aligned. */
    set_bias(product,
             (const void *)(uintptr_t)ws_cuda_alignment(cuda, &product->nest->accesses.items[WS_BIAS]),
             outcome);
    int found = 0;
    if (!outcome->status) {
        const ws_lt_layout *layouts = product->layouts;
        unsigned status = ws_nvidia.cublasLtMatmulAlgoGetHeuristic(
            (ws_lt)gpu->blas, product->operation, layouts[0], layouts[1], layouts[2], layouts[2], preference,
            1, &product->choice, &found);
        if (status == WS_CUBLAS_STATUS_NOT_SUPPORTED)
            found = 0;
        else
            ws_nvidia_note(outcome, "cublasLtMatmulAlgoGetHeuristic", status);
    }
    return WS_CALL_ANYWAY(outcome, cublasLtMatmulPreferenceDestroy, preference) && found &&
           !product->choice.status;
}

static bool prepare_bias(ws_gpu *gpu, const ws_cuda_schedule *cuda, ws_gpu_gemm *product, ws_outcome *outcome)
{
    const ws_blas_gemm *gemm = &product->gemm;
    (void)WS_CALL(outcome, cublasLtMatmulDescCreate, &product->operation, product->compute_type,
                  product->result_type);
    describe(product, WS_CUBLASLT_MATMUL_DESC_TRANSA, transposition(&gemm->a), outcome);
    describe(product, WS_CUBLASLT_MATMUL_DESC_TRANSB, transposition(&gemm->b), outcome);
    describe(product, WS_CUBLASLT_MATMUL_DESC_EPILOGUE, WS_CUBLASLT_EPILOGUE_BIAS, outcome);
    const ws_blas_matrix *matrices[] = {&gemm->a, &gemm->b, &gemm->c};
    const int64_t shapes[][2] = {{gemm->m, gemm->k}, {gemm->k, gemm->n}, {gemm->m, gemm->n}};
    for (int i = 0; i < 3; i++) /* a layout has the shape that is stored, before any transposition */
        (void)WS_CALL(outcome, cublasLtMatrixLayoutCreate, &product->layouts[i], product->result_type,
                      (uint64_t)shapes[i][matrices[i]->transposed],
                      (uint64_t)shapes[i][!matrices[i]->transposed], matrices[i]->leading);
    return choose_algorithm(gpu, cuda, product, outcome);
}

bool ws_gpu_gemm_prepare(ws_gpu *gpu, const ws_cuda_schedule *cuda, const ws_nest *nest, bool tf32,
                         ws_gpu_gemm *product, ws_outcome *outcome)
{
    ws_dtype dtype = ws_cuda_dtype(cuda, nest->accesses.items);
    ws_blas_gemm gemm = ws_blas_gemm_of(nest, nest->sizes);
    *product = (ws_gpu_gemm){.nest = nest,
                             .gemm = gemm,
                             .operand_type = data_types[dtype],
                             .result_type = data_types[dtype == WS_F64 ? WS_F64 : WS_F32],
                             .compute_type = dtype == WS_F64           ? WS_CUBLAS_COMPUTE_64F
                                             : dtype == WS_F32 && tf32 ? WS_CUBLAS_COMPUTE_32F_FAST_TF32
                                                                       : WS_CUBLAS_COMPUTE_32F};
    const int64_t numbers[] = {gemm.m,         gemm.n,         gemm.k,        gemm.batches,
                               gemm.a.leading, gemm.b.leading, gemm.c.leading};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        if (!ws_assume_at_most(numbers[i], INT_MAX))
            outcome->status = ws_fail(&outcome->error, WS_UNSUPPORTED, "a product is too large for cuBLAS");
    if (!gpu->blas && !WS_CALL(outcome, cublasCreate_v2, &gpu->blas)) gpu->blas = NULL;
    if (outcome->status) return false;
    return nest->accesses.items[WS_BIAS].buffer == WS_NONE || prepare_bias(gpu, cuda, product, outcome);
}

void ws_gpu_gemm_enqueue(const ws_gpu_gemm *product, const ws_blas_setting *setting, void *const *operands,
                         ws_outcome *outcome)
{
    static const float singles[] = {1, 0};
    static const double doubles[] = {1, 0};
    const ws_blas_gemm *gemm = &product->gemm;
    const ws_access *accesses = product->nest->accesses.items;
    const void *a = operands[gemm->a.access - accesses], *b = operands[gemm->b.access - accesses];
    void *c = operands[WS_PRODUCT];
    ws_blas blas = setting->gpu->blas;
    if (product->operation) {
        set_bias(product, operands[WS_BIAS], outcome);
        (void)WS_CALL(outcome, cublasLtMatmul, (ws_lt)blas, product->operation, &singles[0], a,
                      product->layouts[0], b, product->layouts[1], &singles[1], c, product->layouts[2], c,
                      product->layouts[2], product->choice.algorithm, setting->workspace,
                      ws_blas_workspace_bytes(setting->gpu), setting->stream);
        return;
    }
    /* Factors on the host would be frozen into a captured graph. */
    bool wide = product->result_type == WS_CUDA_R_64F, on_device = product->nest->accumulates;
    const void *factors[2];
    for (int i = 0; i < 2; i++)
        factors[i] = !on_device               ? wide ? (const void *)&doubles[i] : &singles[i]
                     : operands[WS_ALPHA + i] ? operands[WS_ALPHA + i]
                     : wide                   ? setting->one64
                                              : setting->one32;
    (void)WS_CALL(outcome, cublasSetPointerMode_v2, blas,
                  on_device ? WS_CUBLAS_POINTER_MODE_DEVICE : WS_CUBLAS_POINTER_MODE_HOST);
    if (gemm->batches == 1)
        (void)WS_CALL(outcome, cublasGemmEx, blas, transposition(&gemm->a), transposition(&gemm->b),
                      (int)gemm->m, (int)gemm->n, (int)gemm->k, factors[0], a, product->operand_type,
                      (int)gemm->a.leading, b, product->operand_type, (int)gemm->b.leading, factors[1], c,
                      product->result_type, (int)gemm->c.leading, product->compute_type,
                      WS_CUBLAS_GEMM_DEFAULT);
    else
        (void)WS_CALL(outcome, cublasGemmStridedBatchedEx, blas, transposition(&gemm->a),
                      transposition(&gemm->b), (int)gemm->m, (int)gemm->n, (int)gemm->k, factors[0], a,
                      product->operand_type, (int)gemm->a.leading, gemm->a.batch_stride, b,
                      product->operand_type, (int)gemm->b.leading, gemm->b.batch_stride, factors[1], c,
                      product->result_type, (int)gemm->c.leading, gemm->c.batch_stride, (int)gemm->batches,
                      product->compute_type, WS_CUBLAS_GEMM_DEFAULT);
}

/* These free host memory only, and a failure leaves nothing to be done. */
void ws_gpu_gemm_free(ws_gpu_gemm *product)
{
    if (product->operation) (void)ws_nvidia.cublasLtMatmulDescDestroy(product->operation);
    for (int i = 0; i < 3; i++)
        if (product->layouts[i]) (void)ws_nvidia.cublasLtMatrixLayoutDestroy(product->layouts[i]);
    *product = (ws_gpu_gemm){0};
}
