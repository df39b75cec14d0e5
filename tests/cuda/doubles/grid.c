/* Runs a kernel over its grid. A block's threads are coroutines, which yield at barriers and shuffles. Blocks
 * and threads take their turns in changing orders, and in small grids every access is checked for races. */
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "doubles.h"

enum {
    MOST_THREADS = 1024,
    WARP = 32,
    STACK_BYTES = 1 << 17,
    WATCHED_BLOCKS = 128,
    WATCHED_PLACES = 1 << 15
};
enum { READS, WRITES, RACES }; /* as in the prelude */
typedef enum { READY, AT_SHUFFLE, AT_BARRIER, FINISHED } standing;

typedef struct {
    void *place[5]; /* for __builtin_setjmp */
    standing state;
    unsigned offered, received;
    int distance;
} thread;

typedef struct {
    uint32_t block, thread, phase; /* block 0 is none; phases are divided by barriers */
} visit;

typedef struct {
    const void *address;
    uint64_t launch;
    visit first[3], last[3]; /* by kind of access */
} watch;

doubles_dim threadIdx, blockIdx, gridDim;

static thread threads[MOST_THREADS];
static unsigned started;
static void *scheduler[5];
static void (*running)(const void *table);
static const void *argument;
static watch watches[WATCHED_PLACES];
static uint64_t launches;
static visit now;
static bool watching;

__attribute__((noinline, noreturn)) static void jump(void **to)
{
    __builtin_longjmp(to, 1);
}

static void save_and_jump(void **from, void **to)
{
    if (!__builtin_setjmp(from)) jump(to);
}

/* Through a pointer, so that the compiler assumes nothing of what a call leaves alone. */
static void (*volatile swap)(void **from, void **to) = save_and_jump;

static void yield(standing state)
{
    threads[threadIdx.x].state = state;
    swap(threads[threadIdx.x].place, scheduler);
}

static void live(void)
{
    for (;;) {
        yield(FINISHED);
        running(argument);
    }
}

static void start_thread(void)
{
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
    makecontext(&context, live, 0);
    threadIdx.x = started++;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void doubles_barrier(void)
{
    yield(AT_BARRIER);
}

unsigned doubles_shuffle(unsigned mask, unsigned value, int distance)
{
    REQUIRE(mask == 0xFFFFFFFF && distance > 0 && distance < WARP);
    threads[threadIdx.x].offered = value;
    threads[threadIdx.x].distance = distance;
    yield(AT_SHUFFLE);
    return threads[threadIdx.x].received;
}

/* Until the whole warp has reached a barrier or the end. */
static standing run_warp(thread *warp, unsigned flip)
{
    for (;;) {
        for (unsigned i = 0; i < WARP; i++) {
            now.thread = threadIdx.x = (unsigned)(warp - threads) + (i ^ flip % WARP);
            swap(scheduler, threads[threadIdx.x].place);
        }
        for (int i = 0; i < WARP; i++) {
            bool converged = warp[i].state == warp->state &&
                             (warp->state != AT_SHUFFLE || warp[i].distance == warp->distance);
            REQUIRE(converged);
            warp[i].received = warp[i ^ warp->distance].offered;
        }
        if (warp->state != AT_SHUFFLE) return warp->state;
    }
}

static void run_block(unsigned count)
{
    unsigned warps = count / WARP;
    for (standing state = READY; state != FINISHED; now.phase++) {
        unsigned flip = (now.phase + now.block + launches) % 2 ? ~0U : 0;
        for (unsigned i = 0; i < warps; i++) {
            standing reached = run_warp(&threads[(size_t)(flip ? warps - 1 - i : i) * WARP], flip);
            bool all_reach_each_barrier = !i || reached == state;
            REQUIRE(all_reach_each_barrier);
            state = reached;
        }
    }
}

void doubles_run_grid(void (*kernel)(const void *table), const void *table, doubles_dim grid, unsigned count)
{
    REQUIRE(count <= MOST_THREADS && count % WARP == 0 && grid.z == 1);
    void (*volatile start)(void) = start_thread;
    while (started < count)
        start();
    running = kernel;
    argument = table;
    gridDim = grid;
    uint32_t blocks = grid.x * grid.y;
    watching = blocks <= WATCHED_BLOCKS;
    launches++;
    for (uint32_t i = 0; i < blocks; i++) {
        uint32_t block = launches % 2 ? blocks - 1 - i : i;
        blockIdx = (doubles_dim){block % grid.x, block / grid.x, 0};
        now = (visit){block + 1, 0, 0};
        run_block(count);
    }
}

static bool is_ordered(visit earlier)
{
    return !earlier.block ||
           (earlier.block == now.block && (earlier.thread == now.thread || earlier.phase != now.phase));
}

/* The table forgets on a collision, so it may miss a race but invents none. */
static void watch_access(const char *address, int how)
{
    watch *place = &watches[((uintptr_t)address / 4 + ((uintptr_t)address >> 17U) * 4099) % WATCHED_PLACES];
    if (place->address != address || place->launch != launches)
        *place = (watch){.address = address, .launch = launches};
    for (int other = READS; other <= RACES; other++) {
        bool free_of_races = (how == other && how != WRITES) ||
                             (is_ordered(place->first[other]) && is_ordered(place->last[other]));
        REQUIRE(free_of_races);
    }
    if (!place->first[how].block) place->first[how] = now;
    place->last[how] = now;
}

void *doubles_touch(const void *address, size_t bytes, size_t alignment, int how)
{
    REQUIRE(((uintptr_t)address & (alignment - 1)) == 0);
    for (size_t at = 0; watching && at < bytes; at += 4)
        watch_access((const char *)address + at, how);
    return doubles_reach(address, bytes);
}
