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
 * Once calls of one form, the ranks of their arguments, have had a few signatures, all that have no code
 * share one, for as long as there is hope of code whose sizes vary. A signature that comes seldom, beside one
 * of its form that has code, is interpreted and then run eagerly until it has earned its own: that is a short
 * last batch.
 *
 * A step that `auto` found is timed eagerly first. It compiles unpaid only while it is young, and only if its
 * recording is not by itself slower than eager.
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
    int64_t calls, recorded_calls;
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
    bool shapes_moved, is_seldom;
    int form;
    int64_t latest_call;      /* of the step */
    bool is_shared, is_sized; /* by many shapes; some call of it has run code whose sizes vary */
    int cold_calls;           /* in a row, other than watches, that interpreted a graph */
} ws_signature;

typedef struct {
    int signatures;
    int shared;      /* a signature, or WS_NONE */
    bool has_code;   /* for one of its signatures */
    bool is_unsized; /* sharing has come to nothing */
} ws_form;

/* A graph that has been interpreted. */
typedef struct {
    uint64_t hash;
    int64_t call;    /* in which it was first seen */
    uint64_t shapes; /* of that call's arguments */
    int64_t latest_call;
    int streak; /* calls in a row that it has been seen in */
    double seconds;
} ws_graph_hit;

typedef struct {
    WS_ARRAY(ws_signature) signatures;
    ws_map index;
    WS_ARRAY(ws_form) forms;
    ws_map form_index;
    uint64_t shapes;                  /* of the call in progress */
    int repeats;                      /* calls in a row before it that had those */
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
    /* Of a step that was timed eagerly before it was recorded, or 0: that time, and the least that a recorded
     * call has spent on what no code would save. */
    double eager, least_python;
    double exploring; /* the seconds of all its signatures' first calls but one */
} ws_policy;

/* Hashes of a call's arguments. */
typedef struct {
    uint64_t shapes, ranks;
} ws_call_shapes;

/* -1 if there is no room for another. */
int ws_find_signature(ws_policy *policy, ws_call_shapes hashes, bool is_nominal);
/* For the step's call with this number. */
bool ws_should_record(ws_policy *policy, int signature, int64_t call);
/* Whether a call in progress breaks so often that the rest of it had better run eagerly. */
bool ws_should_retreat(const ws_policy *policy, const ws_call_costs *costs);

/* What is known of a graph's future. A side graph is not compiled at once while its step may go on to replay
 * whole, and so stop running it. */
typedef enum { WS_MAY_RECUR, WS_WILL_RECUR, WS_WILL_CHANGE, WS_ON_THE_SIDE } ws_outlook;
bool ws_should_compile(ws_policy *policy, int signature, const ws_graph *graph, ws_outlook outlook);
/* For a graph whose sizes vary. Its family has had some `builds`, and `seconds` of interpreting since. */
bool ws_should_compile_family(const ws_policy *policy, int signature, const ws_graph *graph,
                              ws_outlook outlook, int builds, double seconds);
/* For a graph that has code, and would be somewhat faster with more. */
bool ws_can_afford_build(const ws_policy *policy, const ws_graph *graph);
/* Whether regions would repay the compiling that they have made needless, and that they need. */
bool ws_are_regions_worthwhile(const ws_policy *policy, int signature);
/* For a graph recorded as far as a reduction across ranks. What follows that is compiled at first sight, as
 * long as ws_may_compile_update allows. */
bool ws_should_compile_with_update(ws_policy *policy, int signature, const ws_graph *graph);
bool ws_may_compile_update(const ws_policy *policy);

void ws_note_build(ws_policy *policy, const ws_graph *graph, double seconds);
/* Returns the seconds that it counts as. */
double ws_note_interpreted(ws_policy *policy, const ws_graph *graph, double seconds);
void ws_note_call(ws_policy *policy, int signature, const ws_call_costs *measured);

void ws_policy_free(ws_policy *policy);
