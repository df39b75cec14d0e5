/* Heavy steps, such as products, keep the graph's order, and every loop runs as soon as it can: so an update
 * follows the last reader of its weight. Then a step that makes more than it frees sinks to its first reader:
 * so a large gradient is computed only when its update can use it. */
#include <stdlib.h>

#include "passes/cost.h"
#include "passes/passes.h"

enum { SWEEP_RATIO = 8 };

/* A step runs in its epoch, just before the step `anchor`. */
typedef struct {
    int32_t epoch, anchor, step;
} turn;

static const turn never = {INT32_MAX, INT32_MAX, WS_NONE};

static int compare_turns(const void *left, const void *right)
{
    const turn *a = left, *b = right;
    if (a->epoch != b->epoch) return a->epoch < b->epoch ? -1 : 1;
    if (a->anchor != b->anchor) return a->anchor < b->anchor ? -1 : 1;
    return (a->step > b->step) - (a->step < b->step);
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
} history;

/* Whether the step streams through a weight that is due for an update, and makes little of it. */
static bool sweeps_weight(const ws_schedule *schedule, const ws_step *step)
{
    const ws_access *accesses = step->accesses.items;
    for (int i = 0; i < 2 && step->kind == WS_STEP_PRODUCT; i++)
        if (schedule->buffers.items[accesses[i].buffer].overwritten &&
            ws_access_elements(step, &accesses[i]) > SWEEP_RATIO * ws_access_elements(step, &accesses[2]))
            return true;
    return false;
}

/* Each heavy step opens two epochs. What reads a sweep's result takes the second, leaving the first to the
 * update. */
static void hoist(const ws_schedule *schedule, history *buffers, turn *turns)
{
    int32_t fence = 0;
    for (int32_t at = 0; at < (int32_t)schedule->steps.count; at++) {
        const ws_step *step = &schedule->steps.items[at];
        bool is_fence = ws_step_is_fence(schedule, step);
        int32_t epoch = step->kind != WS_STEP_LOOP || is_fence ? 2 * (at + 1) : 0;
        if (ws_step_overwrites(schedule, step)) epoch = later(epoch, fence);
        if (is_fence) fence = epoch;
        WS_EACH (access, step->accesses) {
            if (access->buffer == WS_NONE) continue;
            epoch = later(epoch,
                          access->writes ? buffers[access->buffer].touched : buffers[access->buffer].written);
        }
        WS_EACH (access, step->accesses) {
            if (access->buffer == WS_NONE) continue;
            history *buffer = &buffers[access->buffer];
            if (access->writes) buffer->written = epoch + sweeps_weight(schedule, step);
            buffer->touched = later(buffer->touched, later(buffer->written, epoch));
        }
        turns[at] = (turn){epoch, at, at};
    }
}

static bool should_sink(const ws_schedule *schedule, const ws_step *step, const ws_step *reader)
{
    if (ws_step_is_fence(schedule, step) || ws_step_points(step) == 1) return false;
    double made = 0, freed = 0;
    WS_EACH (access, step->accesses) {
        if (access->buffer == WS_NONE) continue;
        bool broadcast =
            step->kind == WS_STEP_LOOP && ws_access_elements(step, access) < ws_step_points(step);
        if (access->writes)
            made += ws_access_bytes(schedule, step, access);
        else if (schedule->buffers.items[access->buffer].space == WS_IN_ARENA && !broadcast)
            freed += ws_access_bytes(schedule, step, access);
    }
    return made > freed || (made == freed && step->kind == WS_STEP_LOOP && reader->kind == WS_STEP_LOOP);
}

static void sink(const ws_schedule *schedule, history *buffers, turn *turns)
{
    for (size_t i = 0; i < schedule->buffers.count; i++)
        buffers[i].next_write = buffers[i].next_access = never;
    for (int32_t at = (int32_t)schedule->steps.count - 1; at >= 0; at--) {
        const ws_step *step = &schedule->steps.items[at];
        turn reader = never, limit = never;
        WS_EACH (access, step->accesses) {
            if (access->buffer == WS_NONE) continue;
            if (access->writes) reader = earlier(reader, buffers[access->buffer].next_access);
            limit = earlier(limit, buffers[access->buffer].next_write);
        }
        limit = earlier(limit, reader);
        if (reader.step != WS_NONE && should_sink(schedule, step, &schedule->steps.items[reader.step]))
            turns[at] = (turn){limit.epoch, limit.anchor, at};
        WS_EACH (access, step->accesses) {
            if (access->buffer == WS_NONE) continue;
            history *buffer = &buffers[access->buffer];
            buffer->next_access = earlier(buffer->next_access, turns[at]);
            if (access->writes) buffer->next_write = turns[at];
        }
    }
}

/* A store that overlaps inputs must follow every read of them, however far that sank. */
static void put_overlaps_last(const ws_schedule *schedule, turn *turns)
{
    for (int32_t at = 0; at < (int32_t)schedule->steps.count; at++) {
        const ws_step *step = &schedule->steps.items[at];
        if (step->kind == WS_STEP_LOOP && ws_step_is_fence(schedule, step)) turns[at].epoch = INT32_MAX;
    }
}

bool ws_order_steps(ws_schedule *schedule, int32_t *epochs)
{
    size_t count = schedule->steps.count;
    history *buffers = calloc(schedule->buffers.count + 1, sizeof *buffers);
    turn *turns = calloc(count + 1, sizeof *turns);
    ws_step *sorted = malloc((count + 1) * sizeof *sorted);
    bool allocated = buffers && turns && sorted;
    if (allocated) {
        hoist(schedule, buffers, turns);
        sink(schedule, buffers, turns);
        put_overlaps_last(schedule, turns);
        qsort(turns, count, sizeof *turns, compare_turns);
        for (size_t at = 0; at < count; at++) {
            sorted[at] = schedule->steps.items[turns[at].step];
            epochs[at] = turns[at].epoch;
        }
        for (size_t at = 0; at < count; at++)
            schedule->steps.items[at] = sorted[at];
    }
    free(buffers);
    free(turns);
    free(sorted);
    return allocated;
}
