/* Device memory: addresses that fault on the host, over bytes that lie elsewhere. Like PyTorch's allocator,
 * it hands a freed block to the next request of that size, though the queue may hold work that uses it. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "doubles.h"

#define DEFINE(name) int64_t doubles_##name;
DOUBLES_COUNTERS(DEFINE)
DOUBLES_SWITCHES(DEFINE)

#define HEAP_BYTES ((size_t)16 << 30U)
enum { GRANULE = 512, BUCKETS = 4093, LARGEST_POISONED = 16 << 20 };

typedef struct spare {
    struct spare *next;
    size_t at, granules;
} spare;

static char *device, *host;
static size_t *left;  /* for each granule, the bytes from its start to the end of its allocation */
static size_t *sizes; /* of the allocation that starts there, as the host sees it: ahead of the queue */
static size_t top;
static spare *spares[BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void doubles_abort(const char *function, const char *rule)
{
    (void)fprintf(stderr, "\n%s requires %s\n", function, rule);
    abort();
}

static void *reserve(size_t bytes, int protection)
{
    void *memory = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(memory != MAP_FAILED);
    return memory;
}

__attribute__((constructor)) static void open_heap(void)
{
    device = reserve(HEAP_BYTES, PROT_NONE);
    host = reserve(HEAP_BYTES, PROT_READ | PROT_WRITE);
    left = reserve(HEAP_BYTES / GRANULE * sizeof *left, PROT_READ | PROT_WRITE);
    sizes = reserve(HEAP_BYTES / GRANULE * sizeof *sizes, PROT_READ | PROT_WRITE);
}

static size_t granules_for(size_t bytes)
{
    return (bytes + GRANULE - 1) / GRANULE;
}

static size_t take(size_t granules)
{
    for (spare **link = &spares[granules % BUCKETS]; *link; link = &(*link)->next) {
        spare found = **link;
        if (found.granules != granules) continue;
        free(*link);
        *link = found.next;
        return found.at;
    }
    top += granules;
    REQUIRE(top * GRANULE <= HEAP_BYTES);
    return top - granules;
}

typedef struct {
    size_t at, bytes;
} block;

static void open_block(const void *arguments, bool in_graph)
{
    const block *own = arguments;
    REQUIRE(!in_graph);
    for (size_t i = 0; i < granules_for(own->bytes); i++)
        left[own->at + i] = own->bytes - i * GRANULE;
    memset(host + own->at * GRANULE, 0xFF, own->bytes < LARGEST_POISONED ? own->bytes : LARGEST_POISONED);
}

static void close_block(const void *arguments, bool in_graph)
{
    const block *own = arguments;
    REQUIRE(!in_graph);
    memset(left + own->at, 0, granules_for(own->bytes) * sizeof *left);
}

void *doubles_allocate(size_t bytes)
{
    if (!bytes || bytes > HEAP_BYTES / 2 ||
        (doubles_memory_limit && doubles_allocated_bytes + (int64_t)bytes > doubles_memory_limit))
        return NULL;
    pthread_mutex_lock(&lock);
    const block made = {take(granules_for(bytes)), bytes};
    sizes[made.at] = bytes;
    doubles_allocated_bytes += (int64_t)bytes;
    if (doubles_allocated_bytes > doubles_peak_bytes) doubles_peak_bytes = doubles_allocated_bytes;
    doubles_defer(doubles_node_of(open_block, &made, sizeof made));
    pthread_mutex_unlock(&lock);
    return device + made.at * GRANULE;
}

void doubles_free(void *address)
{
    if (!address) return;
    size_t at = (size_t)((char *)address - device) / GRANULE, granules = granules_for(sizes[at]);
    spare *entry = malloc(sizeof *entry);
    REQUIRE(entry && granules);
    pthread_mutex_lock(&lock);
    doubles_allocated_bytes -= (int64_t)sizes[at];
    doubles_defer(doubles_node_of(close_block, &(block){at, sizes[at]}, sizeof(block)));
    sizes[at] = 0;
    *entry = (spare){spares[granules % BUCKETS], at, granules};
    spares[granules % BUCKETS] = entry;
    pthread_mutex_unlock(&lock);
}

bool doubles_is_device(const void *address)
{
    return (uintptr_t)address - (uintptr_t)device < HEAP_BYTES;
}

void *doubles_reach(const void *address, size_t bytes)
{
    size_t offset = (uintptr_t)address - (uintptr_t)device;
    REQUIRE(doubles_is_device(address));
    doubles_finish();
    bool within_a_live_allocation = offset % GRANULE + bytes <= left[offset / GRANULE];
    REQUIRE(within_a_live_allocation);
    return host + offset;
}
