#include "capture/step.h"

#include <structmember.h>

#include "capture/modes.h"
#include "capture/observer.h"

_Thread_local bool ws_paused;

enum { DEEPEST_ARGUMENT = 3, MOST_ITEMS = 32 };

/* Hashes the shapes of the tensors among the arguments, whatever the order of the keywords. */
static uint64_t signature_of(PyObject *object, int depth) /* NOLINT(misc-no-recursion) */
{
    uint64_t hash = 0;
    ws_tensor tensor;
    if (ws_is_tensor(object)) {
        const ws_shape *shape = &tensor.layout.shape;
        if (ws_describe(object, &tensor))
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

/* `reason` is a Break, or NULL if the policy chose this. */
static PyObject *call_eagerly(ws_user_step *step, PyObject *args, PyObject *kwargs, PyObject *reason)
{
    step->graphs = step->interpreted = 0;
    step->rested = (char)!reason;
    Py_CLEAR(step->delegated);
    Py_XSETREF(step->breaks, reason ? Py_BuildValue("[O]", reason) : NULL);
    return reason && !step->breaks ? NULL : PyObject_Call(step->function, args, kwargs);
}

static PyObject *call_recording(ws_user_step *step, PyObject *args, PyObject *kwargs, int habit)
{
    ws_watch *watch = ws_watch_if_worthwhile(step, habit);
    ws_session *session = PyErr_Occurred() ? NULL : ws_session_begin(step);
    if (!session) return watch ? ws_learn_from_watch(step, watch, NULL) : NULL;
    session->habit = habit;
    step->rested = false;
    PyObject *result = ws_push_modes() || ws_observe_if_wanted(session, watch) ? NULL
                       : watch ? ws_watch_function(watch, args, kwargs)
                               : PyObject_Call(step->function, args, kwargs);
    if (ws_pop_modes()) Py_CLEAR(result);
    if (ws_session_end(session)) Py_CLEAR(result);
    return watch ? ws_learn_from_watch(step, watch, result) : result;
}

static PyObject *call_by_policy(ws_user_step *step, PyObject *args, PyObject *kwargs)
{
    uint64_t signature = signature_of(args, 0) + (kwargs ? signature_of(kwargs, 0) : 0);
    int habit = ws_find_habit(&step->policy, signature << 1);
    bool records = step->fullgraph || step->interpret_only || step->has_listeners ||
                   ws_should_record(&step->policy, habit);
    double start = ws_seconds();
    PyObject *result =
        records ? call_recording(step, args, kwargs, habit) : call_eagerly(step, args, kwargs, NULL);
    ws_note_call(&step->policy, habit,
                 !records            ? WS_RAN_EAGERLY
                 : step->interpreted ? WS_RAN_INTERPRETED
                                     : WS_RAN_COMPILED,
                 ws_seconds() - start);
    return result;
}

static PyObject *step_call(ws_user_step *step, PyObject *args, PyObject *kwargs)
{
    if (!step->function)
        return PyErr_Format(PyExc_ReferenceError, "the compiled function has been collected");
    step->calls++;
    if ((step->disabled || ws_paused) && !step->rehearses) return PyObject_Call(step->function, args, kwargs);
    if (ws_active) return PyObject_Call(step->function, args, kwargs); /* the outer step records it */
    if (kwargs && !PyDict_GET_SIZE(kwargs)) kwargs = NULL;
    PyObject *result = NULL;
    if (ws_try_replay(step, args, kwargs, &result)) return result;
    PyObject *obstacle = PyObject_CallOneArg(ws_host.obstacle, (PyObject *)step);
    if (!obstacle) return NULL;
    result =
        obstacle == Py_None ? call_by_policy(step, args, kwargs) : call_eagerly(step, args, kwargs, obstacle);
    Py_DECREF(obstacle);
    return result;
}

static PyObject *step_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"function", "fullgraph", "interpret_only", NULL};
    PyObject *function = NULL;
    int fullgraph = 0, interpret_only = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|pp", keywords, &function, &fullgraph, &interpret_only))
        return NULL;
    ws_user_step *step = (ws_user_step *)type->tp_alloc(type, 0);
    if (!step) return NULL;
    step->function = Py_NewRef(function);
    step->fullgraph = (char)fullgraph;
    step->interpret_only = (char)interpret_only;
    if (!(step->programs = PyList_New(0))) Py_CLEAR(step);
    return (PyObject *)step;
}

static int step_traverse(ws_user_step *step, visitproc visit, void *arg)
{
    Py_VISIT(step->function);
    Py_VISIT(step->observer);
    Py_VISIT(step->replayer.plans);
    Py_VISIT(step->replayer.refusal);
    Py_VISIT(step->breaks);
    Py_VISIT(step->delegated);
    return 0;
}

static int step_clear(ws_user_step *step)
{
    Py_CLEAR(step->function);
    Py_CLEAR(step->observer);
    Py_CLEAR(step->replayer.plans);
    Py_CLEAR(step->replayer.refusal);
    Py_CLEAR(step->breaks);
    Py_CLEAR(step->delegated);
    return 0;
}

static void step_dealloc(ws_user_step *step)
{
    PyObject_GC_UnTrack(step);
    step_clear(step);
    Py_XDECREF(step->programs);
    ws_policy_free(&step->policy);
    Py_TYPE(step)->tp_free(step);
}

#define MEMBER(name, type) {"_" #name, type, offsetof(ws_user_step, name), READONLY, NULL}
static PyMemberDef members[] = {
    {"_disabled", T_BOOL, offsetof(ws_user_step, disabled), 0, NULL},
    {"_observer", T_OBJECT, offsetof(ws_user_step, observer), 0, NULL},
    {"_curiosity", T_INT, offsetof(ws_user_step, curiosity), 0, NULL},
    {"_impatient", T_BOOL, offsetof(ws_user_step, impatient), 0, NULL},
    {"_rehearses", T_BOOL, offsetof(ws_user_step, rehearses), 0, NULL},
    {"_has_listeners", T_BOOL, offsetof(ws_user_step, has_listeners), 0, NULL},
    {"_may_replay", T_BOOL, offsetof(ws_user_step, replayer.enabled), 0, NULL},
    {"_replay_refusal", T_OBJECT, offsetof(ws_user_step, replayer.refusal), READONLY, NULL},
    {"_watches", T_LONGLONG, offsetof(ws_user_step, replayer.watches), READONLY, NULL},
    MEMBER(programs, T_OBJECT),
    MEMBER(function, T_OBJECT),
    MEMBER(fullgraph, T_BOOL),
    MEMBER(calls, T_LONGLONG),
    MEMBER(replays, T_LONGLONG),
    MEMBER(compiles, T_LONGLONG),
    MEMBER(graphs, T_INT),
    MEMBER(breaks, T_OBJECT),
    MEMBER(delegated, T_OBJECT),
    MEMBER(rested, T_BOOL),
    {0},
};

PyTypeObject ws_step_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "wholestep._core.Step",
    .tp_basicsize = sizeof(ws_user_step),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = step_new,
    .tp_call = (ternaryfunc)step_call,
    .tp_traverse = (traverseproc)step_traverse,
    .tp_clear = (inquiry)step_clear,
    .tp_dealloc = (destructor)step_dealloc,
    .tp_members = members,
};
