/* Runs a plan whose guards hold: its program, and the effects around it. */
#include "capture/session/fallible.h"
#include "capture/torch/interrupts.h"
#include "replay/plan/plan.h"

static PyObject *pack(PyObject *const *items, int count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
    return tuple;
}

int ws_apply_effects(ws_plan *plan, ws_stage stage)
{
    for (size_t i = 0; i < plan->effects[stage].count; i++) {
        const ws_effect *effect = &plan->effects[stage].items[i];
        for (int k = 0; k < effect->count; k++)
            plan->arguments[k] = plan->registers[plan->operands.items[effect->first + k]];
        PyObject *made = effect->function ? PyObject_Vectorcall(effect->function, plan->arguments,
                                                                (size_t)effect->count, NULL)
                                          : pack(plan->arguments, effect->count);
        if (!(plan->registers[effect->target] = made)) return -1;
        if (effect->locates && !ws_has_layout(made, NULL, &plan->pointers[effect->target])) {
            PyErr_SetString(PyExc_RuntimeError, "wholestep cannot allocate a tensor under the active mode");
            return -1;
        }
    }
    return 0;
}

static double as_double(PyObject *number)
{
    if (PyFloat_Check(number)) return PyFloat_AS_DOUBLE(number);
    int overflow = 0;
    long integer = PyLong_AsLongAndOverflow(number, &overflow);
    return overflow ? NAN : (double)integer;
}

/* Capture learns a call anew for a number so large that eager may refuse it. */
bool ws_bind_scalars(ws_plan *plan)
{
    for (size_t i = 0; i < plan->variables.count; i++) {
        const ws_scalar_source *variable = &plan->variables.items[i];
        double number = as_double(plan->registers[variable->source]);
        if (!ws_is_within(number, variable->largest)) return false;
        if (plan->has_fixed_scalars && number != plan->scalars.items[variable->slot]) return false;
        plan->scalars.items[variable->slot] = number;
    }
    return true;
}

static void bind_buffers(ws_plan *plan)
{
    for (size_t i = 0; i < plan->slots.count; i++) {
        const ws_address *address = &plan->slots.items[i].address;
        char *start = plan->pointers[address->tensor];
        plan->buffers[i] = start ? start + address->offset : NULL;
    }
}

/* Old gradients are overwritten only by a program that cannot fail, all of whose checks can be made first. */
static bool checks_hold(const ws_plan *plan)
{
    const ws_graph *graph = &plan->body->graph;
    for (size_t i = 0; i < plan->checks.count; i++) {
        ws_id check = plan->checks.items[i], source = ws_checked_source(graph, check);
        if (ws_op_of(graph, source) == WS_INPUT &&
            !ws_holds_for_all(graph, source, plan->buffers[ws_attrs(graph, source)[0]],
                              ws_attrs(graph, check)))
            return false;
    }
    return true;
}

static int run(ws_plan *plan, PyObject **result, double *seconds)
{
    if (ws_apply_effects(plan, WS_PREPARE)) return -1;
    bind_buffers(plan);
    WS_EACH (assumption, plan->assumptions) {
        int holds = ws_assumption_holds(plan, assumption);
        if (holds <= 0) return holds < 0 || ws_apply_effects(plan, WS_UNDO) ? -1 : WS_NEEDS_ANOTHER_PLAN;
    }
    if (plan->effects[WS_RECYCLE].count) {
        if (!checks_hold(plan)) return ws_apply_effects(plan, WS_UNDO);
        if (ws_apply_effects(plan, WS_RECYCLE)) return -1;
        bind_buffers(plan);
    }
    ws_status outcome = WS_OK;
    double start = seconds ? ws_seconds() : 0;
    if (ws_run_executable(plan->executable, plan->buffers, plan->scalars.items, plan->symbols,
                          plan->delegates.items, &outcome))
        return -1;
    if (seconds) *seconds = ws_seconds() - start;
    if (outcome != WS_OK) return outcome == WS_NODE_FAILED ? ws_apply_effects(plan, WS_UNDO) : ws_no_memory();
    if (ws_apply_effects(plan, WS_FINISH)) return -1;
    *result = Py_NewRef(plan->registers[plan->result]);
    return WS_REPLAYED;
}

int ws_run_plan(ws_plan *plan, PyObject **result, double *seconds)
{
    if (!ws_bind_scalars(plan)) return WS_NEEDS_PYTHON;
    if (!plan->runs_python) return run(plan, result, seconds);
    ws_exception signalled = ws_defer_interrupts();
    int status = signalled.type ? -1 : run(plan, result, seconds);
    ws_allow_interrupts();
    ws_raise_again(signalled);
    return status;
}

void ws_clear_registers(ws_plan *plan)
{
    for (size_t i = 0; i < plan->kept.count; i++)
        Py_CLEAR(plan->registers[plan->kept.items[i]]);
}

PyObject *ws_recycle(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 5)
        return PyErr_Format(PyExc_TypeError, "expected (leaf, old_gradient, shape, strides, dtype)");
    if (PyObject_SetAttr(args[0], ws_names.grad, Py_None)) return NULL;
    /* The one reference is its register's. */
    ws_tensor leaf, old;
    bool fits = Py_REFCNT(args[1]) == 1 && ws_describe(args[0], &leaf) && ws_describe(args[1], &old) &&
                ws_is_dense(&old.layout);
    if (fits) {
        leaf.layout.data = old.layout.data;
        fits = ws_same_layout(&leaf.layout, &old.layout);
    }
    int is_ours = fits ? ws_steal_bool(PyObject_CallOneArg(ws_py_storages.is_unshared, args[1])) : 0;
    if (is_ours) return is_ours < 0 ? NULL : Py_NewRef(args[1]);
    return PyObject_Vectorcall(ws_py_torch.empty_on_cpu, args + 2, 3, NULL);
}
