/* A graph scheduled for a GPU: the nests of passes/schedule/schedule.h, regrouped into launches.
 *
 * A kernel's LAUNCH runs independent JOBS side by side, each on blocks of its own. A job is a chain of nests
 * in which a block needs only what the same block wrote, so a barrier within the block is enough between
 * them. A nest's ITEMS are the points of its kept axes; a block takes a range of them, and a team of its
 * threads walks each item's inner axes.
 *
 * Kernels find their operands in a TABLE of 64-bit words in device memory, so a captured launch stays valid
 * when tensors move. A nest has a word for each access, and two more. The first is its number of items, or
 * where a check that waits reports its failure. The second is where the program's `sizes` lie.
 *
 * If the graph's sizes vary, so may any count of items or blocks here, as ir/numbers.h says. */
#pragma once

#include "ir/recurrent.h"
#include "ir/sliding.h"
#include "kernels/code.h"

enum { WS_CUDA_THREADS = 256, WS_CUDA_WARP = 32, WS_CUDA_LANES = 4, WS_CUDA_ALIGNMENT = 16 };
enum { WS_ITEMS_WORD, WS_SIZES_WORD, WS_EXTRA_WORDS }; /* after a nest's accesses */

typedef struct {
    bool deterministic;   /* no atomic additions */
    bool blocking_checks; /* the host waits for the checks of indices too */
    bool bias_epilogues;
    unsigned disabled;      /* a bit for each ws_fusion */
    const bool *capturable; /* by a DELEGATE's slot, whether a CUDA graph may hold it; or NULL for none */
} ws_cuda_options;

typedef struct {
    int64_t block_items;
    int32_t word; /* its first in the table */
} ws_cuda_nest;

typedef struct {
    int32_t first_nest, nest_count;
    int64_t blocks;
} ws_cuda_job;

typedef enum {
    WS_LAUNCH_KERNEL,
    WS_LAUNCH_GEMM,
    WS_LAUNCH_DELEGATE,
    WS_LAUNCH_WAIT, /* the host reads whether a check has failed; no nest */
} ws_launch_kind;

typedef struct {
    ws_launch_kind kind;
    int32_t first_nest, first_job, job_count;
    int64_t blocks;
    int32_t function; /* the N of kernel_N, once emitted */
} ws_cuda_launch;

typedef struct {
    bool input, written;
    bool frozen;  /* cuBLAS or a captured delegate touches it, so a CUDA graph holds its address */
    bool movable; /* a copy may stand in for it; the run then sees to it that it has WS_CUDA_ALIGNMENT */
} ws_cuda_slot;

typedef struct {
    ws_cuda_options options;
    ws_schedule schedule; /* its nests are in the order of the launches, with a kernel for each */
    ws_cuda_slot *slots;  /* by buffer, for those WS_IN_SLOT */
    ws_cuda_nest *nests;
    WS_ARRAY(ws_cuda_job) jobs;
    WS_ARRAY(ws_cuda_launch) launches;
    int32_t words;
    ws_size_list sizes; /* the numbers that vary in its kernels, once emitted */
} ws_cuda_schedule;

/* In pipeline.c. WS_UNSUPPORTED for a nest that has no CUDA form. Free `cuda` either way. */
ws_status ws_cuda_schedule_graph(const ws_graph *graph, const ws_cuda_options *options,
                                 ws_cuda_schedule *cuda, ws_error *error);
void ws_cuda_schedule_free(ws_cuda_schedule *cuda);

/* What the address of the access's first element is a multiple of, up to WS_CUDA_ALIGNMENT. */
int64_t ws_cuda_alignment(const ws_cuda_schedule *cuda, const ws_access *access);

/* Whether this is a check whose result the host waits for. As in PyTorch, that of an index is not. */
bool ws_cuda_check_waits(const ws_cuda_schedule *cuda, const ws_nest *nest);

/* Whether this is a delegate that a CUDA graph may hold. */
bool ws_cuda_is_capturable(const ws_cuda_schedule *cuda, const ws_nest *nest);

/* The passes, in order, and what they share. None calls another. Each is false if memory runs out. */

bool ws_cuda_split_long_reductions(ws_cuda_schedule *cuda);
bool ws_cuda_defer_small_updates(ws_cuda_schedule *cuda);
bool ws_cuda_form_launches(ws_cuda_schedule *cuda);

static inline ws_dtype ws_cuda_dtype(const ws_cuda_schedule *cuda, const ws_access *access)
{
    return cuda->schedule.buffers.items[access->buffer].dtype;
}

static inline bool ws_cuda_has_kernel(ws_op op)
{
    return !ws_is_sliding(op) && !ws_is_recurrent(op) && !ws_is_routine(op) && op != WS_CUMPROD &&
           op != WS_SCATTER_MAX;
}
