#include "capture/policy.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

enum {
    FREE_HABITS = 12,
    FREE_TRIALS = 16,
    FREE_BUILDS = 32,
    FREE_LEARNING = 64,
    HASTY_BUILDS = 4,
    LARGE_BYTES = 24 << 20,
    EARNED_TRIALS = 3,
    PATIENCE = 5,
    MOST_HABITS = 4096,
};

double ws_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static const void *key_for(uint64_t hash)
{
    return (const void *)(uintptr_t)(hash | 1); /* NOLINT(performance-no-int-to-ptr) */
}

int ws_find_habit(ws_policy *policy, uint64_t signature)
{
    const void *key = key_for(signature);
    int number = ws_map_get(&policy->index, key);
    if (number >= 0 || policy->habits.count == MOST_HABITS) return number;
    number = (int)policy->habits.count;
    bool added =
        WS_PUSH(policy->habits, (ws_habit){.trials = FREE_TRIALS}) && ws_map_put(&policy->index, key, number);
    return added ? number : -1;
}

static bool is_crowded(const ws_policy *policy)
{
    return policy->habits.count > FREE_HABITS;
}

static bool learns_too_much(const ws_habit *habit)
{
    return habit->learning_calls >= FREE_LEARNING &&
           (habit->eager_calls < EARNED_TRIALS || habit->eager_seconds < 0.9 * habit->learning_seconds);
}

bool ws_should_record(ws_policy *policy, int habit)
{
    if (habit < 0) return policy->is_replicated;
    ws_habit *seen = &policy->habits.items[habit];
    if (seen->seconds >= PATIENCE * (fmax(policy->build_seconds, 1) + EARNED_TRIALS * policy->trial_seconds))
        *seen = (ws_habit){.trials = EARNED_TRIALS,
                           .may_compile = true,
                           .is_compiled = seen->is_compiled,
                           .shapes_moved = seen->shapes_moved};
    return policy->is_replicated || (seen->trials > 0 && !learns_too_much(seen) &&
                                     (seen->is_compiled || seen->may_compile || !is_crowded(policy)));
}

bool ws_should_compile(ws_policy *policy, int habit, const ws_graph *graph)
{
    bool is_steady = habit < 0 || !policy->habits.items[habit].shapes_moved;
    if (is_steady && policy->builds < HASTY_BUILDS && ws_peak_bytes(graph) > LARGE_BYTES) return true;
    uint64_t graph_hash = ws_graph_hash(graph);
    bool repeats = false;
    for (int i = 0; i < WS_SIGHTINGS; i++)
        repeats |= policy->sightings[i] == graph_hash;
    if (!repeats) policy->sightings[policy->sighting_count++ % WS_SIGHTINGS] = graph_hash;
    repeats &= is_steady;
    if (!repeats || habit < 0 || (policy->builds < FREE_BUILDS && !is_crowded(policy))) return repeats;
    bool earned = policy->habits.items[habit].may_compile;
    policy->habits.items[habit].may_compile = false;
    return earned;
}

bool ws_should_compile_with_update(ws_policy *policy, int habit, const ws_graph *graph)
{
    policy->is_replicated = true;
    const void *key = key_for(ws_graph_hash(graph));
    return ws_map_get(&policy->before_update, key) >= 0 ||
           (ws_may_compile_update(policy) && ws_should_compile(policy, habit, graph) &&
            ws_map_put(&policy->before_update, key, 0));
}

bool ws_may_compile_update(const ws_policy *policy)
{
    return policy->builds < 2 * FREE_BUILDS;
}

static void note_time(int *calls, double *least, double seconds)
{
    *least = *calls ? fmin(*least, seconds) : seconds;
    *calls += *calls < FREE_LEARNING;
}

void ws_note_call(ws_policy *policy, int habit, ws_call_outcome outcome, double seconds)
{
    uint64_t shapes = policy->shapes;
    bool has_learned = policy->has_learned;
    policy->shapes = policy->has_learned = 0;
    if (habit < 0) return;
    ws_habit *seen = &policy->habits.items[habit];
    if (outcome == WS_RAN_EAGERLY) {
        note_time(&seen->eager_calls, &seen->eager_seconds, seconds);
    } else {
        seen->shapes_moved = shapes != seen->shapes;
        seen->shapes = shapes;
        if (has_learned)
            note_time(&seen->learning_calls, &seen->learning_seconds, seconds);
        else
            seen->learning_calls = 0;
    }
    if (outcome == WS_RAN_COMPILED) {
        seen->trials = FREE_TRIALS;
        seen->is_compiled = true;
        return;
    }
    seen->seconds += seconds;
    if (outcome == WS_RAN_INTERPRETED) {
        seen->trials--;
        policy->trial_seconds = seconds;
    }
}

void ws_policy_free(ws_policy *policy)
{
    free(policy->habits.items);
    ws_map_free(&policy->index);
    ws_map_free(&policy->before_update);
}
