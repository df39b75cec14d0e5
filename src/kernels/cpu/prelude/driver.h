/* Runs a program from its tables. Tables, unlike calls, cost the C compiler almost nothing however deep the
 * model. Each thread takes a fixed range of a kernel's tiles, so results do not depend on timing.
 *
 * With WS_SIZED defined, the tables of numbers and each function's `sizes` are among the run's `numbers`. */
#ifndef WS_PRELUDE_DRIVER_H
#define WS_PRELUDE_DRIVER_H

#ifdef _OPENMP
#include <time.h>
int omp_get_thread_num(void), omp_get_num_threads(void); /* not every compiler has omp.h */
#endif

/* A long program is built in parts, side by side. Each takes some of the nests, and the first the tables. */
#ifdef WS_PARTS
#define WS_IN_PART(nest) ((nest) % WS_PARTS == WS_PART)
#define WS_LINKAGE __attribute__((visibility("hidden")))
#else
#define WS_IN_PART(nest) 1
#define WS_LINKAGE static
#endif

enum { WS_SHARED_SUM = 8192, WS_SPINS = 8192 };

/* The piece of its cut axis that a nest is to do. */
typedef struct {
    int64_t start, length;
    void *scratch;
    const struct ws_worker *worker; /* among those that do this very piece */
#ifdef WS_SIZED
    const int64_t *sizes;
#endif
} ws_piece;

typedef int ws_nest_function(char *const *at, const ws_piece *piece); /* nonzero if a check fails */

typedef struct {
    int64_t base; /* a slot, or one of the constants of run.h */
    int64_t offset, bytes_per_unit;
} ws_argument;

typedef struct {
    ws_nest_function *whole, *last; /* for a whole tile, and for a shorter last one; NULL for a delegate */
    int32_t first_argument, argument_count;
#ifdef WS_SIZED
    int32_t whole_sizes,
        last_sizes; /* places in `numbers`. The length per unit comes just before the first */
#else
    int64_t length_per_unit;
#endif
} ws_call;

typedef struct {
    int64_t offset, elements, element_bytes; /* the offset is in each thread's scratch */
    ws_argument total;
} ws_partial_sum;

typedef struct {
    int64_t first_call, call_count, first_sum, sum_count;
    int64_t units, tile, parallel;
} ws_kernel_row;

typedef struct {
    const ws_kernel_row *kernels;
    const ws_call *calls;
    const ws_argument *arguments;
    const ws_partial_sum *sums;
    int kernel_count, call_count;
} ws_tables;

/* What the threads share, each on a cache line of its own. */
typedef struct {
    _Alignas(64) int failed;
    _Alignas(64) int arrived;
    _Alignas(64) unsigned round;
} ws_team;

typedef struct ws_worker {
    const ws_tables *tables;
    const ws_run *run;
    int thread, threads;
    ws_team *team;
} ws_worker;

static char *ws_scratch(const ws_run *run, int thread)
{
    return run->arena + WS_ARENA_BYTES + (int64_t)thread * WS_SCRATCH_BYTES;
}

static inline char *ws_address(const ws_run *run, const ws_argument *argument, char *scratch)
{
    int64_t base = argument->base;
    char *start = base >= 0            ? (char *)run->buffers[base]
                  : base == WS_ARENA   ? run->arena
                  : base == WS_SCRATCH ? scratch
                                       : (char *)run->scalars;
    return start + argument->offset;
}

static int ws_sharers(const ws_kernel_row *kernel, int threads)
{
    int64_t tiles = (kernel->units + kernel->tile - 1) / kernel->tile;
    return !kernel->parallel ? 1 : tiles < threads ? (int)tiles : threads;
}

static void ws_run_tiles(const ws_worker *worker, const ws_kernel_row *kernel)
{
    const ws_tables *tables = worker->tables;
    const ws_run *run = worker->run;
    int sharers = ws_sharers(kernel, worker->threads), timed = run->clock && !worker->thread;
    const int together = kernel->parallel == WS_TOGETHER;
    const ws_worker alone = {tables, run, 0, 1, worker->team};
    if ((worker->thread >= sharers && !together) || __atomic_load_n(&worker->team->failed, __ATOMIC_RELAXED))
        return;
    char *scratch = ws_scratch(run, worker->thread), *at[WS_MOST_ARGUMENTS];
    for (int i = kernel->first_sum; i < kernel->first_sum + kernel->sum_count; i++) {
        const ws_partial_sum *sum = &tables->sums[i];
        __builtin_memset(scratch + sum->offset, 0, sum->elements * sum->element_bytes);
    }
    int64_t unit = 0, end = kernel->units;
    if (sharers > 1) {
        int64_t tiles = (kernel->units + kernel->tile - 1) / kernel->tile;
        unit = tiles * worker->thread / sharers * kernel->tile;
        if (worker->thread + 1 < sharers) end = tiles * (worker->thread + 1) / sharers * kernel->tile;
    }
    for (; unit < end; unit += kernel->tile) {
        int64_t units = end - unit < kernel->tile ? end - unit : kernel->tile;
        for (int number = kernel->first_call; number < kernel->first_call + kernel->call_count; number++) {
            const ws_call *call = &tables->calls[number];
            const ws_argument *arguments = tables->arguments + call->first_argument;
            for (int i = 0; i < call->argument_count; i++)
                at[i] = ws_address(run, &arguments[i], scratch) + unit * arguments[i].bytes_per_unit;
            ws_piece piece = {.scratch = scratch + WS_TILE_SCRATCH_BYTES,
                              .worker = together ? worker : &alone};
#ifdef WS_SIZED
            const int64_t per_unit = run->numbers[call->whole_sizes - 1];
            piece.sizes = run->numbers + (units == kernel->tile ? call->whole_sizes : call->last_sizes);
#else
            const int64_t per_unit = call->length_per_unit;
#endif
            piece.start = unit * per_unit;
            piece.length = units * per_unit;
            double began = timed ? run->clock() : 0;
            if ((units == kernel->tile ? call->whole : call->last)(at, &piece))
                __atomic_store_n(&worker->team->failed, 1, __ATOMIC_RELAXED);
            if (timed) run->seconds[number] += run->clock() - began;
        }
    }
}

#define WS_DEFINE_ADD_UP(T) \
    static void ws_add_up_##T(const ws_run *run, ws_##T *total, const char *first, int parts, int64_t from, \
                              int64_t to) \
    { \
        for (; from + WS_LANES <= to; from += WS_LANES) { \
            ws_v##T sum = ws_load_##T((const ws_##T *)first + from); \
            for (int64_t part = 1; part < parts; part++) \
                sum += ws_load_##T((const ws_##T *)(first + part * WS_SCRATCH_BYTES) + from); \
            ws_store_##T(total + from, sum); \
        } \
        for (; from < to; from++) { \
            total[from] = ((const ws_##T *)first)[from]; \
            for (int64_t part = 1; part < parts; part++) \
                total[from] += ((const ws_##T *)(first + part * WS_SCRATCH_BYTES))[from]; \
        } \
    }

#if WS_SUM_COUNT
WS_DEFINE_ADD_UP(f32)
WS_DEFINE_ADD_UP(f64)

/* Returns whether threads other than the first took part. */
static int ws_add_up(const ws_worker *worker, const ws_kernel_row *kernel)
{
    int parts = ws_sharers(kernel, worker->threads), shared = 0;
    for (int i = kernel->first_sum; i < kernel->first_sum + kernel->sum_count; i++) {
        const ws_partial_sum *sum = &worker->tables->sums[i];
        int adders = sum->elements < WS_SHARED_SUM ? 1 : parts;
        shared |= adders > 1;
        if (worker->thread >= adders || __atomic_load_n(&worker->team->failed, __ATOMIC_RELAXED)) continue;
        int64_t from = sum->elements * worker->thread / adders,
                to = sum->elements * (worker->thread + 1) / adders;
        const char *first = ws_scratch(worker->run, 0) + sum->offset;
        void *total = ws_address(worker->run, &sum->total, 0);
        if (sum->element_bytes == 4)
            ws_add_up_f32(worker->run, total, first, parts, from, to);
        else
            ws_add_up_f64(worker->run, total, first, parts, from, to);
    }
    return shared;
}
#else
#define ws_add_up(worker, kernel) 0
#endif

/* OpenMP's barrier spins for milliseconds, which on a busy machine keeps out the very thread it waits for.
 * This one soon naps instead; yielding would give away a whole time slice. */
static void ws_meet(const ws_worker *worker)
{
#ifdef _OPENMP
    ws_team *team = worker->team;
    if (worker->threads == 1) return;
    unsigned round = __atomic_load_n(&team->round, __ATOMIC_RELAXED);
    if (__atomic_add_fetch(&team->arrived, 1, __ATOMIC_ACQ_REL) == worker->threads) {
        __atomic_store_n(&team->arrived, 0, __ATOMIC_RELAXED);
        __atomic_store_n(&team->round, round + 1, __ATOMIC_RELEASE);
    }
    for (int spins = 0; __atomic_load_n(&team->round, __ATOMIC_ACQUIRE) == round; spins += spins < WS_SPINS) {
        if (spins == WS_SPINS) nanosleep(&(struct timespec){0, 1000}, 0);
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
#endif
}

/* Every thread goes through every kernel, even after a failure, so that all of them meet at every barrier. */
static void ws_run_kernels(const ws_worker *worker, int first, int end)
{
    const ws_run *run = worker->run;
    int timed = run->clock && !worker->thread, others_busy = 0;
    for (int number = first; number < end; number++) {
        const ws_kernel_row *kernel = &worker->tables->kernels[number];
        double began = timed ? run->clock() : 0;
        if (others_busy || (kernel->parallel && number > first)) ws_meet(worker);
        if (run->enter_kernel && !worker->thread) run->enter_kernel(run->listener, number);
        ws_run_tiles(worker, kernel);
        others_busy = kernel->parallel;
        if (kernel->sum_count) {
            if (others_busy) ws_meet(worker);
            others_busy = ws_add_up(worker, kernel);
        }
        if (!run->clock) continue;
        if (others_busy) ws_meet(worker);
        if (timed) run->seconds[worker->tables->call_count + number] += run->clock() - began;
    }
}

/* The kernels between two delegates share one parallel region. */
static int ws_drive(const ws_tables *tables, const ws_run *run)
{
    ws_team team = {0};
    for (int first = 0, end = 0; first < tables->kernel_count && !team.failed; first = end + 1) {
        int parallel = 0;
        for (end = first; end < tables->kernel_count && tables->calls[tables->kernels[end].first_call].whole;
             end++)
            parallel |= tables->kernels[end].parallel;
#ifdef _OPENMP
        if (parallel && run->threads > 1) {
#pragma omp parallel num_threads(run->threads)
            ws_run_kernels(&(ws_worker){tables, run, omp_get_thread_num(), omp_get_num_threads(), &team},
                           first, end);
        } else
#endif
            ws_run_kernels(&(ws_worker){tables, run, 0, 1, &team}, first, end);
        if (team.failed || end == tables->kernel_count) break;
        if (run->enter_kernel) run->enter_kernel(run->listener, end);
        double began = run->clock ? run->clock() : 0;
        team.failed = !run->delegate(run->host, tables->kernels[end].first_call);
        if (!run->clock) continue;
        double spent = run->clock() - began;
        run->seconds[tables->kernels[end].first_call] += spent;
        run->seconds[tables->call_count + end] += spent;
    }
    return team.failed;
}

#endif
