/* Holds src/runtime/cuda/nvidia.h against NVIDIA's headers. To compile is to pass. */
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda.h>
#include <nvrtc.h>

#define WS_LT_TYPE(theirs) theirs
#include "runtime/cuda/nvidia.h"

#define SAME_VALUE(name, value) _Static_assert((name) == (value), #name);
WS_NVIDIA_CONSTANTS(SAME_VALUE)

/* An enum is compatible only with the integer type that holds it. */
#define SAME_TYPE(library, name, parameters) \
    _Static_assert(__builtin_types_compatible_p(__typeof__(&(name)), __typeof__(ws_nvidia.name)), #name);
WS_NVIDIA_FUNCTIONS(SAME_TYPE)

#define SAME_FIELD(ours, theirs) \
    _Static_assert(offsetof(ws_lt_choice, ours) == offsetof(cublasLtMatmulHeuristicResult_t, theirs), \
                   #theirs);
SAME_FIELD(algorithm, algo)
SAME_FIELD(workspace_bytes, workspaceSize)
SAME_FIELD(status, state)
_Static_assert(sizeof(ws_lt_choice) == sizeof(cublasLtMatmulHeuristicResult_t), "a heuristic's result");
_Static_assert(!CUDA_SUCCESS && !NVRTC_SUCCESS && !CUBLAS_STATUS_SUCCESS, "success is 0");
