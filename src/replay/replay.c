#include "replay/replay.h"

#include "capture/flush/waiting.h"
#include "capture/session/recorder.h"
#include "replay/plan/history.h"

/* In replays, each of which earns one. */
enum { WATCH_COST = 256, REFUSAL_COST = 4 * WATCH_COST, ALLOWANCE = 24 * WATCH_COST };
enum { MOST_PLANS = 12, SUSPICIOUS_PLANS = 3 };
enum { FIRST_TRIAL = 256 }; /* by which a counter has outgrown Python's small integers */

static bool may_skip_python(const ws_replayer *replayer)
{
    return replayer->enabled && !ws_watching &&
           PyDict_GetItem(ws_py_torch.profiler_globals, ws_names._is_profiler_enabled) != Py_True &&
           ws_can_trace();
}

/* Whether the plan's tensors are no part of the graph that another thread is recording. */
static int is_clear_of_recorder(const ws_plan *plan)
{
    int awaited = 0;
    for (size_t i = 0; !awaited && i < plan->guards.count; i++)
        if (plan->guards.items[i].check == WS_IS_TENSOR) awaited = ws_is_awaited(plan->registers[i]);
    return awaited < 0 ? -1 : !awaited;
}

static void note_replay(ws_replayer *replayer, ws_plan *plan, ws_call_report *report)
{
    PyObject **plans = PySequence_Fast_ITEMS(replayer->plans);
    for (Py_ssize_t i = 1; i < PyList_GET_SIZE(replayer->plans); i++) {
        if (plans[i] != (PyObject *)plan) continue;
        memmove((void *)(plans + 1), (void *)plans, (size_t)i * sizeof *plans);
        plans[0] = (PyObject *)plan;
    }
    plan->has_served = true;
    replayer->has_delegates |= plan->delegated != NULL;
    replayer->spent -= replayer->spent > 0;
    replayer->replays++;
    Py_CLEAR(replayer->refusal);
    report->costs.graphs = 1;
    report->costs.delegates = (int)plan->delegates.count;
    report->costs.operators = ws_count(&plan->executable->graph);
    report->delegated = Py_XNewRef(plan->delegated);
}

int ws_try_replay(ws_replayer *replayer, PyObject *const *roots, bool is_timed, PyObject **result,
                  ws_call_report *report)
{
    PyObject *plans = replayer->plans;
    if (!plans || !PyList_GET_SIZE(plans) || !may_skip_python(replayer)) return 0;
    int status = 0;
    bool matched = false;
    for (Py_ssize_t i = 0; !matched && !status && i < PyList_GET_SIZE(plans); i++) {
        ws_plan *plan = (ws_plan *)PyList_GET_ITEM(plans, i);
        if (plan->busy) continue;
        Py_INCREF(plan);
        plan->busy = true;
        status = ws_check_guards(plan, roots);
        matched = status > 0;
        if (matched && ws_is_another_recording()) status = is_clear_of_recorder(plan);
        if (status > 0 && (status = ws_run_plan(plan, result, is_timed ? &report->costs.running : NULL)) > 0)
            note_replay(replayer, plan, report);
        ws_clear_registers(plan);
        plan->busy = false;
        Py_DECREF(plan);
    }
    return status;
}

ws_watch *ws_watch_if_worthwhile(ws_replayer *replayer, ws_session *session, PyObject *function,
                                 long long call)
{
    bool is_affordable = replayer->spent < ALLOWANCE;
    if ((!is_affordable && call < replayer->next_trial) || !may_skip_python(replayer)) return NULL;
    replayer->next_trial = 2 * call + FIRST_TRIAL;
    replayer->spent = (is_affordable ? replayer->spent : ALLOWANCE) + WATCH_COST;
    replayer->watches++;
    return ws_watch_begin(session, function);
}

/* Says what the latest plan found changed, by the nearest name on the way to it. */
static PyObject *describe_failure(PyObject *function, const ws_plan *plan)
{
    PyObject *name = NULL;
    for (int at = plan->failed_guard; !name && at != WS_NONE;) {
        const ws_guard *guard = &plan->guards.items[at];
        if (guard->key && PyUnicode_Check(guard->key)) name = guard->key;
        at = guard->fetch >= WS_FETCH_AGAIN ? guard->from : WS_NONE;
    }
    PyObject *place =
        plan->failed_guard == WS_NONE ? Py_None : PyList_GET_ITEM(plan->places, plan->failed_guard);
    PyObject *reason =
        name ? PyUnicode_FromFormat("what the step reads through %R keeps changing", name)
             : PyUnicode_FromString("the step's arguments, or what else it reads, keep changing");
    return PyObject_CallFunction(ws_py_replay.locate_refusal, "ONO", function, reason, place);
}

static int add_plan(ws_replayer *replayer, PyObject *function, ws_plan *plan)
{
    if (!replayer->plans && !(replayer->plans = PyList_New(0))) return -1;
    Py_CLEAR(replayer->refusal);
    bool is_spent = replayer->spent >= ALLOWANCE;
    if (PyList_GET_SIZE(replayer->plans) >= (is_spent ? 1 : SUSPICIOUS_PLANS) &&
        (is_spent || !replayer->replays)) {
        replayer->refusal = describe_failure(function, (ws_plan *)PyList_GET_ITEM(replayer->plans, 0));
        if (!replayer->refusal) return -1;
        /* Guards that never hold are not worth checking. */
        for (Py_ssize_t i = PyList_GET_SIZE(replayer->plans); is_spent && i--;)
            if (i < PyList_GET_SIZE(replayer->plans) &&
                !((ws_plan *)PyList_GET_ITEM(replayer->plans, i))->has_served &&
                PyList_SetSlice(replayer->plans, i, i + 1, NULL))
                return -1;
    }
    return PyList_Insert(replayer->plans, 0, (PyObject *)plan)
               ? -1
               : PyList_SetSlice(replayer->plans, MOST_PLANS, PY_SSIZE_T_MAX, NULL);
}

PyObject *ws_learn_from_watch(ws_replayer *replayer, ws_watch *watch, PyObject *result,
                              const ws_call_report *report)
{
    PyObject *function = watch->function, *refusal = NULL;
    ws_plan *plan = ws_watch_end(watch, result, report, &refusal);
    if (refusal) {
        Py_XSETREF(replayer->refusal, refusal);
        replayer->spent += REFUSAL_COST - WATCH_COST;
    }
    if (PyErr_Occurred() || (plan && add_plan(replayer, function, plan))) Py_CLEAR(result);
    Py_XDECREF(plan);
    return result;
}

/* forbid_replay(reason): the call does something that a replay would leave out. With None, later calls will
 * not. */
static PyObject *forbid_replay(PyObject *Py_UNUSED(module), PyObject *reason)
{
    if (ws_watching && reason == Py_None) ws_abandon(ws_watching);
    if (ws_watching && reason != Py_None) ws_refuse(ws_watching, "%S", reason);
    Py_RETURN_NONE;
}

WS_DEFINE_TABLE(replay, WS_REPLAY_TABLE)

static PyMethodDef functions[] = {
    {"recycle", (PyCFunction)(void (*)(void))ws_recycle, METH_FASTCALL, NULL},
    {"retape", (PyCFunction)(void (*)(void))ws_retape, METH_FASTCALL, NULL},
    {"describe_entry", ws_describe_entry, METH_O, NULL},
    {"forbid_replay", forbid_replay, METH_O, NULL},
    WS_BINDER(replay),
#ifdef WS_TEST_HOOKS
    {"skip_check", ws_skip_check, METH_O, NULL},
#endif
    {0},
};

int ws_add_replay(PyObject *module)
{
#define NAME(name) #name " "
    return PyType_Ready(&ws_plan_type) || PyModule_AddFunctions(module, functions) ||
                   PyModule_AddStringConstant(module, "KINDS", WS_KINDS(NAME)) ||
                   PyModule_AddStringConstant(module, "ACTIONS", WS_ACTIONS(NAME)) ||
                   PyModule_AddStringConstant(module, "CHECKS", WS_CHECKS(NAME))
               ? -1
               : 0;
}
