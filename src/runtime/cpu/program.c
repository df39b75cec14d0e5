#define _GNU_SOURCE
#include "runtime/cpu/program.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "kernels/cpu/emit.h"
#include "kernels/cpu/primitives.h"
#include "passes/pipeline.h"
#include "passes/schedule/cost.h"
#include "runtime/cpu/library.h"
#include "runtime/sizes.h"
#include "support/platform.h"

enum {
    KEPT_ARENAS = 2,
    LARGE_ARENA = 8 << 20,
    LARGE_WORK = 1 << 26,
    MANY_NESTS = 10000,
    USUAL_CACHE_BYTES = 1 << 20,
    BARRIER_COST = 2500,
    WORK_PER_CYCLE = 8
};

/* The header of one run's memory, which follows it. */
typedef struct {
    _Alignas(WS_ALIGNMENT) int64_t bytes;
} arena;

/* Programs mostly run one at a time, so all share these: a process needs as much as its largest, and not
 * their sum. */
static _Atomic(arena *) idle[KEPT_ARENAS];

struct ws_program {
    ws_schedule schedule;
    ws_text source;
    ws_library *library;
    int (*entry)(const ws_run *run);
    int64_t scratch_bytes, work;
    bool is_sized; /* the numbers above are then the example's */
    ws_program_sizes sizes;
};

ws_status ws_host_target(ws_target *target, ws_error *error)
{
    const int64_t cache = ws_core_cache_bytes();
    /* The rest of the cache is for what tiles share, such as weights. */
    *target = (ws_target){ws_processors(), (cache > 0 ? cache : USUAL_CACHE_BYTES) * 3 / 8, BARRIER_COST,
                          .engine = &ws_onednn_engine};
    return ws_parse_fusions(getenv("WHOLESTEP_DISABLE_FUSIONS"), &target->disabled, error);
}

static int64_t estimate_work(const ws_schedule *schedule)
{
    double cycles = 0;
    WS_EACH (nest, schedule->nests)
        cycles += ws_nest_cost(schedule, nest);
    return cycles < 1e17 ? (int64_t)cycles * WORK_PER_CYCLE : INT64_MAX;
}

static ws_status write_fixed(ws_program *program, const ws_graph *graph, const ws_target *target,
                             ws_program_needs *needs, ws_error *error)
{
    ws_status status = ws_schedule_graph(graph, target, &program->schedule, error);
    if (status == WS_OK) *needs = ws_emit_program(&program->schedule, NULL, &program->source);
    return status;
}

/* Replaces the algebra and the program's schedule. */
static ws_status schedule_near(ws_program *program, const ws_graph *graph, const ws_sizing *sizing,
                               const int64_t *near, const ws_target *target, ws_algebra **algebra,
                               ws_error *error)
{
    ws_schedule_free(&program->schedule);
    ws_close_algebra(*algebra);
    if (!(*algebra = ws_open_algebra(sizing, near)))
        return ws_fail(error, WS_NO_MEMORY, "out of memory while compiling a program");
    return ws_schedule_sized_graph(graph, sizing, target, &program->schedule, error);
}

static ws_status write_sized(ws_program *program, const ws_graph *graph, const ws_sizing *sizing,
                             const ws_target *target, ws_program_needs *needs, ws_error *error)
{
    ws_size_list numbers = {0};
    ws_algebra *algebra = NULL;
    int64_t near[WS_MAX_SYMBOLS];
    memcpy(near, sizing->example, sizeof near);
    ws_status status = schedule_near(program, graph, sizing, near, target, &algebra, error);
    if (status == WS_OK && ws_aim_higher(algebra, &program->schedule, target, near))
        status = schedule_near(program, graph, sizing, near, target, &algebra, error);
    if (status == WS_OK) {
        *needs = ws_emit_program(&program->schedule, &numbers, &program->source);
        program->source.failed |= !ws_keep_sizes(&program->sizes, algebra, &program->schedule, &numbers);
        program->is_sized = true;
        needs->scratch_bytes = ws_at_example(needs->scratch_bytes);
        ws_settle_schedule(&program->schedule);
        status = ws_algebra_status(error);
    }
    free(numbers.numbers.items);
    ws_close_algebra(algebra);
    return status;
}

static ws_status build(ws_program *program, const ws_graph *graph, const ws_sizing *sizing,
                       const ws_target *target, ws_error *error)
{
    ws_program_needs needs = {0};
    ws_status status = ws_verify(graph, error);
    if (status != WS_OK) return status;
    status = sizing ? write_sized(program, graph, sizing, target, &needs, error)
                    : write_fixed(program, graph, target, &needs, error);
    if (status != WS_OK) return status;
    program->work = estimate_work(&program->schedule);
    program->scratch_bytes = needs.scratch_bytes;
    if (program->source.failed) return ws_fail(error, WS_NO_MEMORY, "out of memory while writing a program");
    ws_write_dump(graph, "c", &program->source);
    status = ws_library_load(ws_text_string(&program->source), needs.pieces, &program->library, error);
    if (status != WS_OK) return status;
    /* What learning or an interpreted step left free would stay resident beside the new optimizer state. */
    if (program->work >= LARGE_WORK || program->schedule.nests.count >= MANY_NESTS) ws_trim_heap();
    void *entry = ws_library_symbol(program->library, "wholestep_run");
    memcpy((void *)&program->entry, (const void *)&entry, sizeof entry);
    return entry ? WS_OK : ws_fail(error, WS_BUILD_FAILED, "the compiled program has no entry point");
}

bool ws_program_fits(const ws_program *program, const int64_t *symbols)
{
    return !program->is_sized || ws_check_sizes(&program->sizes, symbols) == WS_OK;
}

bool ws_program_is_tuned_for(const ws_program *program, const int64_t *symbols)
{
    return ws_sizes_are_tuned_for(&program->sizes, symbols);
}

ws_status ws_program_compile_for(const ws_graph *graph, const ws_sizing *sizing, const ws_target *target,
                                 ws_program **program, ws_error *error)
{
    *program = calloc(1, sizeof **program);
    if (!*program) return ws_fail(error, WS_NO_MEMORY, "out of memory while compiling a program");
    ws_status status = build(*program, graph, sizing, target, error);
    if (status == WS_OK) return status;
    ws_program_free(*program);
    *program = NULL;
    return status;
}

/* Running. */

int64_t ws_program_memory(const ws_program *program, int threads)
{
    return program->schedule.arena_bytes + threads * program->scratch_bytes;
}

/* Mapped rather than allocated, so that the system gets it back whatever surrounds it. */
static void free_arena(arena *memory)
{
    if (memory) (void)munmap(memory, sizeof(arena) + (size_t)memory->bytes);
}

/* One for sizes that vary gets room to grow, which costs nothing until it is touched. */
static arena *take_arena(int64_t bytes, bool may_grow)
{
    for (int i = 0; i < KEPT_ARENAS; i++) {
        arena *memory = atomic_exchange(&idle[i], NULL);
        if (memory && memory->bytes >= bytes) return memory;
        free_arena(memory);
    }
    if (bytes >= LARGE_ARENA) ws_trim_heap();
    if (may_grow) bytes += bytes / 2;
    size_t length = sizeof(arena) + (size_t)bytes;
    arena *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    (void)madvise(memory, length, MADV_HUGEPAGE);
#endif
    memory->bytes = bytes;
    return memory;
}

static void keep_arena(arena *memory)
{
    for (int i = 0; i < KEPT_ARENAS && memory; i++)
        memory = atomic_exchange(&idle[i], memory);
    free_arena(memory);
}

typedef struct {
    const ws_program *program;
    const ws_bindings *bindings;
    char *arena;
    const int64_t *numbers;
    ws_status failure;
} delegation;

static int run_delegate(void *context, int number)
{
    delegation *run = context;
    const ws_schedule *schedule = &run->program->schedule;
    const int64_t *numbers = run->numbers ? run->numbers + run->program->sizes.delegates[number] : NULL;
    ws_status status =
        ws_run_delegate(schedule, &schedule->nests.items[number], run->bindings, run->arena, numbers);
    if (status != WS_OK) run->failure = status;
    return status == WS_OK;
}

static double now(void)
{
    struct timespec time;
    (void)clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static ws_status run_with(const ws_program *program, const ws_bindings *bindings, const int64_t *numbers)
{
    int threads = bindings->threads > 1 ? bindings->threads : 1;
    int64_t bytes = numbers ? numbers[WS_ARENA_BYTES_AT] + threads * numbers[WS_SCRATCH_BYTES_AT]
                            : ws_program_memory(program, threads);
    arena *memory = take_arena(bytes, numbers != NULL);
    if (!memory) return WS_NO_MEMORY;
    delegation host = {program, bindings, (char *)(memory + 1), numbers, WS_NODE_FAILED};
    int failed = program->entry(&(ws_run){.buffers = bindings->buffers,
                                          .scalars = bindings->scalars,
                                          .numbers = numbers,
                                          .arena = host.arena,
                                          .threads = threads,
                                          .multiply = ws_onednn_multiply,
                                          .delegate = run_delegate,
                                          .host = &host,
                                          .clock = bindings->seconds ? now : NULL,
                                          .seconds = bindings->seconds,
                                          .enter_kernel = bindings->enter_kernel,
                                          .listener = bindings->listener});
    keep_arena(memory);
    return failed ? host.failure : WS_OK;
}

/* Not inlined, so that a run of fixed shapes does not set aside the room. */
__attribute__((noinline)) static ws_status run_sized(const ws_program *program, const ws_bindings *bindings)
{
    ws_evaluation evaluation;
    ws_status status = ws_evaluate_sizes(&program->sizes, bindings->symbols, &evaluation);
    if (status == WS_OK) status = run_with(program, bindings, evaluation.values);
    ws_end_evaluation(&evaluation);
    return status;
}

ws_status ws_program_run(ws_program *program, const ws_bindings *bindings)
{
    return program->is_sized ? run_sized(program, bindings) : run_with(program, bindings, NULL);
}

int64_t ws_program_work(const ws_program *program)
{
    return program->work;
}

const char *ws_program_source(const ws_program *program)
{
    return ws_text_string(&program->source);
}

const ws_schedule *ws_program_schedule(const ws_program *program)
{
    return &program->schedule;
}

void ws_program_free(ws_program *program)
{
    if (!program) return;
    for (int i = 0; i < KEPT_ARENAS; i++)
        free_arena(atomic_exchange(&idle[i], NULL));
    if (program->library) ws_library_free(program->library);
    ws_schedule_free(&program->schedule);
    ws_text_free(&program->source);
    ws_program_sizes_free(&program->sizes);
    free(program);
}
