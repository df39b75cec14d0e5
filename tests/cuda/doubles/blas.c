/* cuBLAS and cuBLASLt: column-major, with their rules on leading dimensions, types, pointer modes, alignment
 * and workspace. TF32 really drops its bits. */
#include <cublasLt.h>
#include <cublas_v2.h>
#include <stdlib.h>
#include <string.h>

#include "doubles.h"

enum { WORKSPACE_ALIGNMENT = 256, SCRIBBLED_BYTES = 4096, ALGORITHM = 0xA160 };

struct cublasContext {
    cudaStream_t stream;
    void *workspace;
    size_t workspace_bytes;
    cublasPointerMode_t mode;
};

typedef struct {
    const void *data;
    cudaDataType type;
    bool transposed;
    int64_t leading, stride;
} matrix;

typedef struct {
    int64_t m, n, k, batches;
    matrix a, b, c;
    cublasComputeType_t compute;
    double factors[2];             /* alpha and beta, as the call found them on the host */
    const void *device_factors[2]; /* or where they are when it runs */
    const void *bias;
    void *workspace;
    size_t workspace_bytes;
} gemm;

#define BLAS_MAY_FAIL MAY_FAIL(CUBLAS_STATUS_ALLOC_FAILED, CUBLAS_STATUS_INTERNAL_ERROR)

static size_t size_of(cudaDataType type)
{
    return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2;
}

static double element(const void *data, cudaDataType type, int64_t at, bool tf32)
{
    if (type == CUDA_R_64F) return ((const double *)data)[at];
    if (type == CUDA_R_16F) return ((const _Float16 *)data)[at];
    uint32_t bits =
        type == CUDA_R_32F ? ((const uint32_t *)data)[at] : (uint32_t)((const uint16_t *)data)[at] << 16U;
    float value = 0;
    if (tf32) bits = (bits + 0x1000U) & ~0x1FFFU;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static size_t span_of(const matrix *x, int64_t rows, int64_t columns, int64_t batches)
{
    int64_t down = x->transposed ? columns : rows, across = x->transposed ? rows : columns;
    REQUIRE(x->leading >= down && x->stride >= 0 && (uintptr_t)x->data % size_of(x->type) == 0);
    return (size_t)((batches - 1) * x->stride + (across - 1) * x->leading + down) * size_of(x->type);
}

static void *reach(const matrix *x, int64_t rows, int64_t columns, int64_t batch)
{
    return doubles_reach((const char *)x->data + batch * x->stride * (int64_t)size_of(x->type),
                         span_of(x, rows, columns, 1));
}

static double *unpack(const gemm *call, const matrix *x, int64_t rows, int64_t columns, int64_t batch)
{
    const void *data = reach(x, rows, columns, batch);
    double *dense = malloc((size_t)(rows * columns) * sizeof *dense);
    REQUIRE(dense);
    for (int64_t j = 0; j < columns; j++)
        for (int64_t i = 0; i < rows; i++)
            dense[i + j * rows] =
                element(data, x->type, x->transposed ? j + i * x->leading : i + j * x->leading,
                        call->compute == CUBLAS_COMPUTE_32F_FAST_TF32);
    return dense;
}

static void multiply(const gemm *call, int64_t batch, double alpha, double beta)
{
    double *a = unpack(call, &call->a, call->m, call->k, batch),
           *b = unpack(call, &call->b, call->k, call->n, batch);
    double *restrict column = malloc((size_t)call->m * sizeof *column);
    void *c = reach(&call->c, call->m, call->n, batch);
    const float *bias = call->bias ? doubles_reach(call->bias, (size_t)call->m * sizeof *bias) : NULL;
    REQUIRE(column);
    for (int64_t j = 0; j < call->n; j++) {
        memset(column, 0, (size_t)call->m * sizeof *column);
        for (int64_t l = 0; l < call->k; l++)
            for (int64_t i = 0; i < call->m; i++)
                column[i] += a[i + l * call->m] * b[l + j * call->k];
        for (int64_t i = 0, at = j * call->c.leading; i < call->m; i++, at++) {
            double value = alpha * column[i] + (beta != 0 ? beta * element(c, call->c.type, at, false) : 0) +
                           (bias ? bias[i] : 0);
            if (call->c.type == CUDA_R_64F)
                ((double *)c)[at] = value;
            else
                ((float *)c)[at] = (float)value;
        }
    }
    free(a);
    free(b);
    free(column);
}

static void run_gemm(const void *arguments, bool in_graph)
{
    const gemm *call = arguments;
    double factors[] = {call->factors[0], call->factors[1]};
    for (int i = 0; i < 2 && call->device_factors[i]; i++)
        factors[i] =
            element(doubles_reach(call->device_factors[i], size_of(call->c.type)), call->c.type, 0, false);
    if (doubles_wrong_gemms == 1 || (doubles_wrong_gemms == 2 && in_graph)) factors[0] *= 1.05;
    char *workspace = doubles_reach(call->workspace, call->workspace_bytes);
    memset(workspace, 0xFF, SCRIBBLED_BYTES);
    memset(workspace + call->workspace_bytes - SCRIBBLED_BYTES, 0xFF, SCRIBBLED_BYTES);
    for (int64_t batch = 0; batch < call->batches; batch++)
        multiply(call, batch, factors[0], factors[1]);
    doubles_gemms++;
    doubles_batched_gemms += call->batches > 1;
    doubles_bias_gemms += call->bias != NULL;
    doubles_accumulating_gemms += call->device_factors[1] != NULL;
    doubles_tf32_gemms += call->compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    doubles_half_gemms += size_of(call->a.type) == 2;
}

static bool apart(const void *a, size_t a_bytes, const void *b, size_t b_bytes)
{
    return (uintptr_t)a + a_bytes <= (uintptr_t)b || (uintptr_t)b + b_bytes <= (uintptr_t)a;
}

static void enqueue(gemm call, cudaStream_t stream, cublasPointerMode_t mode, const void *alpha,
                    const void *beta)
{
    REQUIRE(call.m > 0 && call.n > 0 && call.k > 0 && call.batches > 0 && call.a.type == call.b.type);
    bool types_are_supported =
        call.compute == CUBLAS_COMPUTE_64F
            ? call.a.type == CUDA_R_64F && call.c.type == CUDA_R_64F
            : call.c.type == CUDA_R_32F && call.a.type != CUDA_R_64F &&
                  (call.compute == CUBLAS_COMPUTE_32F ||
                   (call.compute == CUBLAS_COMPUTE_32F_FAST_TF32 && call.a.type == CUDA_R_32F));
    REQUIRE(types_are_supported);
    size_t c_bytes = span_of(&call.c, call.m, call.n, call.batches);
    REQUIRE(apart(call.c.data, c_bytes, call.a.data, span_of(&call.a, call.m, call.k, call.batches)));
    REQUIRE(apart(call.c.data, c_bytes, call.b.data, span_of(&call.b, call.k, call.n, call.batches)));
    REQUIRE(call.batches == 1 || call.c.stride >= call.m);
    /* Without one, cuBLAS allocates: outside PyTorch's allocator, and in the middle of a capture. */
    REQUIRE(call.workspace && (uintptr_t)call.workspace % WORKSPACE_ALIGNMENT == 0);
    const void *factors[] = {alpha, beta};
    for (int i = 0; i < 2; i++) {
        REQUIRE(doubles_is_device(factors[i]) == (mode == CUBLAS_POINTER_MODE_DEVICE));
        if (mode == CUBLAS_POINTER_MODE_DEVICE)
            call.device_factors[i] = factors[i];
        else
            call.factors[i] = element(factors[i], call.c.type, 0, false);
    }
    doubles_enqueue(stream, run_gemm, &call, sizeof call);
}

static bool transposes(cublasOperation_t operation)
{
    REQUIRE(operation == CUBLAS_OP_N || operation == CUBLAS_OP_T);
    return operation == CUBLAS_OP_T;
}

cublasStatus_t cublasCreate(cublasHandle_t *handle)
{
    BLAS_MAY_FAIL;
    doubles_require_context();
    REQUIRE(!doubles_is_capturing() && (*handle = calloc(1, sizeof **handle)));
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId)
{
    BLAS_MAY_FAIL;
    *handle = (struct cublasContext){.stream = streamId, .mode = handle->mode};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t workspaceSizeInBytes)
{
    BLAS_MAY_FAIL;
    handle->workspace = workspace;
    handle->workspace_bytes = workspaceSizeInBytes;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetPointerMode(cublasHandle_t handle, cublasPointerMode_t mode)
{
    BLAS_MAY_FAIL;
    handle->mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                          cublasOperation_t transb, int m, int n, int k, const void *alpha,
                                          const void *A, cudaDataType Atype, int lda, long long strideA,
                                          const void *B, cudaDataType Btype, int ldb, long long strideB,
                                          const void *beta, void *C, cudaDataType Ctype, int ldc,
                                          long long strideC, int batchCount, cublasComputeType_t computeType,
                                          cublasGemmAlgo_t algo)
{
    BLAS_MAY_FAIL;
    REQUIRE(algo == CUBLAS_GEMM_DEFAULT);
    enqueue((gemm){m,
                   n,
                   k,
                   batchCount,
                   {A, Atype, transposes(transa), lda, strideA},
                   {B, Btype, transposes(transb), ldb, strideB},
                   {C, Ctype, false, ldc, strideC},
                   computeType,
                   .workspace = handle->workspace,
                   .workspace_bytes = handle->workspace_bytes},
            handle->stream, handle->mode, alpha, beta);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m,
                            int n, int k, const void *alpha, const void *A, cudaDataType Atype, int lda,
                            const void *B, cudaDataType Btype, int ldb, const void *beta, void *C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t computeType,
                            cublasGemmAlgo_t algo)
{
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B, Btype, ldb,
                                      0, beta, C, Ctype, ldc, 0, 1, computeType, algo);
}

/* cuBLASLt. Each descriptor keeps its attributes in its `data`, by these numbers. */

enum { TYPE, ROWS, COLUMNS, LEADING };
enum { COMPUTE = CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, BIAS = CUBLASLT_MATMUL_DESC_BIAS_POINTER };

static void *new_descriptor(size_t bytes)
{
    void *descriptor = calloc(1, bytes);
    REQUIRE(descriptor);
    doubles_lt_objects++;
    return descriptor;
}

static cublasStatus_t destroy(void *descriptor)
{
    free(descriptor);
    doubles_lt_objects--;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc, cublasComputeType_t computeType,
                                        cudaDataType_t scaleType)
{
    BLAS_MAY_FAIL;
    REQUIRE(scaleType == CUDA_R_32F);
    (*matmulDesc = new_descriptor(sizeof **matmulDesc))->data[COMPUTE] = computeType;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes)
{
    BLAS_MAY_FAIL;
    REQUIRE(attr <= CUBLASLT_MATMUL_DESC_BIAS_POINTER);
    REQUIRE(sizeInBytes == (attr == CUBLASLT_MATMUL_DESC_BIAS_POINTER ? sizeof(void *) : sizeof(int32_t)));
    memcpy(&matmulDesc->data[attr], buf, sizeInBytes);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc)
{
    return destroy(matmulDesc);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t ld)
{
    BLAS_MAY_FAIL;
    *matLayout = new_descriptor(sizeof **matLayout);
    **matLayout = (cublasLtMatrixLayoutOpaque_t){{type, rows, cols, (uint64_t)ld}};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout)
{
    return destroy(matLayout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref)
{
    BLAS_MAY_FAIL;
    *pref = new_descriptor(sizeof **pref);
    for (int i = CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES; i <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES;
         i++)
        (*pref)->data[i - 1] = 256;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *buf, size_t sizeInBytes)
{
    BLAS_MAY_FAIL;
    REQUIRE(attr >= CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES &&
            attr <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
    REQUIRE(sizeInBytes ==
            (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? sizeof(uint64_t) : sizeof(uint32_t)));
    memcpy(&pref->data[attr - 1], buf, sizeInBytes);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref)
{
    return destroy(pref);
}

/* The algorithm needs all the workspace and alignment that it was promised: of A, B, C, D and the bias. */
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t lightHandle,
                                              cublasLtMatmulDesc_t operationDesc,
                                              cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                              cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                              cublasLtMatmulPreference_t preference, int requestedAlgoCount,
                                              cublasLtMatmulHeuristicResult_t heuristicResultsArray[],
                                              int *returnAlgoCount)
{
    BLAS_MAY_FAIL;
    doubles_require_context();
    REQUIRE(lightHandle && Adesc && Bdesc && Cdesc && Ddesc && requestedAlgoCount > 0 &&
            operationDesc->data[BIAS]);
    const uint64_t *promised = preference->data + CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES - 1;
    uint64_t room = preference->data[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES - 1],
             bias = operationDesc->data[BIAS];
    *heuristicResultsArray = (cublasLtMatmulHeuristicResult_t){
        .algo = {{promised[0], promised[1], promised[2], promised[3], bias & -bias, room, ALGORITHM}},
        .workspaceSize = room};
    *returnAlgoCount = !doubles_no_lt_algorithm;
    return doubles_no_lt_algorithm == 2 ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

static matrix matrix_of(const void *data, cublasLtMatrixLayout_t layout, uint64_t operation)
{
    return (matrix){data, (cudaDataType)layout->data[TYPE], transposes((cublasOperation_t)operation),
                    (int64_t)layout->data[LEADING], 0};
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void *alpha, const void *A, cublasLtMatrixLayout_t Adesc, const void *B,
                              cublasLtMatrixLayout_t Bdesc, const void *beta, const void *C,
                              cublasLtMatrixLayout_t Cdesc, void *D, cublasLtMatrixLayout_t Ddesc,
                              const cublasLtMatmulAlgo_t *algo, void *workspace, size_t workspaceSizeInBytes,
                              cudaStream_t stream)
{
    BLAS_MAY_FAIL;
    const uint64_t *attributes = computeDesc->data;
    const void *operands[] = {A, B, C, D, (const void *)attributes[BIAS]};
    REQUIRE(lightHandle && algo->data[6] == ALGORITHM && workspaceSizeInBytes >= algo->data[5]);
    for (int i = 0; i < 5; i++)
        REQUIRE((uintptr_t)operands[i] % algo->data[i] == 0);
    REQUIRE(C == D && Cdesc == Ddesc && attributes[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS);
    gemm call = {.m = (int64_t)Ddesc->data[ROWS],
                 .n = (int64_t)Ddesc->data[COLUMNS],
                 .batches = 1,
                 .a = matrix_of(A, Adesc, attributes[CUBLASLT_MATMUL_DESC_TRANSA]),
                 .b = matrix_of(B, Bdesc, attributes[CUBLASLT_MATMUL_DESC_TRANSB]),
                 .c = matrix_of(D, Ddesc, CUBLAS_OP_N),
                 .compute = (cublasComputeType_t)attributes[COMPUTE],
                 .bias = operands[4],
                 .workspace = workspace,
                 .workspace_bytes = workspaceSizeInBytes};
    call.k = (int64_t)Adesc->data[call.a.transposed ? ROWS : COLUMNS];
    REQUIRE((int64_t)Adesc->data[call.a.transposed ? COLUMNS : ROWS] == call.m);
    REQUIRE((int64_t)Bdesc->data[call.b.transposed ? COLUMNS : ROWS] == call.k);
    REQUIRE((int64_t)Bdesc->data[call.b.transposed ? ROWS : COLUMNS] == call.n);
    enqueue(call, stream, (cublasPointerMode_t)attributes[CUBLASLT_MATMUL_DESC_POINTER_MODE], alpha, beta);
    return CUBLAS_STATUS_SUCCESS;
}
