/* Runs a ws_gpu_program: kernel by kernel at first, and as CUDA graphs once its addresses have settled. */
#include <string.h>

#include "runtime/cuda/parts.h"

enum {
    MOVES_BEFORE_COPYING = 3,
    RUNS_TO_FORGIVE = 32, /* a tensor that then moves again starts from nothing */
    LARGEST_TRIAL_COPY = 1 << 20,
    COPY_BLOCK_BYTES = 16384,
    MOST_COPY_BLOCKS = 1024,
    MOST_GRID_ROWS = 65535,
};

/* A list of copies in the mail. */
typedef struct {
    int64_t at, count, largest;
} copy_list;

typedef struct {
    ws_gpu_program *program;
    char *workspace;
    copy_list in, out;
    ws_outcome outcome;
    bool overwritten; /* something of the caller's may have been */
} run;

/* Addresses. */

void ws_gpu_start_over(ws_gpu_program *program, bool trial)
{
    program->bases[program->workspace_base] = NULL;
    WS_EACH (slot, program->slots) {
        slot->address = NULL;
        slot->moves = slot->still_runs = 0;
        slot->copied = trial && slot->use.frozen && slot->use.movable && slot->bytes <= LARGEST_TRIAL_COPY;
    }
    program->report.captures = program->report.replays = 0;
}

static void follow(ws_gpu_program *program, ws_gpu_slot *slot, void *address)
{
    bool moved = slot->use.frozen && address != slot->address;
    slot->still_runs = moved ? 0 : slot->still_runs + (slot->still_runs < RUNS_TO_FORGIVE);
    slot->moves = slot->still_runs == RUNS_TO_FORGIVE
                      ? 0
                      : slot->moves + (moved && slot->address && slot->moves < MOVES_BEFORE_COPYING);
    slot->address = address;
    if (slot->copied) return;
    slot->copied =
        slot->use.movable && (slot->moves == MOVES_BEFORE_COPYING || (uintptr_t)address % WS_CUDA_ALIGNMENT);
    if (moved || slot->copied) program->settled = program->captured = false;
}

int64_t ws_gpu_prepare(ws_gpu_program *program, void *const *buffers)
{
    int64_t bytes = program->fixed_bytes;
    program->report.copied_slots = 0;
    WS_EACH (slot, program->slots) {
        follow(program, slot, buffers[slot->slot]);
        if (!slot->copied) continue;
        slot->copy_at = bytes;
        bytes += ws_round_up(slot->bytes, WS_WORKSPACE_ALIGNMENT);
        program->report.copied_slots++;
    }
    return program->report.workspace_bytes = bytes;
}

static copy_list list_copies(const run *state, int64_t at, bool inward)
{
    const ws_gpu_program *program = state->program;
    copy_list list = {at, 0, 0};
    for (size_t i = 0; program->report.copied_slots && i < program->slots.count; i++) {
        const ws_gpu_slot *slot = &program->slots.items[i];
        if (!slot->copied || !(inward ? slot->use.input : slot->use.written)) continue;
        uint64_t *words = (uint64_t *)((char *)program->mail + at) + WS_COPY_WORDS * list.count++;
        words[!inward] = (uintptr_t)(state->workspace + slot->copy_at);
        words[inward] = (uintptr_t)slot->address;
        words[2] = (uint64_t)slot->bytes;
        if (slot->bytes > list.largest) list.largest = slot->bytes;
    }
    return list;
}

static int64_t end_of(const copy_list *list)
{
    return list->at + list->count * WS_COPY_WORDS * (int64_t)sizeof(uint64_t);
}

static void fill_mail(run *state)
{
    ws_gpu_program *program = state->program;
    void **bases = program->bases;
    if (bases[program->workspace_base] != state->workspace) program->settled = program->captured = false;
    bases[program->workspace_base] = state->workspace;
    WS_EACH (slot, program->slots)
        bases[slot->slot] = slot->copied ? state->workspace + slot->copy_at : slot->address;
    for (size_t i = 0; i < program->partition.transfers.count; i++)
        bases[program->partition.slot_count + (int64_t)i] = state->workspace + program->transfers_at[i];
    WS_EACH (entry, program->relocations)
        program->mail->table[entry->word] = (uintptr_t)bases[entry->base] + (uint64_t)entry->offset;
    state->in = list_copies(state, program->copies_at, true);
    state->out = list_copies(state, end_of(&state->in), false);
    program->mail->failed = 0;
}

/* Launching. */

static void launch_kernel(ws_function function, int64_t columns, int64_t rows, char *table, ws_stream stream,
                          ws_outcome *outcome)
{
    (void)WS_CALL(outcome, cuLaunchKernel, function, (unsigned)columns, (unsigned)rows, 1, WS_CUDA_THREADS, 1,
                  1, 0, stream, (void *[]){(void *)&table}, NULL);
}

static void launch_copies(const run *state, copy_list list, ws_stream stream, ws_outcome *outcome)
{
    int64_t blocks = list.largest / COPY_BLOCK_BYTES + 1;
    for (int64_t left = list.count; left > 0; left -= list.count, list.at = end_of(&list)) {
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

static void launch_stretch(const run *state, const ws_stretch *stretch, const ws_blas_setting *blas,
                           ws_outcome *outcome)
{
    const ws_gpu_program *program = state->program;
    if (!stretch->first) launch_copies(state, state->in, blas->stream, outcome);
    for (int32_t at = stretch->first; at < stretch->end; at++) {
        const ws_cuda_launch *launch = &program->cuda.launches.items[at];
        int32_t word = program->cuda.nests[launch->first_nest].word;
        if (launch->kind == WS_LAUNCH_KERNEL) {
            launch_kernel(program->functions[launch->function], launch->blocks, 1,
                          state->workspace + offsetof(ws_mail, table) + word * sizeof(uint64_t), blas->stream,
                          outcome);
            continue;
        }
        void *operands[WS_GEMM_OPERANDS];
        for (int i = 0; i < WS_GEMM_OPERANDS; i++)
            operands[i] = (void *)(uintptr_t)program->mail->table[word + i];
        ws_gpu_gemm_enqueue(&program->gemms[at], blas, operands, outcome);
    }
    if (is_last(program, stretch)) launch_copies(state, state->out, blas->stream, outcome);
}

static void capture_stretch(const run *state, ws_stretch *stretch, ws_outcome *outcome)
{
    ws_blas_setting blas = blas_on(state, state->program->gpu->capturing);
    ws_captured graph = NULL;
    /* The driver keeps a graph that is still running until it ends. */
    if (stretch->graph) WS_CALL_ANYWAY(outcome, cuGraphExecDestroy, stretch->graph);
    stretch->graph = NULL;
    if (is_empty(state, stretch)) return;
    if (stretch->multiplies) ws_blas_use(&blas, outcome);
    if (!WS_CALL(outcome, cuStreamBeginCapture_v2, blas.stream, WS_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        return;
    launch_stretch(state, stretch, &blas, outcome);
    WS_CALL_ANYWAY(outcome, cuStreamEndCapture, blas.stream, &graph);
    if (!WS_CALL(outcome, cuGraphInstantiateWithFlags, &stretch->graph, graph, 0)) stretch->graph = NULL;
    if (graph) WS_CALL_ANYWAY(outcome, cuGraphDestroy, graph);
}

/* Capturing runs nothing, so after a failure the launches can still be made one by one. */
static void capture(const run *state)
{
    ws_gpu_program *program = state->program;
    ws_outcome outcome = {0};
    WS_EACH (stretch, program->stretches)
        capture_stretch(state, stretch, &outcome);
    program->captured = !outcome.status;
    program->report.captures += program->captured;
    program->report.capture_failure = outcome.error;
}

static void download(run *state, int64_t at, int64_t bytes, ws_stream stream)
{
    if (WS_CALL(&state->outcome, cuMemcpyDtoHAsync_v2, (char *)state->program->mail + at,
                (uintptr_t)(state->workspace + at), (size_t)bytes, stream))
        (void)WS_CALL(&state->outcome, cuStreamSynchronize, stream);
}

static void run_stretch(run *state, const ws_stretch *stretch, ws_stream stream)
{
    ws_gpu_program *program = state->program;
    ws_outcome *outcome = &state->outcome;
    if (!stretch->first) {
        if (program->settled && !program->captured && !*program->report.capture_failure.message)
            capture(state);
        ws_upload(&program->gpu->uploads, state->workspace, program->mail, (size_t)end_of(&state->out),
                  stream, outcome);
    }
    if (outcome->status) return;
    if (program->captured) {
        if (stretch->graph && WS_CALL(outcome, cuGraphLaunch, stretch->graph, stream))
            state->overwritten |= stretch->overwrites;
    } else {
        ws_blas_setting blas = blas_on(state, stream);
        if (stretch->multiplies) ws_blas_use(&blas, outcome);
        state->overwritten |= stretch->overwrites && !outcome->status;
        launch_stretch(state, stretch, &blas, outcome);
    }
    if (!is_last(program, stretch) && program->cuda.launches.items[stretch->end].kind == WS_LAUNCH_WAIT)
        download(state, offsetof(ws_mail, failed), sizeof program->mail->failed, stream);
    if (is_last(program, stretch) && program->down_bytes)
        download(state, program->down_at, program->down_bytes, stream);
}

static ws_status run_stretches(run *state, const ws_bindings *bindings, ws_stream stream)
{
    ws_gpu_program *program = state->program;
    WS_EACH (stretch, program->stretches) {
        if (ws_gpu_enter(program->gpu, &state->outcome)) {
            run_stretch(state, stretch, stream);
            ws_gpu_leave(program->gpu, &state->outcome);
        }
        if (state->outcome.status) return state->overwritten ? WS_INVALID : state->outcome.status;
        if (program->mail->failed) return WS_NODE_FAILED;
        if (is_last(program, stretch)) break;
        const ws_cuda_launch *next = &program->cuda.launches.items[stretch->end];
        if (next->kind != WS_LAUNCH_DELEGATE) continue;
        ws_bindings on_gpu = *bindings;
        on_gpu.buffers = program->bases;
        const ws_schedule *schedule = &program->cuda.schedule;
        if (ws_run_delegate(schedule, &schedule->nests.items[next->first_nest], &on_gpu,
                            state->workspace + program->arena_at))
            return WS_NODE_FAILED;
    }
    return WS_OK;
}

ws_status ws_gpu_run(ws_gpu_program *program, const ws_bindings *bindings, ws_stream stream, void *workspace,
                     ws_error *error)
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
    run state = {.program = program, .workspace = workspace};
    fill_mail(&state);
    ws_status status = run_stretches(&state, bindings, stream);
    if (status != WS_OK) return ws_fail(error, status, "%s", state.outcome.error.message);
    program->settled = true;
    program->report.replays += program->captured;
    WS_EACH (transfer, partition->transfers)
        if (transfer->output != WS_NONE)
            memcpy(bindings->buffers[transfer->output],
                   (char *)program->mail + program->transfers_at[transfer - partition->transfers.items],
                   (size_t)transfer->bytes);
    return WS_OK;
}
