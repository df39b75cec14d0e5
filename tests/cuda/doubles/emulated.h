/* What CUDA offers a kernel, for compiling the generated source unchanged as C++ for the host. */
#include <math.h>
#include <string.h>

#include "doubles.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static /* one block runs at a time */
#define __syncthreads doubles_barrier
#define __shfl_xor_sync doubles_shuffle
#define __assertfail(...) doubles_failed_assertions++

template <typename T> static inline T *emulated_touch(T *address, int how)
{
    return (T *)doubles_touch(address, sizeof(T), alignof(T), how);
}
#define WS_TOUCH emulated_touch

template <typename T> static inline void atomicAdd(T *address, T value)
{
    *address += value;
}
