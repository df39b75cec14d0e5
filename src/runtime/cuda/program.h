/* A graph compiled for one GPU. Slots and the order of writes are as ir/graph.h states.
 *
 * A run only enqueues work, unless the graph has a check that waits or stores GPU values in host memory. Once
 * two runs in a row have had the same addresses for what cuBLAS and the capturable delegates touch, the
 * launches between one other delegate or wait and the next, a STRETCH, are a CUDA graph. A tensor of those
 * that keeps moving, such as a batch, is copied to a fixed place. A program whose sizes vary makes no graphs.
 *
 * A program allocates no device memory. It may run on one thread at a time. */
#pragma once

#include "ir/sizing.h"
#include "runtime/bindings.h"
#include "runtime/cuda/nvidia.h"

typedef struct ws_gpu_program ws_gpu_program;

typedef struct {
    int ordinal;
    bool tf32, deterministic, blocking_checks;
    const bool *capturable;  /* by a DELEGATE's slot, whether a CUDA graph may hold it; or NULL for none */
    const ws_sizing *sizing; /* or NULL */
} ws_gpu_settings;

/* The host captures and launches a stretch that holds delegates, since its allocator and its generators must
 * know of the graph. Each takes the bindings' host, is called outside the GPU's lock, and on failure gives
 * false and the reason. `end` follows every `begin` that succeeded. */
typedef struct {
    bool (*begin)(void *host, int stretch, ws_stream stream, ws_error *error);
    bool (*end)(void *host, ws_error *error);
    bool (*launch)(void *host, int stretch, ws_error *error);
} ws_gpu_capturer;

typedef struct {
    const ws_schedule *schedule;
    const char *source;
    int64_t kernels, products; /* that a run launches */
    bool waits;                /* a run may call the host, or wait for the GPU */
    int64_t workspace_bytes;   /* of the latest run */
    int64_t captures, replays; /* totals: runs that made CUDA graphs, and runs that launched them */
    int64_t copied_slots;
    ws_error capture_failure; /* why it launches kernel by kernel for good; or empty */
} ws_gpu_report;

/* ws_gpu_compile gives WS_UNSUPPORTED for a graph that needs any other operator. */
bool ws_gpu_supports(ws_op op);

/* `on_host` has an entry for each slot. WS_NO_MEMORY may mean the GPU's. */
ws_status ws_gpu_compile(const ws_graph *graph, const bool *on_host, int64_t slot_count,
                         const ws_gpu_settings *settings, ws_gpu_program **program, ws_error *error);

/* For a program whose sizes vary: whether it is right for these symbols, and fast. */
bool ws_gpu_fits(const ws_gpu_program *program, const int64_t *symbols);
bool ws_gpu_is_tuned_for(const ws_gpu_program *program, const int64_t *symbols);

/* Comes before each run, and gives the bytes of workspace that it needs. Gives -1 if the program does not fit
 * the symbols, or if the host is out of memory. */
int64_t ws_gpu_prepare(ws_gpu_program *program, const ws_bindings *bindings);
/* The next run's capturable delegates do not do what the last one's did. */
void ws_gpu_unsettle(ws_gpu_program *program);
/* What each run copies to the start of the workspace, before any delegate or graph. It does not move. */
void *ws_gpu_uploaded(const ws_gpu_program *program, int64_t *bytes);

/* The workspace is on a multiple of 256, and the stream may use it for anything else between runs. A
 * delegate's buffers are all on the GPU. Only WS_FRESH outputs have been touched after WS_NODE_FAILED,
 * WS_NO_MEMORY or WS_UNSUPPORTED. WS_INVALID means that CUDA failed later than that. */
ws_status ws_gpu_run(ws_gpu_program *program, const ws_bindings *bindings, const ws_gpu_capturer *capturer,
                     ws_stream stream, void *workspace, ws_error *error);

/* Forgets all addresses. For a `trial`, some small tensors are then copied from the start, so that two runs
 * take every path that later runs can. */
void ws_gpu_start_over(ws_gpu_program *program, bool trial);

const ws_gpu_report *ws_gpu_report_of(const ws_gpu_program *program);
void ws_gpu_program_free(ws_gpu_program *program);
