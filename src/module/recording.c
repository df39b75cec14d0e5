#include "module/recording.h"

#include "capture/flush/flush.h"
#include "capture/record/intercept.h"
#include "capture/session/recorder.h"
#include "capture/torch/device.h"
#include "capture/torch/threads.h"

enum {
    COLD_WATCHES = 3
}; /* the calls of a signature, after its first, that may be watched before it has code */
enum { PRESSURE_A_CALL = 8, PRESSURE_FOR_REGIONS = 64 }; /* and each whole replay takes one off */

void ws_publish(ws_step_call *call, bool ran_eagerly)
{
    ws_compiled_function *step = call->step;
    step->graphs = call->report.costs.graphs;
    step->interpreted = call->report.costs.interpreted;
    step->ran_eagerly = (char)ran_eagerly;
    Py_XSETREF(step->breaks, call->report.breaks);
    Py_XSETREF(step->delegated, call->report.delegated);
}

/* Setting a signal's handler is an intercepted call. This is their count when there was last none to wrap. */
static unsigned long calls_without_handlers = ULONG_MAX;

/* Readies other threads and signal handlers for pending tensors. */
static int warn_the_process(void)
{
    if (ws_has_other_threads() && ws_steal_status(PyObject_CallNoArgs(ws_py_step.interrupt_threads)))
        return -1;
    if (calls_without_handlers == ws_intercepted_calls) return 0;
    int has_none = ws_steal_bool(PyObject_CallNoArgs(ws_py_step.wrap_signal_handlers));
    if (has_none > 0) calls_without_handlers = ws_intercepted_calls;
    return has_none < 0 ? -1 : 0;
}

/* Keeps an exception. */
static int release_the_process(void)
{
    if (calls_without_handlers == ws_intercepted_calls) return 0;
    ws_exception raised = ws_set_aside();
    int status = ws_steal_status(PyObject_CallNoArgs(ws_py_step.unwrap_signal_handlers));
    ws_raise_again(raised);
    return status;
}

/* Regions change a step's graphs. One that mostly replays whole has code for the graphs without them, so it
 * needs them only once a good share of its calls cannot. */
static bool needs_regions(const ws_step_call *call)
{
    const ws_compiled_function *step = call->step;
    bool is_forced = step->interpret_only || step->compiles_at_once;
    return step->replays_regions && (!step->replayer.replays || step->pressure >= PRESSURE_FOR_REGIONS) &&
           (is_forced || ws_are_regions_worthwhile(&step->policy, call->signature)) &&
           (step->regions.are_on || !ws_is_gpu_half_full()); /* watching one stores all its values */
}

static ws_watch *watch_if_worthwhile(const ws_step_call *call, ws_session *session)
{
    ws_compiled_function *step = call->step;
    const ws_signature *seen = call->signature < 0 ? NULL : &step->policy.signatures.items[call->signature];
    bool is_due =
        seen && (seen->is_compiled || (seen->calls + seen->is_shared && seen->calls <= COLD_WATCHES));
    if (!is_due || !step->replays_whole || !ws_may_skip_step(step) ||
        (step->regions.are_on && seen->graphs > 1) || !ws_is_worth_watching(&step->replayer, step->calls))
        return NULL;
    return ws_begin_watching(&step->replayer, session, step->function, step->calls, false);
}

static void choose_regions(const ws_step_call *call, bool was_watched)
{
    ws_compiled_function *step = call->step;
    ws_replayer *replayer = &step->replayer;
    bool cannot_replay =
        replayer->refusal || !step->replays_whole || step->interpret_only || call->report.costs.has_slept;
    if (cannot_replay && step->pressure < PRESSURE_FOR_REGIONS) step->pressure += PRESSURE_A_CALL;
    if (was_watched && !cannot_replay && !step->regions.sleep) {
        step->regions.are_on = false;
    } else if (cannot_replay && needs_regions(call) &&
               ws_has_untried_site(&step->regions.root, step->calls)) {
        step->regions.are_on = true;
    }
    if (step->regions.are_on && !replayer->replays) ws_spend_allowance(replayer);
}

/* The flushes around a region's watch are not the step's. They also spare a read its break, so a call that
 * reads is taken to break as the one before it did. */
static void discount_watches(ws_step_call *call)
{
    ws_call_report *report = &call->report;
    if (report->costs.reads && call->step->breaks) Py_XSETREF(report->breaks, Py_NewRef(call->step->breaks));
    report->costs.graphs = report->costs.interpreted =
        1 + (report->breaks ? (int)PyList_GET_SIZE(report->breaks) : 0);
}

int ws_begin_recording(ws_step_call *call, ws_recording *recording)
{
    ws_compiled_function *step = call->step;
    ws_session *session = recording->session = ws_session_begin(&step->runner);
    if (!session) return -1;
    session->signature = call->signature;
    recording->outer = ws_set_recorded(session);
    bool is_ready = recording->outer || !warn_the_process();
    const ws_signature *seen = call->signature < 0 ? NULL : &step->policy.signatures.items[call->signature];
    bool has_code = seen && seen->is_compiled;
    session->sizes_vary = seen && (seen->is_shared || seen->is_sized || seen->shapes_moved);
    ws_observe(&recording->observer, session, !has_code || step->interpreted);
    bool may_skip = is_ready && !step->runner.is_symbolic && ws_may_skip_python();
    ws_watch *watch = recording->watch = may_skip ? watch_if_worthwhile(call, session) : NULL;
    recording->tracker = (ws_tracker){may_skip && step->replays_regions ? &step->regions : NULL,
                                      session,
                                      step->function,
                                      step->calls,
                                      watch,
                                      .may_start = watch && needs_regions(call),
                                      .expects_break = step->breaks};
    recording->outer_tracker = step->tracker;
    step->tracker = recording->tracker.regions ? &recording->tracker : NULL;
    if (watch || step->replayer.awaits_code)
        recording->observer.wants_origins = true; /* it may never be recorded again */
    return 0;
}

PyObject *ws_end_recording(ws_step_call *call, ws_recording *recording, PyObject *result)
{
    ws_compiled_function *step = call->step;
    ws_watch *watch = recording->watch;
    const ws_tracker *tracker = &recording->tracker;
    ws_enter_capture();
    if (ws_session_end(recording->session, &call->report)) Py_CLEAR(result);
    ws_leave_capture();
    step->tracker = recording->outer_tracker;
    ws_set_recorded(recording->outer);
    ws_end_observing(&recording->observer);
    if (watch) {
        if (call->report.breaks) ws_refuse(watch, "the step's graph has a break");
        watch->plan->delegated = Py_XNewRef(call->report.delegated);
        result = ws_learn_from_watch(&step->replayer, watch, result);
    }
    call->report.costs.is_watched = watch || tracker->has_watched;
    if (tracker->regions) choose_regions(call, watch);
    if ((step->has_new_regions = tracker->has_watched)) discount_watches(call);
    ws_publish(call, false);
    if (!recording->outer && release_the_process()) Py_CLEAR(result);
    return result;
}
