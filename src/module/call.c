#include "module/call.h"

#include "capture/flush/breaks.h"
#include "capture/flush/waiting.h"
#include "capture/session/mode_stack.h"
#include "capture/session/recorder.h"
#include "capture/torch/device.h"

_Thread_local bool ws_paused;

enum { DEEPEST_ARGUMENT = 3, MOST_ITEMS = 32, TIMED_REPLAYS = 64 };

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

static PyObject *call_function(const ws_step_call *call)
{
    return PyObject_Call(call->roots[0], call->roots[1], call->roots[2]);
}

/* `reason` is a Break, which is stolen, or None if the policy chose this. */
static PyObject *call_eagerly(ws_step_call *call, PyObject *reason)
{
    if (!reason) return NULL;
    int status = reason == Py_None ? 0 : ws_append_item(&call->report.breaks, reason);
    ws_publish(call, reason == Py_None);
    Py_DECREF(reason);
    return status || make_thread_wait(ws_is_another_recording()) ? NULL : call_function(call);
}

/* False if the step's Python must run. */
static bool try_replay(ws_step_call *call, bool is_timed, PyObject **result)
{
    ws_compiled_function *step = call->step;
    int status = ws_may_skip_step(step) ? ws_replay_step(&step->replayer, step->runner.programs, call->roots,
                                                         is_timed, result, &call->report)
                                        : 0;
    if (status <= 0) return status;
    ws_publish(call, false);
    step->pressure -= step->pressure > 0;
    return true;
}

/* With our modes pushed. */
static PyObject *call_tracked(ws_step_call *call, ws_tracker *tracker)
{
    PyObject *result = NULL;
    if (!tracker->regions || !ws_begin_tracking(tracker))
        result = tracker->watch ? ws_watch_function(tracker->watch, call->roots[1], call->roots[2])
                                : call_function(call);
    if (tracker->regions) ws_end_tracking(tracker);
    return result;
}

static PyObject *call_recording(ws_step_call *call)
{
    ws_recording recording;
    if (ws_begin_recording(call, &recording)) return NULL;
    bool begins = !PyErr_Occurred();
    PyObject *result = begins && !ws_push_modes() ? call_tracked(call, &recording.tracker) : NULL;
    ws_enter_capture();
    if (begins && ws_pop_modes()) Py_CLEAR(result);
    ws_leave_capture();
    return ws_end_recording(call, &recording, result);
}

/* Sets `is_typical` false if something other than the policy keeps the call out of a graph. */
static PyObject *call_compiled(ws_step_call *call, bool *is_typical)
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

static void note_time(ws_step_call *call, double start)
{
    ws_call_costs *costs = &call->report.costs;
    costs->seconds = ws_seconds() - start;
    if (costs->builds || costs->is_watched) return;
    call->step->call_seconds = costs->seconds;
    call->step->program_seconds = costs->running + costs->interpreting;
}

static bool is_forced(const ws_compiled_function *step)
{
    return step->runner.fullgraph || !ws_may_skip_step(step);
}

int ws_ask_policy(ws_step_call *call)
{
    ws_compiled_function *step = call->step;
    /* A GPU's work is not done when a call returns, so its calls cannot be timed. */
    int is_nominal = ws_gpus_in_use ? 1 : ws_steal_bool(PyObject_CallNoArgs(ws_py_step.must_be_reproducible));
    if (is_nominal < 0) return -1;
    ws_call_shapes shapes = combine(shapes_of(call->roots[1], 0), 1, shapes_of(call->roots[2], 0));
    call->signature = ws_find_signature(&step->policy, shapes, is_nominal);
    return is_forced(step) || ws_should_record(&step->policy, call->signature, step->calls);
}

void ws_tell_policy(ws_step_call *call, double start, bool is_eager, bool is_typical)
{
    ws_compiled_function *step = call->step;
    ws_policy *policy = &step->policy;
    note_time(call, start);
    call->report.costs.is_eager = is_eager;
    call->report.costs.is_forced = is_forced(step);
    if (is_typical) ws_note_call(policy, call->signature, &call->report.costs);
    step->signature = call->signature < 0 ? (ws_signature){0} : policy->signatures.items[call->signature];
}

static PyObject *call_by_policy(ws_step_call *call, bool tries_replay)
{
    int records = ws_ask_policy(call);
    if (records < 0) return NULL;
    bool is_typical = true;
    double start = ws_seconds();
    PyObject *result = NULL;
    if (!records)
        result = call_eagerly(call, Py_NewRef(Py_None));
    else if (!tries_replay || !try_replay(call, true, &result))
        result = call_compiled(call, &is_typical);
    ws_tell_policy(call, start, !records, is_typical);
    return result;
}

/* A replay of native code alone is not compared with eager. A few are timed, for `explain`. */
static PyObject *call_by_replay(ws_step_call *call)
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
    ws_step_call call = {step,
                         {step->function, args, kwargs && PyDict_GET_SIZE(kwargs) ? kwargs : NULL},
                         .signature = WS_NONE};
    bool is_off = (step->disabled || ws_paused) && !step->runner.is_symbolic;
    if (is_off || ws_active) return call_function(&call); /* in the second case the outer step records it */
    if (make_thread_wait(false)) return NULL;
    PyObject *result = step->replayer.has_delegates ? call_by_policy(&call, true) : call_by_replay(&call);
    if (ws_is_another_recording() && make_thread_wait(true)) Py_CLEAR(result);
    return result;
}
