/* Heavy steps, such as products, keep the graph's order, and every loop runs as soon as it can: so an update
 * follows the last reader of its weight. Then a step that makes more than it frees sinks to its first reader:
 * so a large gradient is computed only when its update can use it. */
#include <stdlib.h>

#include "passes/schedule/cost.h"
#include "passes/schedule/passes.h"

enum { SWEEP_RATIO = 8, BROADCAST_RATIO = 4 };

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
    int readers;
    double spared; /* bytes not held while its one reader waits */
} history;

typedef struct {
    double made, kept;
} balance;

static int32_t epoch_opened_by(int32_t step)
{
    return 2 * (step + 1);
}

/* The size of the weight, due for an update, that the step streams through and makes little of; or 0. */
static int64_t weight_swept(const ws_schedule *schedule, const ws_step *step)
{
    const ws_access *accesses = step->accesses.items;
    for (int i = 0; i < 2 && step->kind == WS_STEP_PRODUCT; i++) {
        int64_t elements = ws_access_elements(step, &accesses[i]);
        if (schedule->buffers.items[accesses[i].buffer].overwritten &&
            elements > SWEEP_RATIO * ws_access_elements(step, &accesses[2]))
            return elements;
    }
    return 0;
}

/* The epoch from which a step's results may be read. Those of a sweep wait for the odd epoch after the
 * product that looks like the weight's gradient, so that the two products and the update are neighbours. */
static int32_t readable_from(const ws_schedule *schedule, int32_t at, int32_t epoch)
{
    const ws_step *steps = schedule->steps.items;
    int64_t weight = weight_swept(schedule, &steps[at]);
    for (int32_t next = at + 1; weight && next < (int32_t)schedule->steps.count; next++) {
        if (steps[next].kind == WS_STEP_LOOP) continue;
        bool is_gradient = steps[next].kind == WS_STEP_PRODUCT &&
                           ws_access_elements(&steps[next], &steps[next].accesses.items[2]) == weight;
        return later(epoch, epoch_opened_by(is_gradient ? next : at) + 1);
    }
    return epoch;
}

/* Updates wait for a check. A delegate without results, such as an all-reduce, works in the background while
 * later steps run. */
static bool is_urgent(const ws_schedule *schedule, const ws_step *step)
{
    return step->kind == WS_STEP_CHECK ||
           (step->kind == WS_STEP_DELEGATE && !ws_attrs(&schedule->graph, step->node)[1]);
}

static void hoist(const ws_schedule *schedule, history *buffers, turn *turns)
{
    int32_t fence = 0;
    for (int32_t at = 0; at < (int32_t)schedule->steps.count; at++) {
        const ws_step *step = &schedule->steps.items[at];
        bool is_fence = ws_step_is_fence(schedule, step);
        bool early = is_urgent(schedule, step);
        int32_t epoch = !early && (step->kind != WS_STEP_LOOP || is_fence) ? epoch_opened_by(at) : 0;
        if (early || ws_step_overwrites(schedule, step)) epoch = later(epoch, fence);
        WS_EACH_IN_MEMORY (access, step->accesses)
            epoch = later(epoch,
                          access->writes ? buffers[access->buffer].touched : buffers[access->buffer].written);
        WS_EACH_IN_MEMORY (access, step->accesses) {
            history *buffer = &buffers[access->buffer];
            if (access->writes) buffer->written = readable_from(schedule, at, epoch);
            buffer->touched = later(buffer->touched, later(buffer->written, epoch));
        }
        if (is_fence) fence = epoch;
        turns[at] = (turn){epoch, at, at};
    }
}

/* Notes what each step makes, and what it would keep alive by waiting. An operand that nothing else reads,
 * and that can wait as well, keeps alive only what it is made from. */
static void weigh(const ws_schedule *schedule, history *buffers, balance *balances)
{
    WS_EACH (step, schedule->steps)
        WS_EACH_IN_MEMORY (access, step->accesses)
            if (!access->writes) buffers[access->buffer].readers++;
    WS_EACH (step, schedule->steps) {
        balance *own = &balances[step - schedule->steps.items];
        WS_EACH_IN_MEMORY (access, step->accesses) {
            double bytes = ws_access_bytes(schedule, step, access), spared = buffers[access->buffer].spared;
            bool broadcast =
                step->kind == WS_STEP_LOOP && ws_access_elements(step, access) < ws_step_points(step);
            if (access->writes)
                own->made += bytes;
            else if (schedule->buffers.items[access->buffer].space == WS_IN_ARENA && !broadcast)
                own->kept += bytes > spared ? bytes - spared : 0;
        }
        WS_EACH (access, step->accesses) {
            if (!access->writes) continue;
            history *buffer = &buffers[access->buffer];
            bool whole = ws_access_elements(step, access) == schedule->buffers.items[access->buffer].elements;
            buffer->spared =
                whole && buffer->readers == 1 && own->made > own->kept ? own->made - own->kept : 0;
        }
    }
}

static bool should_sink(const ws_schedule *schedule, const ws_step *step, const balance *own,
                        const ws_step *reader)
{
    if (ws_step_is_fence(schedule, step) || ws_step_points(step) == 1) return false;
    /* A mask or other broadcast operand would part its reader from the step that makes the large one. */
    if (step->kind == WS_STEP_LOOP && reader->kind == WS_STEP_LOOP &&
        BROADCAST_RATIO * ws_step_points(step) <= ws_step_points(reader))
        return false;
    return own->made > own->kept ||
           (own->made == own->kept && step->kind == WS_STEP_LOOP && reader->kind == WS_STEP_LOOP);
}

static void sink(const ws_schedule *schedule, history *buffers, const balance *balances, turn *turns)
{
    for (size_t i = 0; i < schedule->buffers.count; i++)
        buffers[i].next_write = buffers[i].next_access = never;
    for (int32_t at = (int32_t)schedule->steps.count - 1; at >= 0; at--) {
        const ws_step *step = &schedule->steps.items[at];
        turn reader = never, limit = never;
        WS_EACH_IN_MEMORY (access, step->accesses) {
            if (access->writes) reader = earlier(reader, buffers[access->buffer].next_access);
            limit = earlier(limit, buffers[access->buffer].next_write);
        }
        limit = earlier(limit, reader);
        if (reader.step != WS_NONE &&
            should_sink(schedule, step, &balances[at], &schedule->steps.items[reader.step]))
            turns[at] = (turn){limit.epoch, limit.anchor, at};
        WS_EACH_IN_MEMORY (access, step->accesses) {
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

bool ws_order_steps(ws_schedule *schedule)
{
    size_t count = schedule->steps.count;
    history *buffers = calloc(schedule->buffers.count + 1, sizeof *buffers);
    turn *turns = calloc(count + 1, sizeof *turns);
    ws_step *sorted = malloc((count + 1) * sizeof *sorted);
    balance *balances = calloc(count + 1, sizeof *balances);
    bool allocated = buffers && balances && turns && sorted;
    if (allocated) {
        hoist(schedule, buffers, turns);
        weigh(schedule, buffers, balances);
        sink(schedule, buffers, balances, turns);
        put_overlaps_last(schedule, turns);
        qsort(turns, count, sizeof *turns, compare_turns);
        for (size_t at = 0; at < count; at++) {
            sorted[at] = schedule->steps.items[turns[at].step];
            sorted[at].epoch = turns[at].epoch;
        }
        for (size_t at = 0; at < count; at++)
            schedule->steps.items[at] = sorted[at];
    }
    free(buffers);
    free(balances);
    free(turns);
    free(sorted);
    return allocated;
}
