#include "module/policy.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MOST_SIGNATURES = 4096,
    FEW_SIGNATURES = 3,      /* are always recorded: training, a short last batch and evaluation */
    CHEAP_SIGNATURES = 12,   /* are recorded while that stays within EXPLORING_SECONDS */
    SELDOM = 3,              /* calls of other signatures between two of one */
    MOST_UNSIZED_CALLS = 12, /* cold ones in a row, before shapes stop sharing a signature */
    STEADY_CALLS = 4,
    LONGEST_RUN = 64, /* of calls with one set of shapes, among sizes that vary */
    YOUNG_CALLS = 40, /* recorded ones, in which a found step's builds are free */
    FREE_BUILDS = 12,
    FEW_GRAPHS = 8,         /* in a call */
    FOREIGN_OPERATORS = 20, /* a step with breaks seldom gains if PyTorch runs more than one in this many */
    MOST_UPDATE_BUILDS = 64,
    LARGE_BUILDS = 4,
    LARGE_BYTES = 24 << 20,
    QUICK_NODES = 1500, /* compile in about a second */
    CALLS_BEFORE_TRIAL = 12,
    SAMPLE_CALLS = 4,
    VARIED_SAMPLE_CALLS = 12,    /* where their sizes vary */
    MOST_INTERPRETED_CALLS = 16, /* in a row: that is never faster than eager, so it needs no trial */
    RETREAT_GRAPHS = 32,
    RETREAT_OPERATORS = 8, /* in each of those graphs, on average */
};

static const double EXPLORING_SECONDS = 0.3, SECONDS_BEFORE_TRIAL = 0.4, SAMPLE_SECONDS = 0.04;
static const double BUDGET_SHARE = 0.08; /* of a step's time, for compiling */
static const double TRIAL_SHARE = 0.015; /* of a signature's time, for going the slower way */
static const double LEAST_GAIN = 0.95;   /* of eager's time, which recording must beat */
static const double LONGEST_SPACING = 60, FIRST_BUILD_SECONDS = 0.5;
static const double QUICK_CALL_SECONDS = 0.02, COLD_ALLOWANCE = 1.25;
static const double NOMINAL_CALL = 0.01, NOMINAL_BUILD = 1;

static const void *key_for(uint64_t hash)
{
    return (const void *)(uintptr_t)(hash | 1); /* NOLINT(performance-no-int-to-ptr) */
}

/* Drops all that was concluded from real times. */
static void forget_times(ws_policy *policy)
{
    WS_EACH (seen, policy->signatures)
        *seen = (ws_signature){
            .is_compiled = seen->is_compiled, .form = seen->form, .is_shared = seen->is_shared};
    for (int i = 0; i < WS_GRAPH_HITS; i++)
        policy->hits[i].seconds = 0;
    policy->budget = policy->build_seconds = policy->cold_seconds = policy->exploring = 0;
    policy->is_crowded = policy->signatures.count > CHEAP_SIGNATURES;
}

static int find_form(ws_policy *policy, uint64_t ranks)
{
    int number = ws_map_get(&policy->form_index, key_for(ranks));
    if (number >= 0 || policy->forms.count == MOST_SIGNATURES) return number;
    number = (int)policy->forms.count;
    return WS_PUSH(policy->forms, (ws_form){.shared = WS_NONE}) &&
                   ws_map_put(&policy->form_index, key_for(ranks), number)
               ? number
               : -1;
}

static int add_signature(ws_policy *policy, int form, bool is_shared)
{
    int number = (int)policy->signatures.count;
    if (number == MOST_SIGNATURES ||
        !WS_PUSH(policy->signatures, (ws_signature){.form = form, .is_shared = is_shared}))
        return -1;
    policy->is_crowded |= !is_shared && (number >= CHEAP_SIGNATURES ||
                                         (number >= FEW_SIGNATURES && policy->exploring > EXPLORING_SECONDS));
    policy->forms.items[form].signatures++;
    return number;
}

int ws_find_signature(ws_policy *policy, ws_call_shapes hashes, bool is_nominal)
{
    is_nominal |= policy->is_replicated;
    if (is_nominal && !policy->is_nominal) forget_times(policy);
    policy->is_nominal = is_nominal;
    policy->repeats = hashes.shapes == policy->shapes ? policy->repeats + (policy->repeats < LONGEST_RUN) : 0;
    const void *key = key_for((policy->shapes = hashes.shapes) << 1);
    int number = ws_map_get(&policy->index, key);
    if (number >= 0 && policy->signatures.items[number].is_compiled) return number;
    int place = number >= 0 ? policy->signatures.items[number].form : find_form(policy, hashes.ranks << 1);
    if (place < 0) return -1;
    ws_form *form = &policy->forms.items[place];
    if (!form->is_unsized && form->signatures >= FEW_SIGNATURES + (number >= 0))
        return form->shared != WS_NONE ? form->shared : (form->shared = add_signature(policy, place, true));
    if (number >= 0) return number;
    number = add_signature(policy, place, false);
    return number >= 0 && ws_map_put(&policy->index, key, number) ? number : -1;
}

static double build_seconds(const ws_policy *policy)
{
    return policy->is_nominal ? NOMINAL_BUILD : policy->builds ? policy->build_seconds : FIRST_BUILD_SECONDS;
}

static double build_seconds_of(const ws_policy *policy, const ws_graph *graph)
{
    return build_seconds(policy) * (policy->builds ? fmax(ws_count(graph) / policy->build_nodes, 0.25) : 1);
}

/* Recording */

/* Whether compiled code would by now have saved what it costs, and the step can spare that much. */
static bool has_earned_code(const ws_policy *policy, const ws_signature *seen)
{
    double cost = build_seconds(policy) + SAMPLE_CALLS * policy->cold_seconds;
    double gain = seen->at_best && seen->eager ? 1 - seen->at_best / seen->eager : 0.5;
    return seen->unpaid * gain >= cost && policy->budget >= cost;
}

static void begin_trial(const ws_policy *policy, ws_signature *seen)
{
    seen->is_on_trial = true;
    seen->sample = (ws_sample){0};
    seen->may_compile = has_earned_code(policy, seen);
}

bool ws_should_record(ws_policy *policy, int signature, int64_t call)
{
    if (signature < 0 || policy->is_replicated) return policy->is_replicated;
    ws_signature *seen = &policy->signatures.items[signature];
    const ws_form *form = &policy->forms.items[seen->form];
    seen->is_seldom = seen->calls && form->has_code && !form->is_unsized && call > seen->latest_call + SELDOM;
    seen->latest_call = call;
    /* Nobody asked for a found step, so it tries other shapes only as far as they show how sizes vary. */
    if (policy->eager && seen->is_shared && !seen->is_sized && policy->repeats &&
        policy->repeats < LONGEST_RUN)
        return false;
    bool must_earn =
        policy->eager ? form->has_code && !seen->is_shared : seen->is_seldom && seen->calls >= SELDOM;
    if (!seen->is_compiled && !seen->recorded && !seen->is_on_trial) {
        seen->prefers_eager = must_earn || (policy->is_crowded && !seen->is_shared);
        if (seen->prefers_eager && seen->eager && has_earned_code(policy, seen)) begin_trial(policy, seen);
    }
    return seen->prefers_eager == seen->is_on_trial;
}

bool ws_should_retreat(const ws_policy *policy, const ws_call_costs *costs)
{
    return !policy->is_replicated && costs->graphs >= RETREAT_GRAPHS &&
           costs->operators < RETREAT_OPERATORS * costs->graphs;
}

/* Compiling */

static ws_graph_hit *find_hit(ws_policy *policy, uint64_t hash)
{
    for (int i = 0; i < WS_GRAPH_HITS; i++)
        if (policy->hits[i].hash == hash) return &policy->hits[i];
    return NULL;
}

/* Interpreting takes about twice eager's memory. So a large graph is compiled at first sight if it is likely
 * to recur, which one in a signature's first call is not, if that is quick, or if memory might run out. */
static bool is_too_large_to_interpret(const ws_policy *policy, const ws_signature *seen,
                                      const ws_graph *graph)
{
    double bytes = policy->builds < LARGE_BUILDS ? ws_peak_bytes(graph) : 0;
    double memory = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    bool is_quick = !policy->calls && !policy->builds && ws_count(graph) < QUICK_NODES;
    return bytes > (seen->calls || is_quick ? LARGE_BYTES : memory / 4);
}

static const ws_signature *signature_at(const ws_policy *policy, int signature)
{
    static const ws_signature unknown = {.calls = 1};
    return signature < 0 ? &unknown : &policy->signatures.items[signature];
}

/* Whether recording alone may be what a step of tiny operators cannot afford. A cold call overstates that. */
static bool is_in_doubt(const ws_policy *policy)
{
    return !policy->is_nominal && policy->eager && policy->eager < QUICK_CALL_SECONDS &&
           (!policy->least_python || policy->least_python > COLD_ALLOWANCE * policy->eager);
}

static bool is_build_free(const ws_policy *policy, const ws_signature *seen, ws_outlook outlook)
{
    return outlook != WS_ON_THE_SIDE && (!policy->is_crowded || seen->is_shared) && !seen->is_unpromising &&
           !seen->is_seldom && policy->builds < FREE_BUILDS && !is_in_doubt(policy) &&
           (!policy->eager || seen->recorded_calls < YOUNG_CALLS);
}

static bool is_build_earned(const ws_policy *policy, const ws_signature *seen, const ws_graph *graph)
{
    return seen->may_compile && policy->budget >= build_seconds_of(policy, graph);
}

/* Whether interpreting it has cost that many builds. A found step that has saved enough waits less. */
static bool has_paid(const ws_policy *policy, const ws_graph *graph, double seconds, double builds)
{
    double build = build_seconds_of(policy, graph);
    return seconds >= (policy->eager && policy->budget >= build ? 0.5 : builds) * build;
}

/* Whether a graph stays the same while its step's shapes change. */
static bool ignores_shapes(const ws_policy *policy, const ws_signature *seen, const ws_graph_hit *hit)
{
    return hit && (hit->streak >= STEADY_CALLS || (!seen->shapes_moved && hit->shapes != policy->shapes));
}

bool ws_should_compile(ws_policy *policy, int signature, const ws_graph *graph, ws_outlook outlook)
{
    const ws_signature *seen = signature_at(policy, signature);
    uint64_t hash = ws_graph_hash(graph);
    ws_graph_hit *hit = find_hit(policy, hash);
    if (hit && hit->latest_call != policy->calls) {
        hit->streak = hit->latest_call == policy->calls - 1 ? hit->streak + 1 : 1;
        hit->latest_call = policy->calls;
    }
    if (!hit)
        policy->hits[policy->hit_count++ % WS_GRAPH_HITS] =
            (ws_graph_hit){hash, policy->calls, policy->shapes, policy->calls, 1, 0};
    if (hit && has_paid(policy, graph, hit->seconds, 2)) return true;
    if ((seen->is_shared || seen->shapes_moved) && !ignores_shapes(policy, seen, hit)) return false;
    bool is_free = is_build_free(policy, seen, outlook);
    if (!hit || outlook == WS_WILL_CHANGE)
        return is_free && (outlook == WS_WILL_RECUR || is_too_large_to_interpret(policy, seen, graph));
    return (is_free && (hit->call < policy->calls || signature < 0)) || is_build_earned(policy, seen, graph);
}

bool ws_should_compile_family(const ws_policy *policy, int signature, const ws_graph *graph,
                              ws_outlook outlook, int builds, double seconds)
{
    const ws_signature *seen = signature_at(policy, signature);
    if (has_paid(policy, graph, seconds, builds ? 1 : 2)) return true;
    return !builds && outlook != WS_WILL_CHANGE &&
           (is_build_free(policy, seen, outlook) || is_build_earned(policy, seen, graph));
}

bool ws_can_afford_build(const ws_policy *policy, const ws_graph *graph)
{
    return policy->builds < FREE_BUILDS || policy->budget >= build_seconds_of(policy, graph);
}

bool ws_are_regions_worthwhile(const ws_policy *policy, int signature)
{
    if (signature < 0 || policy->is_replicated) return false;
    const ws_signature *seen = &policy->signatures.items[signature];
    return !policy->builds ||
           seen->overhead >= 2 * (seen->graphs * build_seconds(policy) + SAMPLE_CALLS * policy->cold_seconds);
}

bool ws_should_compile_with_update(ws_policy *policy, int signature, const ws_graph *graph)
{
    policy->is_replicated = true;
    const void *key = key_for(ws_graph_hash(graph));
    return ws_map_get(&policy->before_update, key) >= 0 ||
           (ws_may_compile_update(policy) && ws_should_compile(policy, signature, graph, WS_MAY_RECUR) &&
            ws_map_put(&policy->before_update, key, 0));
}

bool ws_may_compile_update(const ws_policy *policy)
{
    return policy->builds < MOST_UPDATE_BUILDS;
}

void ws_note_build(ws_policy *policy, const ws_graph *graph, double seconds)
{
    policy->build_nodes = policy->builds ? (policy->build_nodes + ws_count(graph)) / 2 : ws_count(graph);
    policy->build_seconds = policy->builds++ ? (policy->build_seconds + seconds) / 2 : seconds;
    policy->budget -= policy->is_nominal ? NOMINAL_BUILD : seconds;
}

double ws_note_interpreted(ws_policy *policy, const ws_graph *graph, double seconds)
{
    if (policy->is_nominal) seconds = 3 * NOMINAL_CALL;
    ws_graph_hit *hit = find_hit(policy, ws_graph_hash(graph));
    if (hit) hit->seconds += seconds;
    return seconds;
}

/* Comparing with eager */

/* Recording an operator costs about half of a small eager one, and a break several times more. */
static ws_call_costs nominal(ws_call_costs costs)
{
    double share = 0.5 + (8.0 * costs.graphs + costs.delegates) / (costs.operators + 8);
    costs.building = 0;
    costs.running = NOMINAL_CALL / 4;
    costs.learning = costs.learned ? NOMINAL_CALL : 0;
    costs.interpreting = costs.interpreted ? 2 * NOMINAL_CALL * costs.interpreted / fmax(costs.graphs, 1) : 0;
    costs.seconds = NOMINAL_CALL * (costs.is_eager ? 1 : share) + costs.learning + costs.interpreting;
    return costs;
}

/* The least age between trials that keeps their cost within its share. */
static double trial_spacing(double faster, double slower)
{
    return fmax(SAMPLE_SECONDS, SAMPLE_CALLS * slower) * fmax(1 - faster / slower, 0.2) / TRIAL_SHARE;
}

static void end_trial(ws_signature *seen)
{
    bool prefers_eager = seen->recorded > LEAST_GAIN * seen->eager;
    double faster = fmin(seen->recorded, seen->eager), slower = fmax(seen->recorded, seen->eager);
    /* A close result is checked again soon, and a clear one less and less often. */
    bool is_clear = prefers_eager == seen->prefers_eager && slower > 1.25 * faster;
    seen->trial_spacing =
        fmax(trial_spacing(faster, slower), is_clear ? fmin(2 * seen->trial_spacing, LONGEST_SPACING) : 0);
    seen->next_trial = seen->age + seen->trial_spacing;
    seen->prefers_eager = prefers_eager;
    seen->is_on_trial = seen->may_compile = false;
}

/* The longest call is left out, since it may have met cold caches or the garbage collector. */
static double mean_of(const ws_sample *sample)
{
    return (sample->seconds - sample->longest) / (sample->calls - 1);
}

static bool is_sample_complete(const ws_signature *seen)
{
    const ws_sample *sample = &seen->sample;
    bool has_lost = seen->is_on_trial && !seen->may_compile && sample->calls > 2 &&
                    mean_of(sample) > 3 * (seen->prefers_eager ? seen->eager : seen->recorded);
    int calls = seen->is_shared || seen->is_sized ? VARIED_SAMPLE_CALLS : SAMPLE_CALLS;
    return (has_lost && 2 * sample->calls > calls) ||
           (sample->calls >= calls && sample->seconds >= SAMPLE_SECONDS);
}

static void end_sample(const ws_policy *policy, ws_signature *seen, bool is_eager)
{
    ws_sample sample = seen->sample;
    double mean = mean_of(&sample);
    seen->sample = (ws_sample){0};
    *(is_eager ? &seen->eager : &seen->recorded) = mean;
    if (!is_eager) seen->at_best = fmin(mean, (sample.seconds - sample.avoidable) / sample.calls);
    if (seen->is_on_trial) {
        end_trial(seen);
    } else if (seen->calls >= CALLS_BEFORE_TRIAL &&
               seen->age >= fmax(seen->next_trial, SECONDS_BEFORE_TRIAL)) {
        if (seen->recorded) begin_trial(policy, seen);
    } else if (seen->is_cold && !is_eager) {
        seen->may_compile = seen->eager && has_earned_code(policy, seen);
    }
}

static void note_recorded(ws_policy *policy, ws_signature *seen, const ws_call_costs *costs, double seconds)
{
    seen->recorded_calls++;
    seen->shapes_moved = costs->shapes != seen->shapes;
    seen->shapes = costs->shapes;
    seen->graphs = costs->has_slept ? 1 : costs->graphs;
    double python = seconds - costs->learning - costs->interpreting - costs->running;
    if (!policy->least_python || python < policy->least_python) policy->least_python = python;
    if (!costs->interpreted) seen->overhead += seconds - costs->running;
    seen->is_unpromising = seen->graphs > FEW_GRAPHS ||
                           (seen->graphs > 1 && FOREIGN_OPERATORS * (costs->delegates + costs->unrecorded) >
                                                    costs->operators + FOREIGN_OPERATORS);
    seen->is_cold = costs->interpreting > 0;
    seen->is_compiled |= !costs->interpreted;
    seen->is_sized |= costs->sized > 0;
    seen->cold_calls = costs->interpreted ? seen->cold_calls + !costs->is_watched : 0;
    ws_form *form = &policy->forms.items[seen->form];
    form->has_code |= seen->is_compiled;
    form->is_unsized |= seen->is_shared && !seen->is_sized && seen->cold_calls >= MOST_UNSIZED_CALLS;
    if (seen->is_cold) policy->cold_seconds = seconds;
    if (!seen->calls && seen != policy->signatures.items) policy->exploring += seconds;
    if (seen->eager) policy->budget += seen->eager - seconds;
    if (costs->builds) seen->unpaid = 0;
    seen->interpreted_calls =
        costs->graphs && costs->interpreted == costs->graphs ? seen->interpreted_calls + 1 : 0;
}

void ws_note_call(ws_policy *policy, int signature, const ws_call_costs *measured)
{
    ws_call_costs costs = policy->is_nominal ? nominal(*measured) : *measured;
    double seconds = costs.seconds - costs.building;
    policy->calls++;
    policy->budget += BUDGET_SHARE * seconds;
    if (signature < 0) return;
    ws_signature *seen = &policy->signatures.items[signature];
    if (!costs.is_eager) note_recorded(policy, seen, &costs, seconds);
    /* The first call also pays for imports and lazy state. */
    if (!seen->calls++ || policy->is_replicated || costs.is_forced) return;
    seen->age += seconds;
    seen->unpaid += seconds;
    if (costs.builds) seen->sample = (ws_sample){0};
    if (!seen->prefers_eager && seen->interpreted_calls >= MOST_INTERPRETED_CALLS) {
        seen->prefers_eager = true;
        seen->is_on_trial = false;
        seen->sample = (ws_sample){0};
        seen->recorded = seconds;
        seen->next_trial = seen->age + trial_spacing(0, seconds);
    }
    if (costs.builds || costs.is_watched || costs.is_eager == (seen->prefers_eager == seen->is_on_trial))
        return;
    ws_sample *sample = &seen->sample;
    sample->seconds += seconds;
    sample->longest = fmax(sample->longest, seconds);
    /* Learning never ends if shapes keep changing, so only the first call's counts as avoidable. */
    sample->avoidable += costs.interpreting + (sample->calls ? 0 : costs.learning);
    sample->calls++;
    if (is_sample_complete(seen)) end_sample(policy, seen, costs.is_eager);
}

void ws_policy_free(ws_policy *policy)
{
    free(policy->signatures.items);
    free(policy->forms.items);
    ws_map_free(&policy->index);
    ws_map_free(&policy->form_index);
    ws_map_free(&policy->before_update);
}
