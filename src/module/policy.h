/* Decides which calls are worth recording, and which graphs are worth compiling.
 *
 * Calls are grouped by their signature, the shapes of their arguments. A graph is interpreted when it is
 * first seen. The first few that repeat are compiled at once; any more must be paid for, out of the time that
 * has gone into interpreting them or out of the step's budget, which is a share of all the time that it has
 * run and all that it has saved.
 *
 * A signature whose Python keeps running is compared with eager: now and then a few calls go the other way,
 * and the faster way stays. A step with many signatures runs each eagerly until it has earned such a trial.
 *
 * Where results must repeat bit for bit, the same rules run on nominal times, which depend only on counts. */
#pragma once
#include "capture/session/session.h"

enum { WS_GRAPH_HITS = 256 };

/* Some calls in a row that went the same way. */
typedef struct {
    int calls;
    double seconds, longest;
    double avoidable; /* what compiling would save of them, at most */
} ws_sample;

typedef struct {
    int64_t calls;
    double overhead;    /* seconds that its compiled calls have spent outside their programs */
    int graphs;         /* in its latest recorded call */
    double age, unpaid; /* seconds: of all its calls, and of those since it last compiled */
    double eager, recorded,
        at_best; /* seconds a call, or 0 if unknown. The last is with every graph compiled */
    ws_sample sample;
    double next_trial, trial_spacing; /* in its age */
    bool prefers_eager, is_on_trial, may_compile;
    bool is_compiled, is_cold; /* some call ran only compiled code; its latest recorded call did not */
    bool is_unpromising;   /* that call broke so often, or left so much to PyTorch, that no build is free */
    int interpreted_calls; /* in a row, that ran no compiled code */
    uint64_t shapes;
    bool shapes_moved;
} ws_signature;

/* A graph that has been interpreted. */
typedef struct {
    uint64_t hash;
    int64_t call; /* in which it was first seen */
    double seconds;
} ws_graph_hit;

typedef struct {
    WS_ARRAY(ws_signature) signatures;
    ws_map index;
    ws_graph_hit hits[WS_GRAPH_HITS]; /* the latest */
    unsigned hit_count;
    ws_map before_update; /* the hashes that ws_should_compile_with_update has accepted */
    bool is_replicated;   /* other ranks must get the same bits, so no call runs eagerly */
    bool is_nominal;      /* no choice may depend on a clock */
    bool is_crowded;      /* it has more signatures than are recorded unasked */
    int64_t calls;
    int builds;
    double build_nodes; /* of a graph that takes `build_seconds` */
    double budget, build_seconds,
        cold_seconds; /* the last two are estimates, for one build and one cold call */
    double exploring; /* the seconds of all its signatures' first calls but one */
} ws_policy;

/* -1 if there is no room for another. */
int ws_find_signature(ws_policy *policy, uint64_t hash, bool is_nominal);
bool ws_should_record(ws_policy *policy, int signature);
/* Whether a call in progress breaks so often that the rest of it had better run eagerly. */
bool ws_should_retreat(const ws_policy *policy, const ws_call_costs *costs);

/* What is known of a graph's future. A side graph is not compiled at once while its step may go on to replay
 * whole, and so stop running it. */
typedef enum { WS_MAY_RECUR, WS_WILL_RECUR, WS_WILL_CHANGE, WS_ON_THE_SIDE } ws_outlook;
bool ws_should_compile(ws_policy *policy, int signature, const ws_graph *graph, ws_outlook outlook);
/* Whether regions would repay the compiling that they have made needless, and that they need. */
bool ws_are_regions_worthwhile(const ws_policy *policy, int signature);
/* For a graph recorded as far as a reduction across ranks. What follows that is compiled at first sight, as
 * long as ws_may_compile_update allows. */
bool ws_should_compile_with_update(ws_policy *policy, int signature, const ws_graph *graph);
bool ws_may_compile_update(const ws_policy *policy);

void ws_note_build(ws_policy *policy, const ws_graph *graph, double seconds);
void ws_note_interpreted(ws_policy *policy, const ws_graph *graph, double seconds);
void ws_note_call(ws_policy *policy, int signature, const ws_call_costs *measured);

void ws_policy_free(ws_policy *policy);
