/* Compiles a ws_gpu_program, and frees it. */
#include <limits.h>
#include <stdlib.h>

#include "kernels/code.h"
#include "kernels/cuda/emit.h"
#include "passes/graph/passes.h"
#include "runtime/cuda/cubin.h"
#include "runtime/cuda/parts.h"

static bool no_memory(ws_outcome *outcome)
{
    outcome->status = ws_fail(&outcome->error, WS_NO_MEMORY, "out of memory while compiling for CUDA");
    return false;
}

static void free_schedule(ws_gpu_program *program)
{
    for (size_t i = 0; program->gemms && i < program->cuda.launches.count; i++)
        ws_gpu_gemm_free(&program->gemms[i]);
    free(program->gemms);
    program->gemms = NULL;
    ws_cuda_schedule_free(&program->cuda);
}

/* False also if cuBLASLt refuses a bias. */
static bool make_schedule(ws_gpu_program *program, const ws_cuda_options *options, bool tf32,
                          ws_outcome *outcome)
{
    ws_cuda_schedule *cuda = &program->cuda;
    if ((outcome->status =
             ws_cuda_schedule_graph(&program->partition.device, options, cuda, &outcome->error)))
        return false;
    if (!(program->gemms = calloc(cuda->launches.count + 1, sizeof *program->gemms)))
        return no_memory(outcome);
    if (!ws_gpu_enter(program->gpu, outcome)) return false;
    bool prepared = true;
    WS_EACH (launch, cuda->launches) {
        if (!ws_assume_at_most(launch->blocks, INT_MAX))
            outcome->status = ws_fail(&outcome->error, WS_UNSUPPORTED, "a kernel is too large for one grid");
        if (launch->kind == WS_LAUNCH_GEMM && prepared)
            prepared =
                ws_gpu_gemm_prepare(program->gpu, cuda, &cuda->schedule.nests.items[launch->first_nest], tf32,
                                    &program->gemms[launch - cuda->launches.items], outcome);
    }
    ws_gpu_leave(program->gpu, outcome);
    return prepared && !outcome->status;
}

static bool load_kernels(ws_gpu_program *program, ws_outcome *outcome)
{
    int32_t count = ws_cuda_emit(&program->cuda, &program->source);
    program->functions = (ws_function *)calloc((size_t)count + 1, sizeof *program->functions);
    if (program->source.failed || !program->functions) return no_memory(outcome);
    if ((outcome->status = ws_algebra_status(&outcome->error))) return false;
    char *image = ws_cubin_for(ws_text_string(&program->source), program->gpu->architecture, outcome);
    if (ws_gpu_enter(program->gpu, outcome)) {
        ws_gpu_sweep(program->gpu, outcome);
        if (!WS_CALL(outcome, cuModuleLoadData, &program->module, image)) program->module = NULL;
        (void)WS_CALL(outcome, cuModuleGetFunction, &program->copy, program->module, "ws_copy");
        for (int32_t i = 0; i < count; i++)
            (void)WS_CALL(outcome, cuModuleGetFunction, &program->functions[i], program->module,
                          ws_code_of("kernel_%d", i).text);
        ws_gpu_leave(program->gpu, outcome);
    }
    free(image);
    return !outcome->status;
}

static bool find_stretches(ws_gpu_program *program)
{
    const ws_schedule *schedule = &program->cuda.schedule;
    ws_stretch stretch = {0};
    WS_EACH (launch, program->cuda.launches) {
        if (launch->kind == WS_LAUNCH_DELEGATE || launch->kind == WS_LAUNCH_WAIT) {
            program->report.waits = true;
            if (launch->kind == WS_LAUNCH_DELEGATE &&
                ws_cuda_is_capturable(&program->cuda, &schedule->nests.items[launch->first_nest])) {
                stretch.end++;
                stretch.delegates = true;
                continue;
            }
            if (!WS_PUSH(program->stretches, stretch)) return false;
            stretch = (ws_stretch){.first = stretch.end + 1, .end = stretch.end + 1};
            continue;
        }
        bool is_last = (size_t)++stretch.end == program->cuda.launches.count;
        for (int32_t at = launch->first_nest;
             at < (is_last ? (int32_t)schedule->nests.count : launch[1].first_nest); at++)
            stretch.overwrites |= ws_nest_overwrites(schedule, &schedule->nests.items[at]);
        stretch.multiplies |= launch->kind == WS_LAUNCH_GEMM;
        ++*(launch->kind == WS_LAUNCH_GEMM ? &program->report.products : &program->report.kernels);
    }
    return WS_PUSH(program->stretches, stretch);
}

static bool list_slots(ws_gpu_program *program)
{
    WS_EACH (buffer, program->cuda.schedule.buffers) {
        if (buffer->space != WS_IN_SLOT || buffer->at >= program->partition.slot_count) continue;
        ws_cuda_slot use = program->cuda.slots[buffer - program->cuda.schedule.buffers.items];
        int64_t bytes = ws_times(buffer->elements, ws_dtype_bytes(buffer->dtype));
        if (!WS_PUSH(program->slots, (ws_gpu_slot){buffer->at, bytes, .use = use})) return false;
    }
    return true;
}

static int64_t place_transfers(ws_gpu_program *program, ws_transfer_route route, int64_t at)
{
    WS_EACH (transfer, program->partition.transfers) {
        if (transfer->route != route) continue;
        at = program->transfers_at[transfer - program->partition.transfers.items] =
            ws_round_up(at, WS_CUDA_ALIGNMENT);
        at += transfer->bytes;
    }
    return ws_round_up(at, WS_CUDA_ALIGNMENT);
}

static bool lay_out_memory(ws_gpu_program *program)
{
    size_t transfers = program->partition.transfers.count;
    program->workspace_base = (int32_t)(program->partition.slot_count + (int64_t)transfers);
    program->bases = (void **)calloc((size_t)program->workspace_base + 1, sizeof(void *));
    program->host_buffers = (void **)calloc((size_t)program->workspace_base + 1, sizeof(void *));
    program->transfers_at = calloc(transfers + 1, sizeof(int64_t));
    if (!program->bases || !program->host_buffers || !program->transfers_at) return false;
    program->sizes_at = (int64_t)(sizeof(ws_mail) + program->cuda.words * sizeof(uint64_t));
    program->copies_at =
        place_transfers(program, WS_TRANSFER_UP,
                        program->sizes_at + (int64_t)(program->cuda.sizes.numbers.count * sizeof(int64_t)));
    program->down_at =
        program->copies_at + (int64_t)(program->slots.count * 2 * WS_COPY_WORDS * sizeof(uint64_t));
    program->down_bytes = place_transfers(program, WS_TRANSFER_DOWN, program->down_at) - program->down_at;
    program->mail_bytes = place_transfers(program, WS_TRANSFER_KEPT, program->down_at + program->down_bytes);
    program->blas_at = ws_round_up(program->down_at + program->down_bytes, WS_WORKSPACE_ALIGNMENT);
    program->arena_at =
        program->blas_at + (program->report.products ? (int64_t)ws_blas_workspace_bytes(program->gpu) : 0);
    program->fixed_bytes =
        ws_padded(ws_plus(program->arena_at, program->cuda.schedule.arena_bytes), WS_WORKSPACE_ALIGNMENT);
    program->report.waits |= program->down_bytes > 0;
    if (!(program->mail = calloc(1, (size_t)program->mail_bytes))) return false;
    program->mail->one64 = program->mail->one32 = 1;
    for (size_t i = 0; i < transfers; i++)
        program->host_buffers[program->partition.slot_count + (int64_t)i] =
            (char *)program->mail + program->transfers_at[i];
    return true;
}

/* Fills in the numbers of the table, and lists its addresses. */
static bool link_table(ws_gpu_program *program)
{
    const ws_cuda_schedule *cuda = &program->cuda;
    WS_EACH (nest, cuda->schedule.nests) {
        if (nest->kind == WS_NEST_DELEGATE) continue;
        int32_t word = cuda->nests[nest - cuda->schedule.nests.items].word;
        if (!WS_RESERVE(program->relocations, nest->accesses.count + WS_EXTRA_WORDS)) return false;
        WS_EACH (access, nest->accesses) {
            if (access->buffer == WS_NONE) {
                program->mail->table[word++] = (uint64_t)access->offset;
                continue;
            }
            const ws_storage *buffer = &cuda->schedule.buffers.items[access->buffer];
            int64_t offset = ws_times(access->offset, ws_dtype_bytes(buffer->dtype));
            program->relocations.items[program->relocations.count++] =
                buffer->space == WS_IN_SLOT
                    ? (ws_relocation){word++, (int32_t)buffer->at, offset}
                    : (ws_relocation){word++, program->workspace_base,
                                      ws_plus(ws_plus(buffer->at, program->arena_at), offset)};
        }
        program->mail->table[word + WS_ITEMS_WORD] = (uint64_t)ws_nest_points(nest);
        if (nest->kind == WS_NEST_CHECK)
            program->relocations.items[program->relocations.count++] =
                (ws_relocation){word + WS_ITEMS_WORD, program->workspace_base, offsetof(ws_mail, failed)};
        if (cuda->sizes.numbers.count)
            program->relocations.items[program->relocations.count++] =
                (ws_relocation){word + WS_SIZES_WORD, program->workspace_base, program->sizes_at};
    }
    return true;
}

static void build_for_device(ws_gpu_program *program, const ws_gpu_settings *settings, unsigned disabled,
                             ws_outcome *outcome)
{
    if (!(program->gpu = ws_gpu_numbered(settings->ordinal, outcome))) return;
    /* cuBLASLt chooses its algorithm for exact sizes. */
    ws_cuda_options options = {settings->deterministic, settings->blocking_checks, !settings->sizing,
                               disabled, settings->capturable};
    if (!make_schedule(program, &options, settings->tf32, outcome) && !outcome->status) {
        free_schedule(program);
        options.bias_epilogues = false;
        make_schedule(program, &options, settings->tf32, outcome);
    }
    if (outcome->status || !load_kernels(program, outcome)) return;
    if (!find_stretches(program) || !list_slots(program) || !lay_out_memory(program) || !link_table(program))
        no_memory(outcome);
    program->cuda.options.capturable = NULL; /* it is the caller's */
    program->report.schedule = &program->cuda.schedule;
    program->report.source = ws_text_string(&program->source);
}

static void build(ws_gpu_program *program, const ws_graph *graph, const bool *on_host, int64_t slot_count,
                  const ws_gpu_settings *settings, ws_outcome *outcome)
{
    ws_target target;
    ws_error *error = &outcome->error;
    if ((outcome->status = ws_host_target(&target, error)) || (outcome->status = ws_verify(graph, error)))
        return;
    const ws_sizing *sizing = settings->sizing;
    ws_algebra *algebra = sizing ? ws_open_algebra(sizing, sizing->example) : NULL;
    ws_graph varying = {0};
    if (sizing && !algebra) no_memory(outcome);
    if (algebra && !(outcome->status = ws_vary_graph(graph, sizing, &varying, error)))
        outcome->status = ws_algebra_status(error);
    if (!outcome->status)
        outcome->status =
            ws_partition_graph(sizing ? &varying : graph, on_host, slot_count, &program->partition, error);
    if (!outcome->status) build_for_device(program, settings, target.disabled, outcome);
    if (!outcome->status && algebra && !ws_gpu_keep_sizes(program, algebra)) no_memory(outcome);
    if (!outcome->status) outcome->status = ws_algebra_status(error);
    ws_graph_free(&varying);
    ws_close_algebra(algebra);
    target.threads = 1;
    target.engine = NULL;
    if (!outcome->status && ws_count(&program->partition.host))
        outcome->status =
            ws_program_compile_for(&program->partition.host, NULL, &target, &program->host, error);
}

/* Makes the schedule's renaming start from the caller's graph, as it does for the CPU. */
static void link_renamings(ws_gpu_program *program, ws_id count)
{
    ws_id *renamed = program->partition.renamed;
    for (ws_id id = 0; id < count; id++)
        if (renamed[id] != WS_NONE) renamed[id] = program->cuda.schedule.renamed[renamed[id]];
    program->partition.renamed = program->cuda.schedule.renamed;
    program->cuda.schedule.renamed = renamed;
}

bool ws_gpu_supports(ws_op op)
{
    return ws_cuda_has_kernel(op);
}

ws_status ws_gpu_compile(const ws_graph *graph, const bool *on_host, int64_t slot_count,
                         const ws_gpu_settings *settings, ws_gpu_program **program, ws_error *error)
{
    ws_outcome outcome = {0};
    if (!(*program = calloc(1, sizeof **program)))
        return ws_fail(error, WS_NO_MEMORY, "out of memory while compiling for CUDA");
    build(*program, graph, on_host, slot_count, settings, &outcome);
    if (!outcome.status) {
        link_renamings(*program, ws_count(graph));
        return WS_OK;
    }
    ws_gpu_program_free(*program);
    *program = NULL;
    return ws_fail(error, outcome.status, "%s", outcome.error.message);
}

const ws_gpu_report *ws_gpu_report_of(const ws_gpu_program *program)
{
    return &program->report;
}

void ws_gpu_program_free(ws_gpu_program *program)
{
    if (!program) return;
    WS_EACH (stretch, program->stretches)
        ws_gpu_retire(program->gpu, NULL, stretch->graph);
    ws_gpu_retire(program->gpu, program->module, NULL);
    free_schedule(program);
    ws_program_free(program->host);
    ws_partition_free(&program->partition);
    ws_text_free(&program->source);
    ws_program_sizes_free(&program->sizes);
    ws_end_evaluation(&program->evaluation);
    free((void *)program->patched.items);
    free((void *)program->functions);
    free(program->stretches.items);
    free(program->relocations.items);
    free(program->slots.items);
    free(program->mail);
    free(program->transfers_at);
    free((void *)program->bases);
    free((void *)program->host_buffers);
    free(program);
}
