#include "replay/regions/regions.h"

#include "capture/flush/breaks.h"
#include "capture/flush/flush.h"
#include "capture/record/modes.h"
#include "capture/session/mode_stack.h"
#include "capture/session/recorder.h"

enum { MOST_ARGUMENTS = 32, MOST_FRUITLESS = 3, MOST_SETTLING_CALLS = 4 };
/* In calls that replay a region, each of which earns one. */
enum { WATCHING_COST = 512, ALLOWANCE = 12 * WATCHING_COST, FIRST_TRIAL = 256 };
enum { RARER_TRIALS = 16 }; /* for a site than for a step, since a step has many */

static ws_tracker *tracking; /* only one thread records */

/* What other ranks must compute alike is recorded call by call. */
static bool has_ranks(const ws_session *session)
{
    return session->reductions || session->communicates || session->matches_ranks;
}

/* Whether PyTorch's calls would come straight to our modes. Gives 1 with those hidden. */
static int hide_if_plain(ws_hiding *hiding)
{
    int is_enabled = ws_steal_bool(PyObject_CallNoArgs(ws_py_replay.is_torch_function_enabled));
    if (is_enabled <= 0 || ws_hide_modes(hiding)) return is_enabled ? -1 : 0;
    return hiding->dispatch ? 1 : ws_steal_status(ws_show_modes(hiding, Py_NewRef(Py_None)));
}

/* 1 with the call's result, 0 if its Python must run, or -1. */
static int try_replay(ws_tracker *tracker, ws_site *site, const ws_python_call *call, PyObject **result)
{
    PyObject *roots[1 + MOST_ARGUMENTS] = {call->frame.function};
    for (int i = 0; i < call->argument_count; i++)
        roots[1 + i] = ws_object_in(call->frame.locals[i]);
    ws_hiding hiding;
    int status = hide_if_plain(&hiding);
    if (status <= 0) return status;
    status = ws_replay_region(&site->replayer, tracker->session, roots, result);
    if (ws_steal_status(ws_show_modes(&hiding, status < 0 ? NULL : Py_NewRef(Py_None)))) {
        Py_CLEAR(*result);
        return -1;
    }
    if (status) site->replayed_in = tracker->call;
    tracker->has_replayed |= status;
    return status;
}

/* Watching */

static bool is_refused(const ws_watch *watch)
{
    return watch && watch->refusal;
}

/* A watch needs the values of what the call reads, and a graph to itself. So a flush comes before and after.
 */
static ws_watch *begin_watch(ws_tracker *tracker, ws_site *site, const ws_python_call *call)
{
    ws_session *session = tracker->session;
    ws_regions *regions = tracker->regions;
    ws_hiding hiding;
    if (hide_if_plain(&hiding) <= 0) return NULL;
    if (!tracker->has_watched) {
        regions->spent = (regions->spent < ALLOWANCE ? regions->spent : ALLOWANCE) + WATCHING_COST;
        regions->next_trial = 2 * tracker->call + FIRST_TRIAL;
    }
    tracker->has_watched = session->is_provisional = true;
    if (!site->place)
        site->place =
            PyObject_CallFunction(ws_py_replay.locate_region, "OO", call->frame.function,
                                  call->argument_count ? ws_object_in(call->frame.locals[0]) : Py_None);
    ws_watch *watch =
        !site->place || ws_before_recording(session) || ws_flush(session)
            ? NULL
            : ws_begin_watching(&site->replayer, session, call->frame.function, tracker->call, true);
    if (watch && session->tentative) Py_CLEAR(session->tentative);
    if (!ws_steal_status(ws_show_modes(&hiding, PyErr_Occurred() ? NULL : Py_NewRef(Py_None))) || !watch)
        return watch;
    ws_abandon(watch);
    return watch;
}

static PyObject *end_watch(ws_session *session, ws_site *site, ws_watch *watch, PyObject *result)
{
    ws_hiding hiding;
    ws_exception raised = ws_set_aside();
    bool is_hidden = !ws_hide_modes(&hiding);
    if (!is_hidden || ws_active != session) ws_abandon(watch);
    if (!watch->is_refused && watch->has_flushed) {
        if (!session->tentative) ws_refuse(watch, "the step's graph has a break");
        watch->plan->final_break = Py_XNewRef(session->tentative);
    } else if (!watch->is_refused) {
        session->may_fail = true; /* so that it runs even if it has no output */
        if (ws_flush(session)) ws_abandon(watch);
    }
    if (PyErr_Occurred()) Py_CLEAR(result);
    ws_raise_again(raised);
    ws_stop_listening(&watch->listener);
    result = ws_learn_from_watch(&site->replayer, watch, result);
    if (!site->replayer.replays)
        site->is_refused = site->replayer.refusal || site->replayer.fruitless >= MOST_FRUITLESS;
    return is_hidden ? ws_show_modes(&hiding, result) : result;
}

static PyObject *run_watched(ws_tracker *tracker, ws_site *site, ws_watch *watch, const ws_python_call *call)
{
    ws_session *session = tracker->session;
    ws_call_costs before = session->costs;
    ws_watch *outer = tracker->watch;
    tracker->watch = watch;
    PyObject *result = PyErr_Occurred() ? ws_skip_call(call, NULL) : ws_watch_region(watch, call);
    tracker->watch = outer;
    watch->plan->operators = session->costs.operators - before.operators;
    watch->plan->backwards = session->costs.backwards - before.backwards;
    watch->plan->endings = session->costs.endings - before.endings;
    return end_watch(session, site, watch, result);
}

static bool may_watch_now(ws_tracker *tracker)
{
    ws_regions *regions = tracker->regions;
    const ws_session *session = tracker->session;
    if (tracker->watch && !is_refused(tracker->watch)) return false;
    regions->are_on |= tracker->may_start && tracker->watch;
    return regions->are_on && (tracker->may_watch || tracker->watch) && !has_ranks(session) &&
           (tracker->has_watched || regions->spent < ALLOWANCE || tracker->call >= regions->next_trial);
}

static bool wants_watching(const ws_site *site, long long call)
{
    if (!ws_is_candidate(site) || !ws_is_worth_watching(&site->replayer, call)) return false;
    bool is_hopeless = site->is_refused || site->replayer.fruitless >= MOST_FRUITLESS;
    return !is_hopeless || call >= RARER_TRIALS * site->replayer.next_trial;
}

/* Running a site's Python */

static void note_profile(ws_tracker *tracker, ws_site *site, const ws_call_costs *before)
{
    const ws_session *session = tracker->session;
    if (session->is_provisional || ws_active != session) return;
    int graphs = session->costs.graphs - before->graphs;
    site->calls = session->costs.calls - before->calls;
    site->backwards = session->costs.backwards - before->backwards;
    site->has_break =
        graphs > 1 || (graphs && !session->tentative) || session->costs.unrecorded > before->unrecorded;
    if (site->calls < WS_FEWEST_CALLS && !tracker->outer && !tracker->island_count)
        ws_drop_children(site, &tracker->regions->site_count);
}

static PyObject *run_site(ws_tracker *tracker, ws_site *site, const ws_python_call *call)
{
    ws_site *parent = tracker->site;
    ws_call_costs before = tracker->session->costs;
    bool may_watch = tracker->may_watch, was_refused = is_refused(tracker->watch);
    ws_watch *watch = wants_watching(site, tracker->call) && may_watch_now(tracker)
                          ? begin_watch(tracker, site, call)
                          : NULL;
    if (!watch && PyErr_Occurred()) return ws_skip_call(call, NULL);
    tracker->site = site;
    site->run_in = tracker->call;
    /* A rare miss of a region's guards is no reason to look for others inside it. */
    tracker->may_watch &= !site->replayer.replays;
    bool is_young = site->runs < MOST_SETTLING_CALLS && !(site->calls && site->has_break);
    bool is_possible = !site->is_refused && (is_young || watch || site->replayer.plans);
    site->runs += site->runs < MOST_SETTLING_CALLS;
    site->has_break |= !site->calls; /* until it has come to its end */
    tracker->possible_regions += is_possible;
    PyObject *result = watch ? run_watched(tracker, site, watch, call) : ws_run_call(call);
    if (!tracker->session) return result;
    tracker->possible_regions -= is_possible;
    tracker->site = parent;
    tracker->may_watch = may_watch;
    if (!watch && !was_refused && is_refused(tracker->watch) && !site->replayer.replays &&
        ws_is_candidate(site)) {
        site->is_refused = true; /* for the same reason */
        site->replayer.next_trial = 2 * tracker->call + FIRST_TRIAL;
        Py_XSETREF(site->replayer.refusal, Py_NewRef(tracker->watch->refusal));
    }
    if (result) note_profile(tracker, site, &before);
    return result;
}

static PyObject *visit(ws_tracker *tracker, ws_site *site, const ws_python_call *call)
{
    PyObject *result = NULL;
    bool tries = site->replayer.plans && tracker->regions->are_on && !ws_watching &&
                 !has_ranks(tracker->session) && !ws_has_trace_function() &&
                 PyDict_GetItem(ws_py_torch.profiler_globals, ws_names._is_profiler_enabled) != Py_True;
    return tries && try_replay(tracker, site, call, &result) ? ws_skip_call(call, result)
                                                             : run_site(tracker, site, call);
}

/* Sleeping */

static PyObject *visit_island(ws_tracker *tracker, ws_site *site, const ws_python_call *call)
{
    ws_session *session = tracker->session;
    int is_crowded = ws_steal_bool(PyObject_CallNoArgs(ws_py_modes.count_function_modes));
    if (!is_crowded) is_crowded = ws_steal_bool(PyObject_CallNoArgs(ws_py_modes.count_dispatch_modes));
    if (is_crowded > 0) return ws_run_call(call);
    if (is_crowded || ws_push_modes()) return ws_skip_call(call, NULL);
    ws_active = session;
    tracker->is_awake = true;
    PyObject *result = visit(tracker, site, call);
    ws_enter_capture();
    ws_exception raised = ws_set_aside();
    bool failed = ws_pop_modes();
    ws_active = NULL;
    if (ws_flush(session) || failed) Py_CLEAR(result);
    ws_raise_again(raised);
    Py_CLEAR(session->tentative);
    tracker->is_awake = false;
    ws_leave_capture();
    return result;
}

static PyObject *call_asleep(ws_tracker *tracker, const ws_python_call *call)
{
    if (!tracker->island_count)
        tracker->island_count = 1 + ws_find_islands(&tracker->regions->root, tracker->islands);
    for (int i = 0; tracker->regions->are_on && i < tracker->island_count - 1; i++)
        if (tracker->islands[i]->code == call->frame.code)
            return visit_island(tracker, tracker->islands[i], call);
    return ws_run_call(call);
}

static PyObject *record_call(const ws_call *call)
{
    return ws_handle_call(ws_active, call);
}

PyObject *ws_hand_to_mode(const ws_python_call *call, PyObject *(*handle)(const ws_call *call))
{
    int popped = ws_steal_bool(PyObject_CallNoArgs(ws_py_modes.are_function_modes_enabled));
    if (popped > 0) popped = ws_pop_function_mode();
    if (popped <= 0) return popped < 0 ? ws_skip_call(call, NULL) : ws_run_call(call);
    const ws_local *locals = call->frame.locals;
    PyObject *result =
        handle(&(ws_call){ws_object_in(locals[0]), ws_object_in(locals[2]), ws_object_in(locals[3]), false});
    if (ws_push_function_mode()) Py_CLEAR(result);
    if (result != Py_NotImplemented) return ws_skip_call(call, result);
    Py_DECREF(result);
    return ws_run_call(call);
}

PyObject *ws_track_call(ws_tracker *tracker, const ws_python_call *call)
{
    ws_session *session = tracker->session;
    if (ws_recorder.depth || call->argument_count > MOST_ARGUMENTS) return ws_run_call(call);
    if (ws_active != session)
        return !ws_active && session->costs.has_slept && !tracker->is_awake ? call_asleep(tracker, call)
                                                                            : ws_run_call(call);
    if ((PyObject *)call->frame.code == ws_py_replay.handle_torch_function && !ws_watching &&
        !ws_has_trace_function())
        return ws_hand_to_mode(call, record_call);
    if (!tracker->site || session->general_depth) return ws_run_call(call);
    if (tracker->site == &tracker->regions->root && call->frame.function == tracker->function)
        return ws_run_call(call);
    ws_site *parent = tracker->site, *site = ws_find_site(parent, call, &tracker->regions->site_count);
    if (site) return visit(tracker, site, call);
    tracker->site = NULL;
    PyObject *result = ws_run_call(call);
    tracker->site = parent;
    return result;
}

static PyObject *on_call(const ws_python_call *call)
{
    return (tracking->around ? tracking->around : ws_track_call)(tracking, call);
}

int ws_begin_tracking(ws_tracker *tracker)
{
    ws_regions *regions = tracker->regions;
    tracker->outer = tracking;
    tracker->site = regions ? &regions->root : NULL;
    tracker->may_watch = true;
    tracking = tracker;
    if (!ws_hook_calls(on_call) || !regions || !regions->sleep || !regions->are_on ||
        tracker->call >= regions->next_waking)
        return 0;
    tracker->session->costs.has_slept = true;
    ws_enter_capture();
    int status = ws_stop_recording(tracker->session, regions->sleep);
    ws_leave_capture();
    return status;
}

void ws_end_tracking(ws_tracker *tracker)
{
    ws_regions *regions = tracker->regions;
    const ws_session *session = tracker->session;
    tracking = tracker->outer;
    (void)ws_hook_calls(tracking ? on_call : NULL);
    if (!regions) return;
    regions->calls_on += regions->are_on;
    if (tracker->has_replayed) ws_earn(&regions->spent, session->costs.operators);
    if (regions->sleep && tracker->call < regions->next_waking) return;
    ws_site *islands[WS_MOST_ISLANDS];
    Py_CLEAR(regions->sleep);
    if (!session->costs.has_slept || !session->breaks || !ws_find_islands(&regions->root, islands)) return;
    regions->sleep = Py_NewRef(PyList_GET_ITEM(session->breaks, PyList_GET_SIZE(session->breaks) - 1));
    regions->next_waking = 4 * tracker->call + FIRST_TRIAL;
}

bool ws_are_regions_coming(const ws_tracker *tracker)
{
    if (tracker->watch && tracker->regions->calls_on > MOST_SETTLING_CALLS && tracker->regions->are_on)
        return true; /* back, after a trial of the whole step */
    return (tracker->regions->are_on ||
            (tracker->may_start && (tracker->expects_break || is_refused(tracker->watch)))) &&
           tracker->regions->calls_on < MOST_SETTLING_CALLS && !has_ranks(tracker->session) &&
           ws_has_untried_site(&tracker->regions->root, tracker->call - !tracker->session->costs.has_slept);
}

void ws_clear_regions(ws_regions *regions)
{
    ws_drop_children(&regions->root, &regions->site_count);
    Py_CLEAR(regions->sleep);
}
