/* Heavy nests, such as products, keep the graph's order, and every loop runs as soon as it can: so an update
 * follows the last reader of its weight. Then a nest that makes more than it frees sinks to its first reader:
 * so a large gradient is computed only when its update can use it. */
#include <stdlib.h>

#include "passes/schedule/cost.h"
#include "passes/schedule/passes.h"

enum { SWEEP_RATIO = 8, BROADCAST_RATIO = 4 };

/* A key to sort by. Each heavy nest opens an EPOCH; a nest runs in its epoch, just before `anchor`. */
typedef struct {
    int32_t epoch, anchor, nest;
} turn;

static const turn never = {INT32_MAX, INT32_MAX, WS_NONE};

static int compare_turns(const void *left, const void *right)
{
    const turn *a = left, *b = right;
    if (a->epoch != b->epoch) return a->epoch < b->epoch ? -1 : 1;
    if (a->anchor != b->anchor) return a->anchor < b->anchor ? -1 : 1;
    return (a->nest > b->nest) - (a->nest < b->nest);
}

static turn earlier(turn a, turn b)
{
    return compare_turns(&a, &b) <= 0 ? a : b;
}

static int32_t later(int32_t a, int32_t b)
{
    return a > b ? a : b;
}

typedef struct {
    int32_t written, touched;     /* epochs, going forward */
    turn next_write, next_access; /* going backward */
    int readers;
    double spared; /* bytes not held while its one reader waits */
} history;

typedef struct {
    double made, kept;
} balance;

static int32_t epoch_opened_by(int32_t nest)
{
    return 2 * (nest + 1);
}

/* The size of the weight, due for an update, that the nest streams through and makes little of; or 0. */
static int64_t weight_swept(const ws_schedule *schedule, const ws_nest *nest)
{
    const ws_access *accesses = nest->accesses.items;
    for (int i = 0; i < 2 && nest->kind == WS_NEST_GEMM; i++) {
        int64_t elements = ws_access_elements(nest, &accesses[i]);
        if (schedule->buffers.items[accesses[i].buffer].overwritten &&
            ws_typical(elements) > SWEEP_RATIO * ws_typical(ws_access_elements(nest, &accesses[2])))
            return elements;
    }
    return 0;
}

/* The epoch from which a nest's results may be read. If it sweeps a weight, as the gradient of a layer's
 * input does, its readers are held back until after the next product of the weight's size, which is likely to
 * be the weight's gradient. The two products and the update are then neighbours, and can share a kernel. */
static int32_t readable_from(const ws_schedule *schedule, int32_t at, int32_t epoch)
{
    const ws_nest *nests = schedule->nests.items;
    int64_t weight = weight_swept(schedule, &nests[at]);
    for (int32_t next = at + 1; weight && next < (int32_t)schedule->nests.count; next++) {
        if (nests[next].kind == WS_NEST_LOOP) continue;
        bool is_gradient = nests[next].kind == WS_NEST_GEMM &&
                           ws_access_elements(&nests[next], &nests[next].accesses.items[2]) == weight;
        return later(epoch, epoch_opened_by(is_gradient ? next : at) + 1);
    }
    return epoch;
}

/* Updates wait for a check. A delegate without results, such as an all-reduce, works in the background while
 * later nests run. */
static bool is_urgent(const ws_schedule *schedule, const ws_nest *nest)
{
    return nest->kind == WS_NEST_CHECK ||
           (nest->kind == WS_NEST_DELEGATE && !ws_attrs(&schedule->graph, nest->node)[1]);
}

static void hoist(const ws_schedule *schedule, history *buffers, turn *turns)
{
    int32_t fence = 0;
    for (int32_t at = 0; at < (int32_t)schedule->nests.count; at++) {
        const ws_nest *nest = &schedule->nests.items[at];
        bool is_fence = ws_nest_is_fence(schedule, nest);
        bool early = is_urgent(schedule, nest);
        int32_t epoch = !early && (nest->kind != WS_NEST_LOOP || is_fence) ? epoch_opened_by(at) : 0;
        if (early || ws_nest_overwrites(schedule, nest)) epoch = later(epoch, fence);
        WS_EACH_IN_MEMORY (access, nest->accesses)
            epoch = later(epoch,
                          access->writes ? buffers[access->buffer].touched : buffers[access->buffer].written);
        WS_EACH_IN_MEMORY (access, nest->accesses) {
            history *buffer = &buffers[access->buffer];
            if (access->writes) buffer->written = readable_from(schedule, at, epoch);
            buffer->touched = later(buffer->touched, later(buffer->written, epoch));
        }
        if (is_fence) fence = epoch;
        turns[at] = (turn){epoch, at, at};
    }
}

/* Notes what each nest makes, and what it would keep alive by waiting. An operand that nothing else reads,
 * and that can wait as well, keeps alive only what it is made from. */
static void weigh(const ws_schedule *schedule, history *buffers, balance *balances)
{
    WS_EACH (nest, schedule->nests)
        WS_EACH_IN_MEMORY (access, nest->accesses)
            if (!access->writes) buffers[access->buffer].readers++;
    WS_EACH (nest, schedule->nests) {
        balance *own = &balances[nest - schedule->nests.items];
        WS_EACH_IN_MEMORY (access, nest->accesses) {
            double bytes = ws_access_bytes(schedule, nest, access), spared = buffers[access->buffer].spared;
            bool broadcast =
                nest->kind == WS_NEST_LOOP && ws_access_elements(nest, access) != ws_nest_points(nest);
            if (access->writes)
                own->made += bytes;
            else if (ws_storage_of(schedule, access)->space == WS_IN_ARENA && !broadcast)
                own->kept += bytes > spared ? bytes - spared : 0;
        }
        WS_EACH (access, nest->accesses) {
            if (!access->writes) continue;
            history *buffer = &buffers[access->buffer];
            bool whole = ws_access_elements(nest, access) == ws_storage_of(schedule, access)->elements;
            buffer->spared =
                whole && buffer->readers == 1 && own->made > own->kept ? own->made - own->kept : 0;
        }
    }
}

static bool should_sink(const ws_schedule *schedule, const ws_nest *nest, const balance *own,
                        const ws_nest *reader)
{
    if (ws_nest_is_fence(schedule, nest) || ws_nest_points(nest) == 1) return false;
    /* A small operand, such as a mask, would land between its reader and the maker of the large one. */
    if (nest->kind == WS_NEST_LOOP && reader->kind == WS_NEST_LOOP &&
        BROADCAST_RATIO * ws_typical(ws_nest_points(nest)) <= ws_typical(ws_nest_points(reader)))
        return false;
    return own->made > own->kept ||
           (own->made == own->kept && nest->kind == WS_NEST_LOOP && reader->kind == WS_NEST_LOOP);
}

static void sink(const ws_schedule *schedule, history *buffers, const balance *balances, turn *turns)
{
    for (size_t i = 0; i < schedule->buffers.count; i++)
        buffers[i].next_write = buffers[i].next_access = never;
    for (int32_t at = (int32_t)schedule->nests.count - 1; at >= 0; at--) {
        const ws_nest *nest = &schedule->nests.items[at];
        turn reader = never, limit = never;
        WS_EACH_IN_MEMORY (access, nest->accesses) {
            if (access->writes) reader = earlier(reader, buffers[access->buffer].next_access);
            limit = earlier(limit, buffers[access->buffer].next_write);
        }
        limit = earlier(limit, reader);
        if (reader.nest != WS_NONE &&
            should_sink(schedule, nest, &balances[at], &schedule->nests.items[reader.nest]))
            turns[at] = (turn){limit.epoch, limit.anchor, at};
        WS_EACH_IN_MEMORY (access, nest->accesses) {
            history *buffer = &buffers[access->buffer];
            buffer->next_access = earlier(buffer->next_access, turns[at]);
            if (access->writes) buffer->next_write = turns[at];
        }
    }
}

/* A store that overlaps inputs must follow every read of them, however far that sank. */
static void put_overlaps_last(const ws_schedule *schedule, turn *turns)
{
    for (int32_t at = 0; at < (int32_t)schedule->nests.count; at++) {
        const ws_nest *nest = &schedule->nests.items[at];
        if (nest->kind == WS_NEST_LOOP && ws_nest_is_fence(schedule, nest)) turns[at].epoch = INT32_MAX;
    }
}

bool ws_order_nests(ws_schedule *schedule)
{
    size_t count = schedule->nests.count;
    history *buffers = calloc(schedule->buffers.count + 1, sizeof *buffers);
    turn *turns = calloc(count + 1, sizeof *turns);
    ws_nest *sorted = malloc((count + 1) * sizeof *sorted);
    balance *balances = calloc(count + 1, sizeof *balances);
    bool allocated = buffers && balances && turns && sorted;
    if (allocated) {
        hoist(schedule, buffers, turns);
        weigh(schedule, buffers, balances);
        sink(schedule, buffers, balances, turns);
        put_overlaps_last(schedule, turns);
        qsort(turns, count, sizeof *turns, compare_turns);
        for (size_t at = 0; at < count; at++) {
            sorted[at] = schedule->nests.items[turns[at].nest];
            sorted[at].epoch = turns[at].epoch;
        }
        for (size_t at = 0; at < count; at++)
            schedule->nests.items[at] = sorted[at];
    }
    free(buffers);
    free(balances);
    free(turns);
    free(sorted);
    return allocated;
}
