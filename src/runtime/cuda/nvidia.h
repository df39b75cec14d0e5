/* What we use of NVIDIA's driver, NVRTC, cuBLAS and cuBLASLt. They are opened at run time, so building needs
 * none of their headers; tests/cuda/declarations.c holds every row here against those. Their enums are
 * unsigned. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "support/status.h"

typedef unsigned long long ws_device_address;
typedef struct CUctx_st *ws_context;
typedef struct CUstream_st *ws_stream;
typedef struct CUevent_st *ws_event;
typedef struct CUmod_st *ws_module;
typedef struct CUfunc_st *ws_function;
typedef struct CUgraph_st *ws_captured;
typedef struct CUgraphExec_st *ws_replayable;
typedef struct _nvrtcProgram *ws_nvrtc_program;
typedef struct cublasContext *ws_blas;
typedef struct cublasLtContext *ws_lt;

typedef struct {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    unsigned status;
    float waves;
    int reserved[4];
} ws_lt_choice;

/* NVIDIA's structures for these have no tags that we could name. */
#ifndef WS_LT_TYPE
#define WS_LT_TYPE(theirs) void
#endif
typedef WS_LT_TYPE(cublasLtMatmulDescOpaque_t) * ws_lt_operation;
typedef WS_LT_TYPE(cublasLtMatrixLayoutOpaque_t) * ws_lt_layout;
typedef WS_LT_TYPE(cublasLtMatmulPreferenceOpaque_t) * ws_lt_preference;

/* clang-format off */
#define WS_NVIDIA_CONSTANTS(X) \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2) \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75) X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76) \
    X(CU_EVENT_DISABLE_TIMING, 2) X(CU_STREAM_NON_BLOCKING, 1) X(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1) \
    X(CUDA_R_32F, 0) X(CUDA_R_64F, 1) X(CUDA_R_16F, 2) X(CUDA_R_16BF, 14) \
    X(CUBLAS_STATUS_ALLOC_FAILED, 3) X(CUBLAS_STATUS_NOT_SUPPORTED, 15) \
    X(CUBLAS_OP_N, 0) X(CUBLAS_OP_T, 1) X(CUBLAS_POINTER_MODE_HOST, 0) X(CUBLAS_POINTER_MODE_DEVICE, 1) \
    X(CUBLAS_COMPUTE_32F, 68) X(CUBLAS_COMPUTE_64F, 70) X(CUBLAS_COMPUTE_32F_FAST_TF32, 77) \
    X(CUBLAS_GEMM_DEFAULT, -1) X(CUBLASLT_EPILOGUE_BIAS, 4) \
    X(CUBLASLT_MATMUL_DESC_TRANSA, 3) X(CUBLASLT_MATMUL_DESC_TRANSB, 4) \
    X(CUBLASLT_MATMUL_DESC_EPILOGUE, 7) X(CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8) \
    X(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1) \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5) X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6) \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7) X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)

/* Each returns a status, which is 0 for success. */
#define WS_NVIDIA_FUNCTIONS(X) /* library, symbol, parameters */ \
    X(DRIVER, cuInit, (unsigned)) \
    X(DRIVER, cuGetErrorName, (unsigned, const char **)) \
    X(DRIVER, cuDeviceGet, (int *, int)) \
    X(DRIVER, cuDeviceGetAttribute, (int *, unsigned, int)) \
    X(DRIVER, cuDevicePrimaryCtxRetain, (ws_context *, int)) \
    X(DRIVER, cuCtxPushCurrent_v2, (ws_context)) \
    X(DRIVER, cuCtxPopCurrent_v2, (ws_context *)) \
    X(DRIVER, cuCtxSynchronize, (void)) \
    X(DRIVER, cuStreamCreate, (ws_stream *, unsigned)) \
    X(DRIVER, cuStreamSynchronize, (ws_stream)) \
    X(DRIVER, cuStreamBeginCapture_v2, (ws_stream, unsigned)) \
    X(DRIVER, cuStreamEndCapture, (ws_stream, ws_captured *)) \
    X(DRIVER, cuGraphInstantiateWithFlags, (ws_replayable *, ws_captured, unsigned long long)) \
    X(DRIVER, cuGraphLaunch, (ws_replayable, ws_stream)) \
    X(DRIVER, cuGraphDestroy, (ws_captured)) \
    X(DRIVER, cuGraphExecDestroy, (ws_replayable)) \
    X(DRIVER, cuModuleLoadData, (ws_module *, const void *)) \
    X(DRIVER, cuModuleGetFunction, (ws_function *, ws_module, const char *)) \
    X(DRIVER, cuModuleUnload, (ws_module)) \
    X(DRIVER, cuLaunchKernel, (ws_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
                               ws_stream, void **, void **)) \
    X(DRIVER, cuEventCreate, (ws_event *, unsigned)) \
    X(DRIVER, cuEventRecord, (ws_event, ws_stream)) \
    X(DRIVER, cuEventSynchronize, (ws_event)) \
    X(DRIVER, cuMemHostAlloc, (void **, size_t, unsigned)) \
    X(DRIVER, cuMemFreeHost, (void *)) \
    X(DRIVER, cuMemcpyHtoDAsync_v2, (ws_device_address, const void *, size_t, ws_stream)) \
    X(DRIVER, cuMemcpyDtoHAsync_v2, (void *, ws_device_address, size_t, ws_stream)) \
    X(NVRTC, nvrtcVersion, (int *, int *)) \
    X(NVRTC, nvrtcCreateProgram, (ws_nvrtc_program *, const char *, const char *, int, const char *const *, \
                                  const char *const *)) \
    X(NVRTC, nvrtcCompileProgram, (ws_nvrtc_program, int, const char *const *)) \
    X(NVRTC, nvrtcGetProgramLogSize, (ws_nvrtc_program, size_t *)) \
    X(NVRTC, nvrtcGetProgramLog, (ws_nvrtc_program, char *)) \
    X(NVRTC, nvrtcGetCUBINSize, (ws_nvrtc_program, size_t *)) \
    X(NVRTC, nvrtcGetCUBIN, (ws_nvrtc_program, char *)) \
    X(NVRTC, nvrtcDestroyProgram, (ws_nvrtc_program *)) \
    X(BLAS, cublasCreate_v2, (ws_blas *)) \
    X(BLAS, cublasSetStream_v2, (ws_blas, ws_stream)) \
    X(BLAS, cublasSetWorkspace_v2, (ws_blas, void *, size_t)) \
    X(BLAS, cublasSetPointerMode_v2, (ws_blas, unsigned)) \
    X(BLAS, cublasGemmEx, (ws_blas, unsigned, unsigned, int, int, int, const void *, const void *, unsigned, int, \
                           const void *, unsigned, int, const void *, void *, unsigned, int, unsigned, int)) \
    X(BLAS, cublasGemmStridedBatchedEx, (ws_blas, unsigned, unsigned, int, int, int, const void *, \
                                         const void *, unsigned, int, long long, const void *, unsigned, int, \
                                         long long, const void *, void *, unsigned, int, long long, int, \
                                         unsigned, int)) \
    X(BLAS_LT, cublasLtMatmulDescCreate, (ws_lt_operation *, unsigned, unsigned)) \
    X(BLAS_LT, cublasLtMatmulDescSetAttribute, (ws_lt_operation, unsigned, const void *, size_t)) \
    X(BLAS_LT, cublasLtMatmulDescDestroy, (ws_lt_operation)) \
    X(BLAS_LT, cublasLtMatrixLayoutCreate, (ws_lt_layout *, unsigned, uint64_t, uint64_t, int64_t)) \
    X(BLAS_LT, cublasLtMatrixLayoutDestroy, (ws_lt_layout)) \
    X(BLAS_LT, cublasLtMatmulPreferenceCreate, (ws_lt_preference *)) \
    X(BLAS_LT, cublasLtMatmulPreferenceSetAttribute, (ws_lt_preference, unsigned, const void *, size_t)) \
    X(BLAS_LT, cublasLtMatmulPreferenceDestroy, (ws_lt_preference)) \
    X(BLAS_LT, cublasLtMatmulAlgoGetHeuristic, (ws_lt, ws_lt_operation, ws_lt_layout, ws_lt_layout, ws_lt_layout, \
                                           ws_lt_layout, ws_lt_preference, int, \
                                           WS_LT_TYPE(cublasLtMatmulHeuristicResult_t) *, int *)) \
    X(BLAS_LT, cublasLtMatmul, (ws_lt, ws_lt_operation, const void *, const void *, ws_lt_layout, const void *, \
                           ws_lt_layout, const void *, const void *, ws_lt_layout, void *, ws_lt_layout, \
                           const WS_LT_TYPE(cublasLtMatmulAlgo_t) *, void *, size_t, ws_stream))

#define WS_CONSTANT(name, value) WS_##name = (value),
enum { WS_NVIDIA_CONSTANTS(WS_CONSTANT) };
#undef WS_CONSTANT

#define WS_POINTER(library, name, parameters) unsigned (*name) parameters; /* NOLINT(bugprone-macro-parentheses) */
extern struct ws_nvidia {
    WS_NVIDIA_FUNCTIONS(WS_POINTER)
} ws_nvidia;
#undef WS_POINTER
/* clang-format on */

typedef enum { WS_DRIVER, WS_NVRTC, WS_BLAS, WS_BLAS_LT, WS_NVIDIA_LIBRARIES } ws_nvidia_library;

/* Fills `ws_nvidia`, once, before any other use of it. `names` are sonames or paths. */
ws_status ws_nvidia_open(const char *const names[WS_NVIDIA_LIBRARIES], ws_error *error);

/* The first failure in a series of calls. Start it zeroed. */
typedef struct {
    ws_status status; /* WS_NO_MEMORY if the GPU has none left, else WS_UNSUPPORTED */
    ws_error error;
} ws_outcome;

bool ws_nvidia_note(ws_outcome *outcome, const char *function, unsigned status);

/* Makes the call unless the series has failed. Both are true if all has gone well so far. */
#define WS_CALL(outcome, function, ...) (!(outcome)->status && WS_CALL_ANYWAY(outcome, function, __VA_ARGS__))
#define WS_CALL_ANYWAY(outcome, function, ...) \
    ws_nvidia_note(outcome, #function, ws_nvidia.function(__VA_ARGS__))
