/* Decides which calls are worth recording, and which graphs are worth compiling.
 *
 * A graph is interpreted when first seen and compiled when seen again. Both cost many eager steps, so a step
 * gets only a fixed allowance of each. Beyond it, calls run eagerly, and calls with the same argument shapes
 * (a habit) earn another try once they have run for five times what it would cost.
 *
 * Two more kinds of call do not repay: those whose shapes depend on values, which are compiled only while the
 * shapes hold still, and those that keep meeting new calls to learn, which are timed against eager.
 *
 * Interpreting needs about twice eager's memory, so a step's first few large graphs are compiled at once. */
#ifndef WS_CAPTURE_POLICY_H
#define WS_CAPTURE_POLICY_H

#include <stdint.h>

#include "capture/map.h"
#include "ir/graph.h"

enum { WS_SIGHTINGS = 256 };

typedef struct {
    double seconds; /* spent without compiled code, and not yet paid out */
    int trials;     /* calls that may still be interpreted */
    bool may_compile, is_compiled;
    uint64_t shapes; /* of its latest recorded call */
    bool shapes_moved;
    int learning_calls, eager_calls;        /* in a row */
    double learning_seconds, eager_seconds; /* the least of each */
} ws_habit;

typedef struct {
    WS_ARRAY(ws_habit) habits;
    ws_map index;
    uint64_t sightings[WS_SIGHTINGS]; /* the latest hashes of graphs that have no code */
    unsigned sighting_count;
    ws_map before_update; /* the hashes that ws_should_compile_with_update has accepted */
    bool is_replicated;   /* other ranks must get the same bits, so no call rests */
    int builds;
    /* Of the call in progress. */
    uint64_t shapes; /* a hash of those that depended on values */
    bool has_learned;

    double build_seconds, trial_seconds; /* the latest of each */
} ws_policy;

/* -1 if there is no room for another. */
int ws_find_habit(ws_policy *policy, uint64_t signature);
bool ws_should_record(ws_policy *policy, int habit);
bool ws_should_compile(ws_policy *policy, int habit, const ws_graph *graph);
/* For a graph recorded as far as a reduction across ranks. What follows that is compiled at first sight, as
 * long as ws_may_compile_update allows. */
bool ws_should_compile_with_update(ws_policy *policy, int habit, const ws_graph *graph);
bool ws_may_compile_update(const ws_policy *policy);

typedef enum { WS_RAN_EAGERLY, WS_RAN_INTERPRETED, WS_RAN_COMPILED } ws_call_outcome;
void ws_note_call(ws_policy *policy, int habit, ws_call_outcome outcome, double seconds);

double ws_seconds(void);
void ws_policy_free(ws_policy *policy);

#endif
