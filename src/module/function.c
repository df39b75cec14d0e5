#include "module/function.h"

#include <structmember.h>

#include "capture/execute/cuda.h"
#include "capture/record/modes.h"
#include "capture/session/recorder.h"
#include "capture/torch/threads.h"
#include "module/observer.h"

_Thread_local bool ws_paused;

enum { DEEPEST_ARGUMENT = 3, MOST_ITEMS = 32, TIMED_REPLAYS = 64 };

/* Hashes the shapes of the tensors among the arguments, whatever the order of the keywords. */
static uint64_t signature_of(PyObject *object, int depth) /* NOLINT(misc-no-recursion) */
{
    uint64_t hash = 0;
    ws_tensor tensor;
    if (ws_is_tensor(object)) {
        const ws_shape *shape = &tensor.layout.shape;
        if (ws_read_layout(object, &tensor.layout))
            hash = ws_hash_bytes(1, shape->sizes, (size_t)shape->rank * sizeof(int64_t));
    } else if (depth < DEEPEST_ARGUMENT && (PyTuple_Check(object) || PyList_Check(object))) {
        for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object) && i < MOST_ITEMS; i++)
            hash = hash * 31 + signature_of(PySequence_Fast_GET_ITEM(object, i), depth + 1);
    } else if (depth < DEEPEST_ARGUMENT && PyDict_Check(object) && PyDict_GET_SIZE(object) <= MOST_ITEMS) {
        PyObject *value = NULL;
        for (Py_ssize_t at = 0; PyDict_Next(object, &at, NULL, &value);)
            hash += signature_of(value, depth + 1);
    }
    return hash;
}

/* Gives this thread the mode that waits for another's graph, or takes it away. Keeps an exception. */
static int make_thread_wait(bool waits)
{
    if (waits == ws_thread_waits) return 0;
    ws_exception raised = ws_set_aside();
    int status = ws_steal_status(PyObject_CallNoArgs(waits ? ws_host.start_waiting : ws_host.stop_waiting));
    ws_raise_again(raised);
    return status;
}

/* `reason` is a Break, which is stolen, or None if the policy chose this. */
static PyObject *call_eagerly(ws_compiled_function *step, PyObject *args, PyObject *kwargs, PyObject *reason)
{
    if (!reason) return NULL;
    step->graphs = step->interpreted = 0;
    step->ran_eagerly = (char)(reason == Py_None);
    Py_CLEAR(step->delegated);
    Py_XSETREF(step->breaks, step->ran_eagerly ? NULL : Py_BuildValue("[O]", reason));
    Py_DECREF(reason);
    if (PyErr_Occurred() || make_thread_wait(ws_is_another_recording())) return NULL;
    return PyObject_Call(step->function, args, kwargs);
}

/* Readies other threads and signals' handlers for pending tensors. Gives None, or a function to call after.
 */
static PyObject *warn_the_process(void)
{
    if (ws_has_other_threads() && ws_steal_status(PyObject_CallNoArgs(ws_host.interrupt_threads)))
        return NULL;
    return PyObject_CallNoArgs(ws_host.wrap_signal_handlers);
}

static PyObject *call_in_modes(ws_session *session, ws_watch *watch, PyObject *args, PyObject *kwargs)
{
    PyObject *result = ws_push_modes() || ws_observe_if_wanted(session, watch) ? NULL
                       : watch ? ws_watch_function(watch, args, kwargs)
                               : PyObject_Call(session->step->function, args, kwargs);
    ws_enter_capture();
    if (ws_pop_modes()) Py_CLEAR(result);
    return result;
}

static PyObject *call_recording(ws_compiled_function *step, PyObject *args, PyObject *kwargs, int signature,
                                ws_call_costs *costs)
{
    ws_session *session = ws_session_begin(step);
    if (!session) return NULL;
    session->signature = signature;
    step->ran_eagerly = false;
    ws_session *outer = ws_set_recorded(session);
    PyObject *finish = outer ? Py_NewRef(Py_None) : warn_the_process();
    ws_watch *watch = finish ? ws_watch_if_worthwhile(step, signature) : NULL;
    PyObject *result = NULL;
    if (PyErr_Occurred())
        ws_enter_capture();
    else
        result = call_in_modes(session, watch, args, kwargs);
    if (ws_session_end(session, costs)) Py_CLEAR(result);
    ws_leave_capture();
    ws_set_recorded(outer);
    if ((costs->is_watched = watch)) result = ws_learn_from_watch(step, watch, result);
    if (finish && finish != Py_None) {
        ws_exception raised = ws_set_aside();
        if (ws_steal_status(PyObject_CallNoArgs(finish))) Py_CLEAR(result);
        ws_raise_again(raised);
    }
    Py_XDECREF(finish);
    return result;
}

/* Sets `is_typical` false if something other than the policy keeps the call out of a graph. */
static PyObject *call_compiled(ws_compiled_function *step, PyObject *args, PyObject *kwargs, int signature,
                               ws_call_costs *costs, bool *is_typical)
{
    PyObject *obstacle = PyObject_CallOneArg(ws_host.obstacle, (PyObject *)step), *result = NULL;
    bool must_wait = ws_is_another_recording();
    if (obstacle == Py_None && !ws_await_turn())
        Py_SETREF(obstacle, PyObject_CallFunction(ws_host.locate, "s",
                                                  "ran eagerly, since another thread is recording a step"));
    if (!(*is_typical = obstacle == Py_None)) return call_eagerly(step, args, kwargs, obstacle);
    Py_DECREF(obstacle);
    if (must_wait && ws_try_replay(step, args, kwargs, &result, costs)) return result;
    /* That replay may have let yet another thread in. */
    if (ws_is_another_recording()) return call_eagerly(step, args, kwargs, Py_NewRef(Py_None));
    return call_recording(step, args, kwargs, signature, costs);
}

static void note_times(ws_compiled_function *step, const ws_call_costs *costs)
{
    if (costs->builds || costs->is_watched) return;
    step->call_seconds = costs->seconds;
    step->program_seconds = costs->running + costs->interpreting;
}

static PyObject *call_by_policy(ws_compiled_function *step, PyObject *args, PyObject *kwargs,
                                bool tries_replay)
{
    ws_policy *policy = &step->policy;
    /* A GPU's work is not done when a call returns, so its calls cannot be timed. */
    int is_nominal = ws_gpus_in_use ? 1 : ws_steal_bool(PyObject_CallNoArgs(ws_host.must_be_reproducible));
    if (is_nominal < 0) return NULL;
    uint64_t shapes = signature_of(args, 0) + (kwargs ? signature_of(kwargs, 0) : 0);
    int signature = ws_find_signature(policy, shapes << 1, is_nominal);
    bool is_typical = true, must_record = step->fullgraph || step->interpret_only || step->has_listeners;
    bool records = must_record || ws_should_record(policy, signature);
    ws_call_costs costs = {.is_eager = !records};
    double start = ws_seconds();
    PyObject *result = NULL;
    if (!records)
        result = call_eagerly(step, args, kwargs, Py_NewRef(Py_None));
    else if (!tries_replay || !ws_try_replay(step, args, kwargs, &result, &costs))
        result = call_compiled(step, args, kwargs, signature, &costs, &is_typical);
    costs.seconds = ws_seconds() - start;
    costs.is_forced = must_record;
    note_times(step, &costs);
    if (is_typical) ws_note_call(policy, signature, &costs);
    step->latest_signature = signature < 0 ? (ws_signature){0} : policy->signatures.items[signature];
    return result;
}

/* A replay of native code alone is not compared with eager. A few are timed, for `explain`. */
static PyObject *call_by_replay(ws_compiled_function *step, PyObject *args, PyObject *kwargs)
{
    bool is_timed = step->replays < TIMED_REPLAYS || step->replays % TIMED_REPLAYS == 0;
    ws_call_costs costs = {0};
    double start = is_timed ? ws_seconds() : 0;
    PyObject *result = NULL;
    if (!ws_try_replay(step, args, kwargs, &result, is_timed ? &costs : NULL))
        return call_by_policy(step, args, kwargs, false);
    if (is_timed) {
        costs.seconds = ws_seconds() - start;
        note_times(step, &costs);
    }
    step->policy.budget += step->latest_signature.eager / 2; /* what it saved, at a guess */
    return result;
}

static PyObject *step_call(ws_compiled_function *step, PyObject *args, PyObject *kwargs)
{
    if (!step->function)
        return PyErr_Format(PyExc_ReferenceError, "the compiled function has been collected");
    step->calls++;
    if ((step->disabled || ws_paused) && !step->is_dry_run)
        return PyObject_Call(step->function, args, kwargs);
    if (ws_active) return PyObject_Call(step->function, args, kwargs); /* the outer step records it */
    if (kwargs && !PyDict_GET_SIZE(kwargs)) kwargs = NULL;
    if (make_thread_wait(false)) return NULL;
    PyObject *result = step->replayer.has_delegates ? call_by_policy(step, args, kwargs, true)
                                                    : call_by_replay(step, args, kwargs);
    if (ws_is_another_recording() && make_thread_wait(true)) Py_CLEAR(result);
    return result;
}

static PyObject *step_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"function", "fullgraph", "interpret_only", NULL};
    PyObject *function = NULL;
    int fullgraph = 0, interpret_only = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|pp", keywords, &function, &fullgraph, &interpret_only))
        return NULL;
    ws_compiled_function *step = (ws_compiled_function *)type->tp_alloc(type, 0);
    if (!step) return NULL;
    step->function = Py_NewRef(function);
    step->fullgraph = (char)fullgraph;
    step->interpret_only = (char)interpret_only;
    if (!(step->programs = PyList_New(0)) || !(step->side_programs = PyList_New(0))) Py_CLEAR(step);
    return (PyObject *)step;
}

static int step_traverse(ws_compiled_function *step, visitproc visit, void *arg)
{
    Py_VISIT(step->function);
    Py_VISIT(step->observer);
    Py_VISIT(step->replayer.plans);
    Py_VISIT(step->replayer.refusal);
    Py_VISIT(step->breaks);
    Py_VISIT(step->delegated);
    return 0;
}

static int step_clear(ws_compiled_function *step)
{
    Py_CLEAR(step->function);
    Py_CLEAR(step->observer);
    Py_CLEAR(step->replayer.plans);
    Py_CLEAR(step->replayer.refusal);
    Py_CLEAR(step->breaks);
    Py_CLEAR(step->delegated);
    return 0;
}

static void step_dealloc(ws_compiled_function *step)
{
    PyObject_GC_UnTrack(step);
    step_clear(step);
    Py_XDECREF(step->programs);
    Py_XDECREF(step->side_programs);
    ws_policy_free(&step->policy);
    Py_TYPE(step)->tp_free(step);
}

#define MEMBER(name, type) {"_" #name, type, offsetof(ws_compiled_function, name), READONLY, NULL}
static PyMemberDef members[] = {
    {"_disabled", T_BOOL, offsetof(ws_compiled_function, disabled), 0, NULL},
    {"_observer", T_OBJECT, offsetof(ws_compiled_function, observer), 0, NULL},
    {"_calls_to_observe", T_INT, offsetof(ws_compiled_function, calls_to_observe), 0, NULL},
    {"_compiles_at_once", T_BOOL, offsetof(ws_compiled_function, compiles_at_once), 0, NULL},
    {"_rehearses", T_BOOL, offsetof(ws_compiled_function, rehearses), 0, NULL},
    {"_has_listeners", T_BOOL, offsetof(ws_compiled_function, has_listeners), 0, NULL},
    {"_may_replay", T_BOOL, offsetof(ws_compiled_function, replayer.enabled), 0, NULL},
    {"_replay_refusal", T_OBJECT, offsetof(ws_compiled_function, replayer.refusal), READONLY, NULL},
    {"_watches", T_LONGLONG, offsetof(ws_compiled_function, replayer.watches), READONLY, NULL},
    MEMBER(programs, T_OBJECT),
    MEMBER(function, T_OBJECT),
    MEMBER(fullgraph, T_BOOL),
    MEMBER(calls, T_LONGLONG),
    MEMBER(replays, T_LONGLONG),
    MEMBER(compiles, T_LONGLONG),
    MEMBER(graphs, T_INT),
    MEMBER(breaks, T_OBJECT),
    MEMBER(delegated, T_OBJECT),
    MEMBER(ran_eagerly, T_BOOL),
    MEMBER(compile_seconds, T_DOUBLE),
    MEMBER(call_seconds, T_DOUBLE),
    MEMBER(program_seconds, T_DOUBLE),
    {"_eager_seconds", T_DOUBLE, offsetof(ws_compiled_function, latest_signature.eager), READONLY, NULL},
    {"_recorded_seconds", T_DOUBLE, offsetof(ws_compiled_function, latest_signature.recorded), READONLY,
     NULL},
    {"_prefers_eager", T_BOOL, offsetof(ws_compiled_function, latest_signature.prefers_eager), READONLY,
     NULL},
    {"_is_cold", T_BOOL, offsetof(ws_compiled_function, latest_signature.is_cold), READONLY, NULL},
    {"_is_nominal", T_BOOL, offsetof(ws_compiled_function, policy.is_nominal), READONLY, NULL},
    {0},
};

PyTypeObject ws_step_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "wholestep._core.Step",
    .tp_basicsize = sizeof(ws_compiled_function),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = step_new,
    .tp_call = (ternaryfunc)step_call,
    .tp_traverse = (traverseproc)step_traverse,
    .tp_clear = (inquiry)step_clear,
    .tp_dealloc = (destructor)step_dealloc,
    .tp_members = members,
};
