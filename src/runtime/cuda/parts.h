/* The inside of a ws_gpu_program, for build.c and run.c.
 *
 * The workspace holds the mail, the arena, cuBLAS's own, and the copies of slots. The MAIL has a twin in host
 * memory, and holds a header, the table, the transfers that go up, the list of copies, and the other
 * transfers. Each run sends it as far as the end of that list, in one copy. */
#pragma once

#include "kernels/cuda/partition.h"
#include "runtime/cpu/program.h"
#include "runtime/cuda/gemm.h"
#include "runtime/cuda/program.h"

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

/* The launches before a delegate, a wait or the end. */
typedef struct {
    int32_t first, end;
    bool multiplies, overwrites;
    ws_replayable graph; /* or NULL */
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
    int64_t copies_at, down_at, down_bytes, mail_bytes, arena_at, blas_at, fixed_bytes;

    /* Of the latest run. The bases are the slots, the transfers, and then the workspace. */
    void **bases, **host_buffers;
    int32_t workspace_base;
    bool settled;  /* it froze the same addresses as the run before */
    bool captured; /* the stretches' graphs hold those addresses */
};
