/* Runs a ws_gpu_program: kernel by kernel at first, and as CUDA graphs once its addresses have settled. */
#include <string.h>

#include "runtime/cuda/parts.h"

enum { COPY_BLOCK_BYTES = 16384, MOST_COPY_BLOCKS = 1024, MOST_GRID_ROWS = 65535 };

typedef struct {
    ws_gpu_program *program;
    const ws_bindings *bindings;
    const ws_gpu_capturer *capturer;
    char *workspace;
    ws_copy_list in, out;
    ws_outcome outcome;
    bool overwritten; /* something of the caller's may have been */
} run;

/* Launching. */

static void launch_kernel(ws_function function, int64_t columns, int64_t rows, char *table, ws_stream stream,
                          ws_outcome *outcome)
{
    (void)WS_CALL(outcome, cuLaunchKernel, function, (unsigned)columns, (unsigned)rows, 1, WS_CUDA_THREADS, 1,
                  1, 0, stream, (void *[]){(void *)&table}, NULL);
}

static void launch_copies(const run *state, ws_copy_list list, ws_stream stream, ws_outcome *outcome)
{
    int64_t blocks = list.largest / COPY_BLOCK_BYTES + 1;
    for (int64_t left = list.count; left > 0; left -= list.count, list.at = ws_end_of_copies(&list)) {
        list.count = left < MOST_GRID_ROWS ? left : MOST_GRID_ROWS;
        launch_kernel(state->program->copy, blocks < MOST_COPY_BLOCKS ? blocks : MOST_COPY_BLOCKS, list.count,
                      state->workspace + list.at, stream, outcome);
    }
}

static ws_blas_setting blas_on(const run *state, ws_stream stream)
{
    return (ws_blas_setting){state->program->gpu, stream, state->workspace + state->program->blas_at,
                             state->workspace + offsetof(ws_mail, one32),
                             state->workspace + offsetof(ws_mail, one64)};
}

static bool is_last(const ws_gpu_program *program, const ws_stretch *stretch)
{
    return (size_t)stretch->end == program->cuda.launches.count;
}

static bool is_empty(const run *state, const ws_stretch *stretch)
{
    return stretch->first == stretch->end && (stretch->first || !state->in.count) &&
           (!is_last(state->program, stretch) || !state->out.count);
}

/* The stretch's launches from `at` up to its end or its next delegate, whose number it gives. */
static int32_t launch_from(const run *state, const ws_stretch *stretch, int32_t at, ws_stream stream,
                           ws_outcome *outcome)
{
    const ws_gpu_program *program = state->program;
    const ws_blas_setting blas = blas_on(state, stream);
    if (stretch->multiplies) ws_blas_use(&blas, outcome);
    if (!at) launch_copies(state, state->in, stream, outcome);
    for (; at < stretch->end; at++) {
        const ws_cuda_launch *launch = &program->cuda.launches.items[at];
        if (launch->kind == WS_LAUNCH_DELEGATE) return at;
        int32_t word = program->cuda.nests[launch->first_nest].word;
        if (launch->kind == WS_LAUNCH_KERNEL) {
            launch_kernel(program->functions[launch->function], launch->blocks, 1,
                          state->workspace + offsetof(ws_mail, table) + word * sizeof(uint64_t), stream,
                          outcome);
            continue;
        }
        void *operands[WS_GEMM_OPERANDS];
        for (int i = 0; i < WS_GEMM_OPERANDS; i++)
            operands[i] = (void *)(uintptr_t)program->mail->table[word + i];
        ws_gpu_gemm_enqueue(&program->gemms[at], &blas, operands, outcome);
    }
    if (is_last(program, stretch)) launch_copies(state, state->out, stream, outcome);
    return at;
}

static void run_delegate(const run *state, int32_t launch, ws_outcome *outcome)
{
    const ws_gpu_program *program = state->program;
    const ws_schedule *schedule = &program->cuda.schedule;
    const int32_t nest = program->cuda.launches.items[launch].first_nest;
    ws_bindings on_gpu = *state->bindings;
    on_gpu.buffers = program->bases;
    if (ws_run_delegate(schedule, &schedule->nests.items[nest], &on_gpu, state->workspace + program->arena_at,
                        program->is_sized ? program->evaluation.values + program->sizes.delegates[nest]
                                          : NULL))
        outcome->status = ws_fail(&outcome->error, WS_NODE_FAILED, "a delegated operator failed");
}

/* Delegates are called outside the GPU's lock. Returns whether it went past the last of them. */
static bool launch_stretch(const run *state, const ws_stretch *stretch, ws_stream stream, ws_outcome *outcome)
{
    ws_gpu *gpu = state->program->gpu;
    for (int32_t at = stretch->first; ws_gpu_enter(gpu, outcome); at++) {
        at = launch_from(state, stretch, at, stream, outcome);
        ws_gpu_leave(gpu, outcome);
        if (at == stretch->end) return true;
        if (!outcome->status) run_delegate(state, at, outcome);
    }
    return false;
}

/* Capturing. */

static void capture_with_delegates(const run *state, const ws_stretch *stretch, ws_outcome *outcome)
{
    const ws_gpu_program *program = state->program;
    void *host = state->bindings->host;
    if (!state->capturer->begin(host, (int)(stretch - program->stretches.items), program->gpu->lent,
                                &outcome->error)) {
        outcome->status = WS_UNSUPPORTED;
        return;
    }
    launch_stretch(state, stretch, program->gpu->lent, outcome);
    if (!state->capturer->end(host, &outcome->error)) outcome->status = WS_UNSUPPORTED;
}

static void capture_kernels(const run *state, ws_stretch *stretch, ws_outcome *outcome)
{
    ws_gpu *gpu = state->program->gpu;
    ws_captured graph = NULL;
    if (!ws_gpu_enter(gpu, outcome)) return;
    /* The driver keeps a graph that is still running until it ends. */
    if (stretch->graph) WS_CALL_ANYWAY(outcome, cuGraphExecDestroy, stretch->graph);
    stretch->graph = NULL;
    if (!is_empty(state, stretch) &&
        WS_CALL(outcome, cuStreamBeginCapture_v2, gpu->capturing, WS_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)) {
        launch_from(state, stretch, stretch->first, gpu->capturing, outcome);
        WS_CALL_ANYWAY(outcome, cuStreamEndCapture, gpu->capturing, &graph);
        if (!WS_CALL(outcome, cuGraphInstantiateWithFlags, &stretch->graph, graph, 0)) stretch->graph = NULL;
        if (graph) WS_CALL_ANYWAY(outcome, cuGraphDestroy, graph);
    }
    ws_gpu_leave(gpu, outcome);
}

/* Capturing runs nothing, so after a failure the launches can still be made one by one. */
static void capture(const run *state)
{
    ws_gpu_program *program = state->program;
    ws_outcome outcome = {0};
    WS_EACH (stretch, program->stretches) {
        if (!stretch->delegates)
            capture_kernels(state, stretch, &outcome);
        else if (!outcome.status)
            capture_with_delegates(state, stretch, &outcome);
    }
    program->captured = !outcome.status;
    program->report.captures += program->captured;
    program->report.capture_failure = outcome.error;
}

/* Running. */

static void upload(run *state, ws_stream stream)
{
    ws_gpu_program *program = state->program;
    if (!ws_gpu_enter(program->gpu, &state->outcome)) return;
    ws_upload(&program->gpu->uploads, state->workspace, program->mail, (size_t)ws_end_of_copies(&state->out),
              stream, &state->outcome);
    ws_gpu_leave(program->gpu, &state->outcome);
}

static void download(run *state, int64_t at, int64_t bytes, ws_stream stream)
{
    ws_gpu_program *program = state->program;
    if (!ws_gpu_enter(program->gpu, &state->outcome)) return;
    if (WS_CALL(&state->outcome, cuMemcpyDtoHAsync_v2, (char *)program->mail + at,
                (uintptr_t)(state->workspace + at), (size_t)bytes, stream))
        (void)WS_CALL(&state->outcome, cuStreamSynchronize, stream);
    ws_gpu_leave(program->gpu, &state->outcome);
}

/* Returns whether it was launched. */
static bool launch_graph(run *state, const ws_stretch *stretch, ws_stream stream)
{
    ws_gpu_program *program = state->program;
    ws_outcome *outcome = &state->outcome;
    if (stretch->delegates) {
        if (!state->capturer->launch(state->bindings->host, (int)(stretch - program->stretches.items),
                                     &outcome->error))
            outcome->status = WS_UNSUPPORTED;
        return !outcome->status;
    }
    if (!stretch->graph || !ws_gpu_enter(program->gpu, outcome)) return false;
    const bool launched = WS_CALL(outcome, cuGraphLaunch, stretch->graph, stream);
    ws_gpu_leave(program->gpu, outcome);
    return launched;
}

static ws_status run_stretches(run *state, ws_stream stream)
{
    ws_gpu_program *program = state->program;
    ws_outcome *outcome = &state->outcome;
    if (program->settled && !program->captured && !*program->report.capture_failure.message) capture(state);
    upload(state, stream);
    WS_EACH (stretch, program->stretches) {
        if (outcome->status || program->mail->failed) break;
        if (program->captured ? launch_graph(state, stretch, stream)
                              : launch_stretch(state, stretch, stream, outcome))
            state->overwritten |= stretch->overwrites;
        if (outcome->status || is_last(program, stretch)) break;
        if (program->cuda.launches.items[stretch->end].kind == WS_LAUNCH_WAIT)
            download(state, offsetof(ws_mail, failed), sizeof program->mail->failed, stream);
        else
            run_delegate(state, stretch->end, outcome);
    }
    if (program->mail->failed) return WS_NODE_FAILED;
    if (program->down_bytes) download(state, program->down_at, program->down_bytes, stream);
    return outcome->status && state->overwritten ? WS_INVALID : outcome->status;
}

ws_status ws_gpu_run(ws_gpu_program *program, const ws_bindings *bindings, const ws_gpu_capturer *capturer,
                     ws_stream stream, void *workspace, ws_error *error)
{
    const ws_partition *partition = &program->partition;
    if (program->host) {
        memcpy((void *)program->host_buffers, (const void *)bindings->buffers,
               (size_t)partition->slot_count * sizeof(void *));
        ws_status status = ws_program_run(
            program->host,
            &(ws_bindings){.buffers = program->host_buffers, .scalars = bindings->scalars, .threads = 1});
        if (status != WS_OK) return ws_fail(error, status, "the host's part of a graph failed");
    }
    run state = {program, bindings, capturer, .workspace = workspace};
    ws_gpu_fill_mail(program, workspace, &state.in, &state.out);
    ws_status status = run_stretches(&state, stream);
    if (status != WS_OK) return ws_fail(error, status, "%s", state.outcome.error.message);
    program->settled = !program->is_sized;
    program->report.replays += program->captured;
    WS_EACH (transfer, partition->transfers)
        if (transfer->output != WS_NONE)
            memcpy(bindings->buffers[transfer->output],
                   (char *)program->mail + program->transfers_at[transfer - partition->transfers.items],
                   (size_t)transfer->bytes);
    return WS_OK;
}
