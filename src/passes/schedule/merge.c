/* Joins loops of one epoch that walk the same buffer: a producer and its reader, or two readers. The steps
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

/* A loop that was joined into another leaves a step with no accesses. */
static bool is_gone(const ws_step *step)
{
    return step->kind == WS_STEP_LOOP && !step->accesses.count;
}

static void record(const merger *merge, int32_t at)
{
    const ws_step *step = &merge->schedule->steps.items[at];
    WS_EACH_IN_MEMORY (access, step->accesses) {
        history *buffer = &merge->buffers[access->buffer];
        if (access->writes && at > buffer->written) buffer->written = at;
        if (at > buffer->touched) buffer->touched = at;
        if (step->kind != WS_STEP_LOOP || buffer->recent[0] == at) continue;
        for (int i = REMEMBERED - 1; i > 0; i--)
            buffer->recent[i] = buffer->recent[i - 1];
        buffer->recent[0] = at;
    }
}

/* Whether `step` is independent of all the recorded steps after position `at`. */
static bool is_free_after(const merger *merge, const ws_step *step, int32_t at)
{
    WS_EACH_IN_MEMORY (access, step->accesses) {
        const history *buffer = &merge->buffers[access->buffer];
        if ((access->writes ? buffer->touched : buffer->written) > at) return false;
    }
    return true;
}

/* Leaves the joined loop at `into`, which is one of the two. */
static bool join(merger *merge, int32_t first, int32_t second, int32_t buffer, int32_t into)
{
    ws_step *steps = merge->schedule->steps.items, joined;
    if (steps[first].body.count + steps[second].body.count > MOST_LINES ||
        steps[first].accesses.count + steps[second].accesses.count > MOST_ACCESSES)
        return false;
    ws_status status = ws_loop_join(&steps[first], &steps[second], buffer, &joined);
    merge->failed |= status == WS_NO_MEMORY;
    if (status != WS_OK) return false;
    ws_step_free(&steps[first]);
    ws_step_free(&steps[second]);
    steps[into] = joined;
    return true;
}

/* Joins the loop at `at` with one before it, and returns where the result is; or WS_NONE. */
static int32_t join_any(merger *merge, int32_t at, bool upward)
{
    const ws_step *steps = merge->schedule->steps.items;
    WS_EACH (access, steps[at].accesses) {
        if (!ws_access_is_full(&steps[at], access)) continue;
        const history *buffer = &merge->buffers[access->buffer];
        for (int i = 0; i < REMEMBERED; i++) {
            int32_t other = buffer->recent[i];
            if (other < merge->floor || is_gone(&steps[other])) continue;
            /* Every parameter reads the same few scalars. Apart, their loops are alike and share one
             * function. */
            if (ws_step_points(&steps[at]) == 1 && other != buffer->written) continue;
            if (!is_free_after(merge, &steps[upward ? at : other], other)) continue;
            if (join(merge, other, at, access->buffer, upward ? other : at)) return upward ? other : at;
        }
    }
    return WS_NONE;
}

static void merge_all(merger *merge)
{
    ws_schedule *schedule = merge->schedule;
    for (int32_t at = 0, epoch = 0; at < (int32_t)schedule->steps.count && !merge->failed; at++) {
        if (schedule->steps.items[at].epoch != epoch) merge->floor = at;
        epoch = schedule->steps.items[at].epoch;
        int32_t settled = WS_NONE;
        if (ws_step_is_fence(schedule, &schedule->steps.items[at])) {
            merge->floor = at + 1;
        } else if (schedule->steps.items[at].kind == WS_STEP_LOOP) {
            while (join_any(merge, at, false) != WS_NONE) {
            }
            settled = join_any(merge, at, true);
        }
        record(merge, settled == WS_NONE ? at : settled);
    }
}

/* Going backward, a store is needed if the caller or a later step reads its buffer. */
static bool drop_dead_stores(ws_schedule *schedule)
{
    bool *needed = calloc(schedule->buffers.count + 1, sizeof *needed), succeeded = needed != NULL;
    for (size_t i = 0; succeeded && i < schedule->buffers.count; i++)
        needed[i] = schedule->buffers.items[i].space != WS_IN_ARENA;
    for (size_t at = schedule->steps.count; succeeded && at-- > 0;) {
        ws_step *step = &schedule->steps.items[at];
        bool dead = false;
        WS_EACH (access, step->accesses)
            dead |= access->writes && !needed[access->buffer];
        if (dead && step->kind == WS_STEP_LOOP) succeeded = ws_loop_drop_stores(step, needed);
        WS_EACH_IN_MEMORY (access, step->accesses)
            if ((!access->writes || step->kind == WS_STEP_SCATTER)) needed[access->buffer] = true;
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
    WS_EACH (step, schedule->steps) {
        if (is_gone(step))
            ws_step_free(step);
        else
            schedule->steps.items[kept++] = *step;
    }
    schedule->steps.count = kept;
    return true;
}
