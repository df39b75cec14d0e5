#define _GNU_SOURCE
#include "runtime/cpu/program.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "kernels/cpu/emit.h"
#include "kernels/cpu/onednn.h"
#include "kernels/cpu/prelude/run.h"
#include "passes/pipeline.h"
#include "passes/schedule/cost.h"
#include "runtime/cpu/compiler.h"
#include "runtime/cpu/library.h"

enum {
    KEPT_ARENAS = 2,
    LARGE_ARENA = 8 << 20,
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
};

ws_status ws_host_target(ws_target *target, ws_error *error)
{
    long cache = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    /* The rest of the cache is for what tiles share, such as weights. */
    *target = (ws_target){ws_processors(), (cache > 0 ? cache : USUAL_CACHE_BYTES) * 3 / 8, BARRIER_COST, 0};
    return ws_parse_fusions(getenv("WHOLESTEP_DISABLE_FUSIONS"), &target->disabled, error);
}

static ws_status build(ws_program *program, const ws_graph *graph, const ws_target *target, ws_error *error)
{
    ws_schedule *schedule = &program->schedule;
    ws_status status = ws_verify(graph, error);
    if (status == WS_OK) status = ws_schedule_graph(graph, target, schedule, error);
    if (status != WS_OK) return status;
    double cycles = 0;
    WS_EACH (nest, schedule->nests)
        cycles += ws_nest_cost(schedule, nest);
    program->work = cycles < 1e17 ? (int64_t)cycles * WORK_PER_CYCLE : INT64_MAX;
    ws_program_needs needs = ws_emit_program(schedule, &program->source);
    program->scratch_bytes = needs.scratch_bytes;
    if (program->source.failed) return ws_fail(error, WS_NO_MEMORY, "out of memory while writing a program");
    ws_write_dump(graph, "c", &program->source);
    if (needs.calls_onednn) (void)ws_onednn_open(NULL, NULL); /* the program can do without */
    status = ws_library_load(ws_text_string(&program->source), needs.pieces, &program->library, error);
    if (status != WS_OK) return status;
    void *entry = ws_library_symbol(program->library, "wholestep_run");
    memcpy((void *)&program->entry, (const void *)&entry, sizeof entry);
    return entry ? WS_OK : ws_fail(error, WS_BUILD_FAILED, "the compiled program has no entry point");
}

bool ws_program_fits(const ws_program *program, const int64_t *symbols)
{
    return program && symbols;
}

bool ws_program_is_tuned_for(const ws_program *program, const int64_t *symbols)
{
    return program && symbols;
}

ws_status ws_program_compile_for(const ws_graph *graph, const ws_sizing *sizing, const ws_target *target,
                                 ws_program **program, ws_error *error)
{
    *program = NULL;
    if (sizing) return ws_fail(error, WS_UNSUPPORTED, "sizes that vary are not compiled");
    *program = calloc(1, sizeof **program);
    if (!*program) return ws_fail(error, WS_NO_MEMORY, "out of memory while compiling a program");
    ws_status status = build(*program, graph, target, error);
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

static arena *take_arena(int64_t bytes)
{
    for (int i = 0; i < KEPT_ARENAS; i++) {
        arena *memory = atomic_exchange(&idle[i], NULL);
        if (memory && memory->bytes >= bytes) return memory;
        free_arena(memory);
    }
#ifdef __GLIBC__
    /* The heap that eager or interpreted steps left free would otherwise stay resident beside the arena. */
    if (bytes >= LARGE_ARENA) (void)malloc_trim(0);
#endif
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
    ws_status failure;
} delegation;

static int run_delegate(void *context, int number)
{
    delegation *run = context;
    const ws_schedule *schedule = &run->program->schedule;
    ws_status status = ws_run_delegate(schedule, &schedule->nests.items[number], run->bindings, run->arena);
    if (status != WS_OK) run->failure = status;
    return status == WS_OK;
}

static double now(void)
{
    struct timespec time;
    (void)clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

ws_status ws_program_run(ws_program *program, const ws_bindings *bindings)
{
    int threads = bindings->threads > 1 ? bindings->threads : 1;
    arena *memory = take_arena(ws_program_memory(program, threads));
    if (!memory) return WS_NO_MEMORY;
    delegation host = {program, bindings, (char *)(memory + 1), WS_NODE_FAILED};
    int failed = program->entry(&(ws_run){.buffers = bindings->buffers,
                                          .scalars = bindings->scalars,
                                          .arena = host.arena,
                                          .threads = threads,
                                          .onednn = ws_onednn_table(),
                                          .delegate = run_delegate,
                                          .host = &host,
                                          .clock = bindings->seconds ? now : NULL,
                                          .seconds = bindings->seconds,
                                          .enter_kernel = bindings->enter_kernel,
                                          .listener = bindings->listener});
    keep_arena(memory);
    return failed ? host.failure : WS_OK;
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
    free(program);
}
