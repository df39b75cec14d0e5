#include "replay/replay.h"

#include "capture/session/recorder.h"
#include "replay/plan/history.h"
#include "replay/watch/listener.h"
#include "replay/watch/watch.h"

/* In replays, each of which earns one. */
enum { WATCH_COST = 256, REFUSAL_COST = 4 * WATCH_COST, ALLOWANCE = 24 * WATCH_COST };
enum { MOST_PLANS = 12, SUSPICIOUS_PLANS = 3 };
enum { FIRST_TRIAL = 256 }; /* by which a counter has outgrown Python's small integers */

static bool may_skip_python(const ws_compiled_function *step)
{
    return step->replayer.enabled && !step->has_listeners && !step->interpret_only && !step->is_dry_run &&
           !ws_watching &&
           PyDict_GetItem(ws_host.profiler_globals, ws_names._is_profiler_enabled) != Py_True &&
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

static void note_replay(ws_compiled_function *step, ws_plan *plan, ws_call_costs *costs)
{
    if (costs) {
        costs->graphs = 1;
        costs->delegates = (int)plan->delegates.count;
        costs->operators = ws_count(&plan->compiled->graph);
    }
    ws_replayer *replayer = &step->replayer;
    PyObject **plans = PySequence_Fast_ITEMS(replayer->plans);
    for (Py_ssize_t i = 1; i < PyList_GET_SIZE(replayer->plans); i++) {
        if (plans[i] != (PyObject *)plan) continue;
        memmove((void *)(plans + 1), (void *)plans, (size_t)i * sizeof *plans);
        plans[0] = (PyObject *)plan;
    }
    plan->last_call = step->calls;
    replayer->has_delegates |= plan->delegated != NULL;
    replayer->spent -= replayer->spent > 0;
    Py_CLEAR(replayer->refusal);
    step->replays++;
    step->graphs = 1;
    step->interpreted = 0;
    step->ran_eagerly = false;
    Py_CLEAR(step->breaks);
    Py_XSETREF(step->delegated, Py_XNewRef(plan->delegated));
}

int ws_try_replay(ws_compiled_function *step, PyObject *args, PyObject *kwargs, PyObject **result,
                  ws_call_costs *costs)
{
    PyObject *plans = step->replayer.plans, *roots[] = {step->function, args, kwargs};
    if (!plans || !PyList_GET_SIZE(plans) || !may_skip_python(step)) return 0;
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
        if (status > 0 && (status = ws_run_plan(plan, result, costs ? &costs->running : NULL)) > 0)
            note_replay(step, plan, costs);
        ws_clear_registers(plan);
        plan->busy = false;
        Py_DECREF(plan);
    }
    return status;
}

ws_watch *ws_watch_if_worthwhile(ws_compiled_function *step, int signature)
{
    ws_replayer *replayer = &step->replayer;
    bool is_affordable = replayer->spent < ALLOWANCE;
    if (signature < 0 || !step->policy.signatures.items[signature].is_compiled ||
        (!is_affordable && step->calls < replayer->next_trial) || !may_skip_python(step))
        return NULL;
    replayer->next_trial = 2 * step->calls + FIRST_TRIAL;
    replayer->spent = (is_affordable ? replayer->spent : ALLOWANCE) + WATCH_COST;
    replayer->watches++;
    return ws_watch_begin(step);
}

/* Says what the latest plan found changed, by the nearest name on the way to it. */
static PyObject *describe_failure(ws_compiled_function *step, const ws_plan *plan)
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
    return PyObject_CallFunction(ws_host.locate_refusal, "ONO", step, reason, place);
}

static int add_plan(ws_compiled_function *step, ws_plan *plan)
{
    ws_replayer *replayer = &step->replayer;
    if (!replayer->plans && !(replayer->plans = PyList_New(0))) return -1;
    Py_CLEAR(replayer->refusal);
    bool is_spent = replayer->spent >= ALLOWANCE;
    if (PyList_GET_SIZE(replayer->plans) >= (is_spent ? 1 : SUSPICIOUS_PLANS) &&
        (is_spent || !step->replays)) {
        replayer->refusal = describe_failure(step, (ws_plan *)PyList_GET_ITEM(replayer->plans, 0));
        if (!replayer->refusal) return -1;
        /* Guards that never hold are not worth checking. */
        for (Py_ssize_t i = PyList_GET_SIZE(replayer->plans); is_spent && i--;)
            if (i < PyList_GET_SIZE(replayer->plans) &&
                !((ws_plan *)PyList_GET_ITEM(replayer->plans, i))->last_call &&
                PyList_SetSlice(replayer->plans, i, i + 1, NULL))
                return -1;
    }
    return PyList_Insert(replayer->plans, 0, (PyObject *)plan)
               ? -1
               : PyList_SetSlice(replayer->plans, MOST_PLANS, PY_SSIZE_T_MAX, NULL);
}

PyObject *ws_learn_from_watch(ws_compiled_function *step, ws_watch *watch, PyObject *result)
{
    PyObject *refusal = NULL;
    ws_plan *plan = ws_watch_end(watch, result, &refusal);
    if (refusal) {
        Py_XSETREF(step->replayer.refusal, refusal);
        step->replayer.spent += REFUSAL_COST - WATCH_COST;
    }
    if (PyErr_Occurred() || (plan && add_plan(step, plan))) Py_CLEAR(result);
    Py_XDECREF(plan);
    return result;
}

static PyMethodDef functions[] = {
    {"recycle", (PyCFunction)(void (*)(void))ws_recycle, METH_FASTCALL, NULL},
    {"retape", (PyCFunction)(void (*)(void))ws_retape, METH_FASTCALL, NULL},
    {"describe_entry", ws_describe_entry, METH_O, NULL},
    {"skip_check", ws_skip_check, METH_O, NULL},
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
