/* Joins loops of one epoch that walk the same buffer: a producer and its reader, or two readers. The nests
 * are taken in order, and either the earlier loop comes down or the later goes up, whichever passes no
 * dependent. */
#include <stdlib.h>

#include "passes/schedule/loop.h"
#include "passes/schedule/passes.h"

enum { REMEMBERED = 4, MOST_LINES = 160, MOST_ACCESSES = 24 };

/* Positions, or WS_NONE. */
typedef struct {
    int32_t written, touched;
    int32_t recent[REMEMBERED]; /* of the last loops to touch it, newest first */
} history;

typedef struct {
    ws_schedule *schedule;
    history *buffers;
    int32_t floor; /* no loop before this position may be joined */
    bool failed;
} merger;

/* A loop that was joined into another leaves a nest with no accesses. */
static bool is_gone(const ws_nest *nest)
{
    return nest->kind == WS_NEST_LOOP && !nest->accesses.count;
}

static void record(const merger *merge, int32_t at)
{
    const ws_nest *nest = &merge->schedule->nests.items[at];
    WS_EACH_IN_MEMORY (access, nest->accesses) {
        history *buffer = &merge->buffers[access->buffer];
        if (access->writes && at > buffer->written) buffer->written = at;
        if (at > buffer->touched) buffer->touched = at;
        if (nest->kind != WS_NEST_LOOP || buffer->recent[0] == at) continue;
        for (int i = REMEMBERED - 1; i > 0; i--)
            buffer->recent[i] = buffer->recent[i - 1];
        buffer->recent[0] = at;
    }
}

/* Whether `nest` is independent of all the recorded nests after position `at`. */
static bool is_free_after(const merger *merge, const ws_nest *nest, int32_t at)
{
    WS_EACH_IN_MEMORY (access, nest->accesses) {
        const history *buffer = &merge->buffers[access->buffer];
        if ((access->writes ? buffer->touched : buffer->written) > at) return false;
    }
    return true;
}

/* Leaves the joined loop at `into`, which is one of the two. */
static bool join(merger *merge, int32_t first, int32_t second, int32_t buffer, int32_t into)
{
    ws_nest *nests = merge->schedule->nests.items, joined;
    if (nests[first].body.count + nests[second].body.count > MOST_LINES ||
        nests[first].accesses.count + nests[second].accesses.count > MOST_ACCESSES)
        return false;
    ws_status status = ws_loop_join(&nests[first], &nests[second], buffer, &joined);
    merge->failed |= status == WS_NO_MEMORY;
    if (status != WS_OK) return false;
    ws_nest_free(&nests[first]);
    ws_nest_free(&nests[second]);
    nests[into] = joined;
    return true;
}

/* Joins the loop at `at` with one before it, and returns where the result is; or WS_NONE. */
static int32_t join_any(merger *merge, int32_t at, bool upward)
{
    const ws_nest *nests = merge->schedule->nests.items;
    WS_EACH (access, nests[at].accesses) {
        if (!ws_access_is_full(&nests[at], access)) continue;
        const history *buffer = &merge->buffers[access->buffer];
        for (int i = 0; i < REMEMBERED; i++) {
            int32_t other = buffer->recent[i];
            if (other < merge->floor || is_gone(&nests[other])) continue;
            /* Every parameter reads the same few scalars. Apart, their loops are alike and share one
             * function. */
            if (ws_nest_points(&nests[at]) == 1 && other != buffer->written) continue;
            if (!is_free_after(merge, &nests[upward ? at : other], other)) continue;
            if (join(merge, other, at, access->buffer, upward ? other : at)) return upward ? other : at;
        }
    }
    return WS_NONE;
}

static void merge_all(merger *merge)
{
    ws_schedule *schedule = merge->schedule;
    for (int32_t at = 0, epoch = 0; at < (int32_t)schedule->nests.count && !merge->failed; at++) {
        if (schedule->nests.items[at].epoch != epoch) merge->floor = at;
        epoch = schedule->nests.items[at].epoch;
        int32_t settled = WS_NONE;
        if (ws_nest_is_fence(schedule, &schedule->nests.items[at])) {
            merge->floor = at + 1;
        } else if (schedule->nests.items[at].kind == WS_NEST_LOOP) {
            while (join_any(merge, at, false) != WS_NONE) {
            }
            settled = join_any(merge, at, true);
        }
        record(merge, settled == WS_NONE ? at : settled);
    }
}

/* Going backward, a store is needed if the caller or a later nest reads its buffer. */
static bool drop_dead_stores(ws_schedule *schedule)
{
    bool *needed = calloc(schedule->buffers.count + 1, sizeof *needed), succeeded = needed != NULL;
    for (size_t i = 0; succeeded && i < schedule->buffers.count; i++)
        needed[i] = schedule->buffers.items[i].space != WS_IN_ARENA;
    for (size_t at = schedule->nests.count; succeeded && at-- > 0;) {
        ws_nest *nest = &schedule->nests.items[at];
        bool dead = false;
        WS_EACH (access, nest->accesses)
            dead |= access->writes && !needed[access->buffer];
        if (dead && nest->kind == WS_NEST_LOOP) succeeded = ws_loop_drop_stores(nest, needed);
        WS_EACH_IN_MEMORY (access, nest->accesses)
            if ((!access->writes || nest->kind == WS_NEST_SCATTER)) needed[access->buffer] = true;
    }
    free(needed);
    return succeeded;
}

bool ws_merge_loops(ws_schedule *schedule, const ws_target *target)
{
    if (!ws_enabled(target, WS_FUSE_LOOPS)) return true;
    merger merge = {.schedule = schedule, .buffers = calloc(schedule->buffers.count + 1, sizeof(history))};
    if (!merge.buffers) return false;
    for (size_t i = 0; i < schedule->buffers.count; i++)
        merge.buffers[i] = (history){WS_NONE, WS_NONE, {WS_NONE, WS_NONE, WS_NONE, WS_NONE}};
    merge_all(&merge);
    free(merge.buffers);
    if (merge.failed || !drop_dead_stores(schedule)) return false;

    size_t kept = 0;
    WS_EACH (nest, schedule->nests) {
        if (is_gone(nest))
            ws_nest_free(nest);
        else
            schedule->nests.items[kept++] = *nest;
    }
    schedule->nests.count = kept;
    return true;
}
