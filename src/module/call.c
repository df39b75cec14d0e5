#include "module/call.h"

#include "capture/flush/breaks.h"
#include "capture/flush/flush.h"
#include "capture/flush/waiting.h"
#include "capture/record/intercept.h"
#include "capture/session/mode_stack.h"
#include "capture/session/recorder.h"
#include "capture/torch/device.h"
#include "capture/torch/threads.h"
#include "module/observer.h"

_Thread_local bool ws_paused;

enum { DEEPEST_ARGUMENT = 3, MOST_ITEMS = 32, TIMED_REPLAYS = 64 };
enum {
    COLD_WATCHES = 3
}; /* the calls of a signature, after its first, that may be watched before it has code */
enum { PRESSURE_A_CALL = 8, PRESSURE_FOR_REGIONS = 64 }; /* and each whole replay takes one off */

static ws_call_shapes combine(ws_call_shapes sum, uint64_t factor, ws_call_shapes next)
{
    return (ws_call_shapes){sum.shapes * factor + next.shapes, sum.ranks * factor + next.ranks};
}

/* Hashes the tensors among the arguments, whatever the order of the keywords. */
static ws_call_shapes shapes_of(PyObject *object, int depth) /* NOLINT(misc-no-recursion) */
{
    ws_call_shapes hashes = {0};
    ws_tensor tensor;
    if (!object) return hashes;
    if (ws_is_tensor(object)) {
        const ws_shape *shape = &tensor.layout.shape;
        if (ws_read_layout(object, &tensor.layout))
            hashes = (ws_call_shapes){ws_hash_bytes(1, shape->sizes, (size_t)shape->rank * sizeof(int64_t)),
                                      ws_hash_bytes(1, &shape->rank, sizeof shape->rank)};
    } else if (depth < DEEPEST_ARGUMENT && (PyTuple_Check(object) || PyList_Check(object))) {
        for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object) && i < MOST_ITEMS; i++)
            hashes = combine(hashes, 31, shapes_of(PySequence_Fast_GET_ITEM(object, i), depth + 1));
    } else if (depth < DEEPEST_ARGUMENT && PyDict_Check(object) && PyDict_GET_SIZE(object) <= MOST_ITEMS) {
        PyObject *value = NULL;
        for (Py_ssize_t at = 0; PyDict_Next(object, &at, NULL, &value);)
            hashes = combine(hashes, 1, shapes_of(value, depth + 1));
    }
    return hashes;
}

/* Gives this thread the mode that waits for another's graph, or takes it away. Keeps an exception. */
static int make_thread_wait(bool waits)
{
    if (waits == ws_thread_waits) return 0;
    ws_exception raised = ws_set_aside();
    int status =
        ws_steal_status(PyObject_CallNoArgs(waits ? ws_py_step.start_waiting : ws_py_step.stop_waiting));
    ws_raise_again(raised);
    return status;
}

/* A call on its way. `roots` are the step's function, its arguments, and its keywords or NULL. */
typedef struct {
    ws_compiled_function *step;
    PyObject *roots[3];
    int signature;
    ws_call_report report;
} step_call;

static PyObject *call_function(const step_call *call)
{
    return PyObject_Call(call->roots[0], call->roots[1], call->roots[2]);
}

/* Hands the report's figures to the step. */
static void publish(step_call *call, bool ran_eagerly)
{
    ws_compiled_function *step = call->step;
    step->graphs = call->report.costs.graphs;
    step->interpreted = call->report.costs.interpreted;
    step->ran_eagerly = (char)ran_eagerly;
    Py_XSETREF(step->breaks, call->report.breaks);
    Py_XSETREF(step->delegated, call->report.delegated);
}

/* `reason` is a Break, which is stolen, or None if the policy chose this. */
static PyObject *call_eagerly(step_call *call, PyObject *reason)
{
    if (!reason) return NULL;
    int status = reason == Py_None ? 0 : ws_append_item(&call->report.breaks, reason);
    publish(call, reason == Py_None);
    Py_DECREF(reason);
    return status || make_thread_wait(ws_is_another_recording()) ? NULL : call_function(call);
}

static bool may_skip_python(const ws_compiled_function *step)
{
    return !step->runner.is_symbolic && !step->interpret_only;
}

/* False if the step's Python must run. */
static bool try_replay(step_call *call, bool is_timed, PyObject **result)
{
    ws_compiled_function *step = call->step;
    int status = may_skip_python(step) ? ws_replay_step(&step->replayer, step->runner.programs, call->roots,
                                                        is_timed, result, &call->report)
                                       : 0;
    if (status <= 0) return status;
    publish(call, false);
    step->pressure -= step->pressure > 0;
    return true;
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
static bool needs_regions(const step_call *call)
{
    const ws_compiled_function *step = call->step;
    bool is_forced = step->interpret_only || step->compiles_at_once;
    return step->replays_regions && (!step->replayer.replays || step->pressure >= PRESSURE_FOR_REGIONS) &&
           (is_forced || ws_are_regions_worthwhile(&step->policy, call->signature));
}

static ws_watch *watch_if_worthwhile(const step_call *call, ws_session *session)
{
    ws_compiled_function *step = call->step;
    const ws_signature *seen = call->signature < 0 ? NULL : &step->policy.signatures.items[call->signature];
    bool is_due =
        seen && (seen->is_compiled || (seen->calls + seen->is_shared && seen->calls <= COLD_WATCHES));
    if (!is_due || !step->replays_whole || !may_skip_python(step) ||
        (step->regions.are_on && seen->graphs > 1) || !ws_is_worth_watching(&step->replayer, step->calls))
        return NULL;
    return ws_begin_watching(&step->replayer, session, step->function, step->calls, false);
}

static void choose_regions(const step_call *call, bool was_watched)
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
static void discount_watches(step_call *call)
{
    ws_call_report *report = &call->report;
    if (report->costs.reads && call->step->breaks) Py_XSETREF(report->breaks, Py_NewRef(call->step->breaks));
    report->costs.graphs = report->costs.interpreted =
        1 + (report->breaks ? (int)PyList_GET_SIZE(report->breaks) : 0);
}

/* With our modes pushed. */
static PyObject *call_tracked(step_call *call, ws_tracker *tracker)
{
    PyObject *result = NULL;
    if (!tracker->regions || !ws_begin_tracking(tracker))
        result = tracker->watch ? ws_watch_function(tracker->watch, call->roots[1], call->roots[2])
                                : call_function(call);
    if (tracker->regions) ws_end_tracking(tracker);
    return result;
}

static PyObject *call_recording(step_call *call)
{
    ws_compiled_function *step = call->step;
    ws_session *session = ws_session_begin(&step->runner);
    if (!session) return NULL;
    session->signature = call->signature;
    ws_session *outer = ws_set_recorded(session);
    bool is_ready = outer || !warn_the_process();
    PyObject *result = NULL;
    const ws_signature *seen = call->signature < 0 ? NULL : &step->policy.signatures.items[call->signature];
    bool has_code = seen && seen->is_compiled;
    session->sizes_vary = seen && (seen->is_shared || seen->is_sized || seen->shapes_moved);
    ws_observer observer;
    ws_observe(&observer, session, !has_code || step->interpreted);
    bool may_skip = is_ready && !step->runner.is_symbolic && ws_may_skip_python();
    ws_watch *watch = may_skip ? watch_if_worthwhile(call, session) : NULL;
    ws_tracker tracker = {may_skip && step->replays_regions ? &step->regions : NULL,
                          session,
                          step->function,
                          step->calls,
                          watch,
                          .may_start = watch && needs_regions(call),
                          .expects_break = step->breaks};
    const ws_tracker *outer_tracker = step->tracker;
    step->tracker = tracker.regions ? &tracker : NULL;
    if (watch || step->replayer.awaits_code)
        observer.wants_origins = true; /* it may never be recorded again */
    bool begins = !PyErr_Occurred();
    if (begins && !ws_push_modes()) result = call_tracked(call, &tracker);
    ws_enter_capture();
    if (begins && ws_pop_modes()) Py_CLEAR(result);
    if (ws_session_end(session, &call->report)) Py_CLEAR(result);
    ws_leave_capture();
    step->tracker = outer_tracker;
    ws_set_recorded(outer);
    ws_end_observing(&observer);
    if (watch) {
        if (call->report.breaks) ws_refuse(watch, "the step's graph has a break");
        watch->plan->delegated = Py_XNewRef(call->report.delegated);
        result = ws_learn_from_watch(&step->replayer, watch, result);
    }
    call->report.costs.is_watched = watch || tracker.has_watched;
    if (tracker.regions) choose_regions(call, watch);
    if ((step->has_new_regions = tracker.has_watched)) discount_watches(call);
    publish(call, false);
    if (!outer && release_the_process()) Py_CLEAR(result);
    return result;
}

/* Sets `is_typical` false if something other than the policy keeps the call out of a graph. */
static PyObject *call_compiled(step_call *call, bool *is_typical)
{
    PyObject *obstacle = PyObject_CallOneArg(ws_py_step.obstacle, (PyObject *)call->step), *result = NULL;
    bool must_wait = ws_is_another_recording();
    if (obstacle == Py_None && !ws_await_turn()) Py_SETREF(obstacle, ws_locate(WS_EAGER_BUSY, NULL));
    if (!(*is_typical = obstacle == Py_None)) return call_eagerly(call, obstacle);
    Py_DECREF(obstacle);
    if (must_wait && try_replay(call, true, &result)) return result;
    /* That attempt may have let yet another thread in. */
    return ws_is_another_recording() ? call_eagerly(call, ws_locate(WS_EAGER_BUSY, NULL))
                                     : call_recording(call);
}

static void note_time(step_call *call, double start)
{
    ws_call_costs *costs = &call->report.costs;
    costs->seconds = ws_seconds() - start;
    if (costs->builds || costs->is_watched) return;
    call->step->call_seconds = costs->seconds;
    call->step->program_seconds = costs->running + costs->interpreting;
}

static PyObject *call_by_policy(step_call *call, bool tries_replay)
{
    ws_compiled_function *step = call->step;
    ws_policy *policy = &step->policy;
    /* A GPU's work is not done when a call returns, so its calls cannot be timed. */
    int is_nominal = ws_gpus_in_use ? 1 : ws_steal_bool(PyObject_CallNoArgs(ws_py_step.must_be_reproducible));
    if (is_nominal < 0) return NULL;
    ws_call_shapes shapes = combine(shapes_of(call->roots[1], 0), 1, shapes_of(call->roots[2], 0));
    call->signature = ws_find_signature(policy, shapes, is_nominal, !ws_gpus_in_use);
    bool is_typical = true, is_forced = step->runner.fullgraph || !may_skip_python(step);
    bool records = is_forced || ws_should_record(policy, call->signature, step->calls);
    double start = ws_seconds();
    PyObject *result = NULL;
    if (!records)
        result = call_eagerly(call, Py_NewRef(Py_None));
    else if (!tries_replay || !try_replay(call, true, &result))
        result = call_compiled(call, &is_typical);
    note_time(call, start);
    call->report.costs.is_eager = !records;
    call->report.costs.is_forced = is_forced;
    if (is_typical) ws_note_call(policy, call->signature, &call->report.costs);
    step->signature = call->signature < 0 ? (ws_signature){0} : policy->signatures.items[call->signature];
    return result;
}

/* A replay of native code alone is not compared with eager. A few are timed, for `explain`. */
static PyObject *call_by_replay(step_call *call)
{
    ws_compiled_function *step = call->step;
    bool is_timed = step->replayer.replays < TIMED_REPLAYS || step->replayer.replays % TIMED_REPLAYS == 0;
    double start = is_timed ? ws_seconds() : 0;
    PyObject *result = NULL;
    if (!try_replay(call, is_timed, &result)) return call_by_policy(call, false);
    if (is_timed) note_time(call, start);
    step->policy.budget += step->signature.eager / 2; /* what it saved, at a guess */
    return result;
}

PyObject *ws_call_step(ws_compiled_function *step, PyObject *args, PyObject *kwargs)
{
    if (!step->function)
        return PyErr_Format(PyExc_ReferenceError, "the compiled function has been collected");
    step->calls++;
    step_call call = {step,
                      {step->function, args, kwargs && PyDict_GET_SIZE(kwargs) ? kwargs : NULL},
                      .signature = WS_NONE};
    bool is_off = (step->disabled || ws_paused) && !step->runner.is_symbolic;
    if (is_off || ws_active) return call_function(&call); /* in the second case the outer step records it */
    if (make_thread_wait(false)) return NULL;
    PyObject *result = step->replayer.has_delegates ? call_by_policy(&call, true) : call_by_replay(&call);
    if (ws_is_another_recording() && make_thread_wait(true)) Py_CLEAR(result);
    return result;
}
