/* The inside of a ws_gpu_program, for the files that build and run it.
 *
 * The workspace holds the mail, cuBLAS's own, the arena, and the copies of slots. The MAIL has a twin in host
 * memory, and holds a header, the table, the sizes, the transfers that go up, the list of copies, and the
 * other transfers. Each run sends it as far as the end of that list, in one copy. */
#pragma once

#include "kernels/cuda/partition.h"
#include "runtime/cpu/program.h"
#include "runtime/cuda/gemm.h"
#include "runtime/cuda/program.h"
#include "runtime/sizes.h"

enum { WS_WORKSPACE_ALIGNMENT = 256, WS_COPY_WORDS = 3 };

typedef struct {
    int32_t failed; /* set by a check that waits */
    float one32;
    double one64;
    uint64_t table[];
} ws_mail;

/* A word of the table that holds an address. */
typedef struct {
    int32_t word, base; /* in `bases` */
    int64_t offset;
} ws_relocation;

/* One of the caller's slots on the GPU. */
typedef struct {
    int64_t slot, bytes;
    ws_cuda_slot use;
    bool copied;
    int moves, still_runs;
    void *address;   /* in the latest run */
    int64_t copy_at; /* in the workspace */
} ws_gpu_slot;

/* The launches before a delegate that cannot be captured, a wait or the end. */
typedef struct {
    int32_t first, end;
    bool multiplies, overwrites, delegates;
    ws_replayable graph; /* NULL if it is empty, or if the host has the graph */
} ws_stretch;

struct ws_gpu_program {
    ws_gpu *gpu;
    ws_partition partition;
    ws_program *host; /* or NULL */
    ws_cuda_schedule cuda;
    ws_text source;
    ws_gpu_report report;

    ws_module module;
    ws_function *functions, copy;
    ws_gpu_gemm *gemms; /* by launch */
    WS_ARRAY(ws_stretch) stretches;
    WS_ARRAY(ws_relocation) relocations;
    WS_ARRAY(ws_gpu_slot) slots;

    ws_mail *mail;
    int64_t *transfers_at; /* in the mail */
    int64_t sizes_at, copies_at, down_at, down_bytes, mail_bytes, arena_at, blas_at, fixed_bytes;

    /* If sizes vary, each run evaluates the kernels' numbers, then those of `patched`, then the delegates'.
     */
    bool is_sized;
    ws_program_sizes sizes;
    ws_evaluation evaluation;
    WS_ARRAY(int64_t *) patched; /* the fields above that vary */

    /* Of the latest run. The bases are the slots, the transfers, and then the workspace. */
    void **bases, **host_buffers;
    int32_t workspace_base;
    bool settled;  /* it froze the same addresses as the run before */
    bool captured; /* the stretches' graphs hold those addresses */
};

/* In sizes.c. The first follows the building of a program in an open algebra; false if memory runs out. */
bool ws_gpu_keep_sizes(ws_gpu_program *program, const ws_algebra *algebra);
bool ws_gpu_resize(ws_gpu_program *program, const int64_t *symbols);

/* A list of copies in the mail. */
typedef struct {
    int64_t at, count, largest;
} ws_copy_list;

static inline int64_t ws_end_of_copies(const ws_copy_list *list)
{
    return list->at + list->count * WS_COPY_WORDS * (int64_t)sizeof(uint64_t);
}

/* In addresses.c. Fills the table for a run, and lists the copies that come before and after it. */
void ws_gpu_fill_mail(ws_gpu_program *program, char *workspace, ws_copy_list *in, ws_copy_list *out);
