#include "replay/replay.h"

#include "capture/flush/waiting.h"
#include "capture/session/recorder.h"
#include "replay/plan/history.h"
#include "replay/plan/pasting.h"
#include "replay/plan/sizes.h"

/* In replays, each of which earns one. */
enum { WATCH_COST = 256, REFUSAL_COST = 4 * WATCH_COST, ALLOWANCE = 24 * WATCH_COST };
enum { MOST_PLANS = 12, SUSPICIOUS_PLANS = 3 };
/* Watches whose sizes were new: sizes are followed from this many, and may then take that many to be fitted.
 */
enum { RESIZINGS_TO_FOLLOW = 2, WATCHES_TO_FIT = 10, MOST_WIDENINGS = 10 };
enum { FIRST_TRIAL = 256, MOST_WAITS = 8 };

bool ws_may_skip_python(void)
{
    return !ws_watching &&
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

static void note_replay(ws_replayer *replayer, ws_plan *plan)
{
    PyObject **plans = PySequence_Fast_ITEMS(replayer->plans);
    for (Py_ssize_t i = 1; i < PyList_GET_SIZE(replayer->plans); i++) {
        if (plans[i] != (PyObject *)plan) continue;
        memmove((void *)(plans + 1), (void *)plans, (size_t)i * sizeof *plans);
        plans[0] = (PyObject *)plan;
    }
    plan->has_served = true;
    replayer->has_delegates |= plan->delegated != NULL;
    ws_earn(&replayer->spent, plan->operators);
    replayer->replays++;
    replayer->fruitless = replayer->widenings = 0;
    Py_CLEAR(replayer->refusal);
}

/* How to carry out a plan whose guards hold. */
typedef struct {
    ws_session *session; /* of a region; or NULL, and the rest */
    PyObject *programs;
    bool is_timed;
    ws_call_report *report;
} attempt;

/* A step is watched before its graph is compiled, and recorded until then. */
static bool has_code(ws_replayer *replayer, ws_plan *plan, PyObject *programs)
{
    if (plan->executable && !plan->executable->family.is_fitted && !ws_is_sized(plan)) return true;
    ws_executable *found = ws_find_executable(programs, &plan->body->graph, plan->symbols);
    bool is_ready =
        found && found->code && found->is_trusted && ws_wish_of(found, plan->symbols) == WS_CONTENT;
    Py_XSETREF(plan->executable, is_ready ? (ws_executable *)Py_NewRef(found) : NULL);
    replayer->awaits_code |= !plan->executable && plan->waits++ < MOST_WAITS;
    return plan->executable;
}

static int run_step(ws_replayer *replayer, ws_plan *plan, const attempt *how, PyObject **result)
{
    if (!has_code(replayer, plan, how->programs)) return WS_NEEDS_ANOTHER_PLAN;
    int is_clear = ws_is_another_recording() ? is_clear_of_recorder(plan) : 1;
    if (is_clear <= 0) return is_clear < 0 ? -1 : WS_NEEDS_PYTHON;
    ws_call_report *report = how->report;
    int status = ws_run_plan(plan, result, how->is_timed ? &report->costs.running : NULL);
    if (status != WS_REPLAYED) return status;
    report->costs.graphs = 1;
    report->costs.delegates = (int)plan->delegates.count;
    report->costs.operators = ws_count(&plan->body->graph);
    report->delegated = Py_XNewRef(plan->delegated);
    return status;
}

static int try_plans(ws_replayer *replayer, PyObject *const *roots, const attempt *how, PyObject **result)
{
    PyObject *plans = replayer->plans;
    int status = WS_NEEDS_ANOTHER_PLAN;
    for (Py_ssize_t i = 0; plans && status == WS_NEEDS_ANOTHER_PLAN && i < PyList_GET_SIZE(plans); i++) {
        ws_plan *plan = (ws_plan *)PyList_GET_ITEM(plans, i);
        if (plan->busy) continue;
        Py_INCREF(plan);
        plan->busy = true;
        int holds = ws_check_guards(plan, roots);
        if (holds > 0) {
            plan->failed_guard = WS_NONE;
            status = how->session ? ws_paste_plan(plan, how->session, result)
                                  : run_step(replayer, plan, how, result);
        }
        if (holds < 0) status = -1;
        if (status == WS_REPLAYED) note_replay(replayer, plan);
        ws_clear_registers(plan);
        plan->busy = false;
        Py_DECREF(plan);
    }
    return status < 0 ? -1 : status == WS_REPLAYED;
}

int ws_replay_step(ws_replayer *replayer, PyObject *programs, PyObject *const *roots, bool is_timed,
                   PyObject **result, ws_call_report *report)
{
    replayer->awaits_code = false;
    if (!replayer->plans || !PyList_GET_SIZE(replayer->plans) || !ws_may_skip_python()) return 0;
    return try_plans(replayer, roots, &(attempt){NULL, programs, is_timed, report}, result);
}

int ws_replay_region(ws_replayer *replayer, ws_session *session, PyObject *const *roots, PyObject **result)
{
    return try_plans(replayer, roots, &(attempt){.session = session}, result);
}

bool ws_is_worth_watching(const ws_replayer *replayer, long long call)
{
    return !replayer->awaits_code && (replayer->spent < ALLOWANCE || call >= replayer->next_trial);
}

void ws_spend_allowance(ws_replayer *replayer)
{
    if (replayer->spent < ALLOWANCE + WATCH_COST) replayer->spent = ALLOWANCE + WATCH_COST;
}

bool ws_is_fitting(const ws_replayer *replayer)
{
    return replayer->sized_watches && replayer->sized_watches < WATCHES_TO_FIT && !replayer->is_sized &&
           !replayer->refusal;
}

ws_watch *ws_begin_watching(ws_replayer *replayer, ws_session *session, PyObject *function, long long call,
                            bool is_region)
{
    if (!replayer->counters && !(replayer->counters = PySet_New(NULL))) return NULL;
    const ws_plan *latest = replayer->plans && PyList_GET_SIZE(replayer->plans)
                                ? (ws_plan *)PyList_GET_ITEM(replayer->plans, 0)
                                : NULL;
    const ws_guard *failed =
        latest && latest->failed_guard != WS_NONE ? &latest->guards.items[latest->failed_guard] : NULL;
    if (failed && ws_note_counter(replayer->counters, failed)) return NULL;
    replayer->resizings += failed && (failed->check == WS_IS_TENSOR ||
                                      (failed->expected && PyLong_CheckExact(failed->expected)));
    if (failed && ws_is_sized(latest) && failed->check != WS_IS_TENSOR && failed->check != WS_IS_IN_DOMAIN) {
        replayer->is_sized = false; /* something else has changed, so fitting begins again */
        replayer->sized_watches = 0;
    }
    bool follows_sizes = session->sizes_vary || replayer->resizings >= RESIZINGS_TO_FOLLOW;
    replayer->sized_watches += follows_sizes;
    replayer->next_trial = 2 * call + FIRST_TRIAL;
    replayer->spent = (replayer->spent < ALLOWANCE ? replayer->spent : ALLOWANCE) + WATCH_COST;
    replayer->watches++;
    replayer->fruitless += !ws_is_fitting(replayer);
    return ws_watch_begin(session, function, replayer->counters, is_region, follows_sizes);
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
    int is_served = ws_generalise(replayer->plans, plan);
    if (is_served || ws_is_sized(plan)) {
        replayer->is_sized = true;
        replayer->fruitless = 0;
    }
    /* Sizes that only grow are never between two that it has seen. */
    if (is_served && ++replayer->widenings >= MOST_WIDENINGS) ws_spend_allowance(replayer);
    if (is_served) return is_served < 0 ? -1 : 0;
    bool is_spent = replayer->spent >= ALLOWANCE;
    if (!ws_is_sized(plan) && !ws_is_fitting(replayer) &&
        PyList_GET_SIZE(replayer->plans) >= (is_spent ? 1 : SUSPICIOUS_PLANS) &&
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

PyObject *ws_learn_from_watch(ws_replayer *replayer, ws_watch *watch, PyObject *result)
{
    PyObject *function = watch->function, *refusal = NULL;
    ws_plan *plan = ws_watch_end(watch, result, &refusal);
    if (refusal) {
        Py_XSETREF(replayer->refusal, refusal);
        replayer->spent += REFUSAL_COST - WATCH_COST;
    }
    if (PyErr_Occurred() || (plan && add_plan(replayer, function, plan))) Py_CLEAR(result);
    Py_XDECREF(plan);
    return result;
}

int ws_traverse_replayer(const ws_replayer *replayer, visitproc visit, void *arg)
{
    Py_VISIT(replayer->plans);
    Py_VISIT(replayer->refusal);
    return 0;
}

void ws_clear_replayer(ws_replayer *replayer)
{
    Py_CLEAR(replayer->plans);
    Py_CLEAR(replayer->refusal);
    Py_CLEAR(replayer->counters);
}

static PyObject *is_watching(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(ws_watching != NULL);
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
    {"loop_counts", ws_loop_counts, METH_O, NULL},
    {"describe_entry", ws_describe_entry, METH_O, NULL},
    {"find_entry", ws_find_entry, METH_VARARGS, NULL},
    {"describe_sources", ws_describe_sources, METH_O, NULL},
    {"fuse", ws_fuse_entries, METH_VARARGS, NULL},
    {"follow_callbacks", (PyCFunction)(void (*)(void))ws_follow_callbacks, METH_FASTCALL | METH_KEYWORDS,
     NULL},
    {"is_watching", is_watching, METH_NOARGS, NULL},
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
                   PyModule_AddFunctions(module, ws_pasting_functions) ||
                   PyModule_AddIntConstant(module, "KNOWS_PYTHON", WS_KNOWS_PYTHON) ||
                   PyModule_AddStringConstant(module, "KINDS", WS_KINDS(NAME)) ||
                   PyModule_AddStringConstant(module, "ACTIONS", WS_ACTIONS(NAME)) ||
                   PyModule_AddStringConstant(module, "CHECKS", WS_CHECKS(NAME))
               ? -1
               : 0;
}
