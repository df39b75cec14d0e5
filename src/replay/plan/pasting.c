/* Replays a region: its graph joins the session's, and no program runs. */
#include "replay/plan/pasting.h"

#include "capture/flush/breaks.h"
#include "capture/flush/flush.h"
#include "capture/flush/precheck.h"
#include "capture/record/record.h"
#include "capture/session/aside.h"
#include "capture/session/fallible.h"
#include "capture/tape/fused.h"
#include "capture/torch/interrupts.h"
#include "replay/plan/plan.h"

/* The session's id for each node of the region in hand. Only one thread records, and regions do not nest. */
static WS_ARRAY(ws_id) pasted;

static ws_tensor tensor_in(const ws_plan *plan, const ws_binding *slot)
{
    ws_tensor tensor = {plan->registers[slot->address.tensor], slot->layout};
    char *start = plan->pointers[slot->address.tensor];
    tensor.layout.data = start ? start + slot->address.offset : NULL;
    return tensor;
}

/* Sets the buffer of an INPUT. `copy` is set too if its values had to be computed. 0 if that takes a flush.
 */
static int bind_input(ws_plan *plan, ws_session *session, ws_id input, void **copy)
{
    const int64_t *attrs = ws_attrs(&plan->body->graph, input);
    const ws_binding *slot = &plan->slots.items[attrs[0]];
    ws_tensor tensor = tensor_in(plan, slot);
    int state = ws_state_of(session, &tensor);
    plan->buffers[attrs[0]] = tensor.layout.data;
    if (state < WS_PENDING && !slot->is_rearranged) return state < 0 ? -1 : 1;
    ws_tensor_desc read = tensor.layout;
    memcpy(read.strides, attrs + 1, (size_t)read.shape.rank * sizeof *attrs);
    if (state < 0 || !(plan->buffers[attrs[0]] = *copy = ws_allocate(ws_span(&read), 1))) return -1;
    return ws_compute_tensor(session, &tensor, *copy, read.strides);
}

static int assumption_holds(ws_plan *plan, ws_session *session, const ws_assumption *assumption)
{
    ws_cone cone = {.count = 0};
    (void)ws_extend_cone(&cone, &plan->body->graph, assumption->node);
    void *copies[WS_LARGEST_CONE];
    int holds = 1, count = 0;
    for (int i = 0; holds > 0 && i < cone.count; i++) {
        if (ws_op_of(&plan->body->graph, cone.ids[i]) != WS_INPUT) continue;
        copies[count] = NULL;
        holds = bind_input(plan, session, cone.ids[i], &copies[count++]);
    }
    if (holds > 0) holds = ws_assumption_holds(plan, assumption);
    while (count)
        PyMem_Free(copies[--count]);
    return holds;
}

static bool is_input(const ws_plan *plan, const ws_binding *slot)
{
    return ws_op_of(&plan->body->graph, slot->node) == WS_INPUT;
}

/* 0 if the session cannot follow the memory. */
static int read_inputs(const ws_plan *plan, ws_session *session, ws_operand_ref *sources)
{
    for (size_t i = 0; i < plan->slots.count; i++) {
        const ws_binding *slot = &plan->slots.items[i];
        if (!is_input(plan, slot)) continue;
        ws_tensor tensor = tensor_in(plan, slot);
        if ((sources[i].value = ws_read(session, &tensor)) != WS_NONE) continue;
        if (!PyErr_ExceptionMatches(PyExc_BufferError)) return -1;
        PyErr_Clear();
        return 0;
    }
    return 1;
}

/* Pastes the graph and tries its checks. If one fails, it is taken out again for Python to raise the error.
 */
static int paste_checked(const ws_plan *plan, ws_session *session, const ws_operand_ref *sources,
                         ws_scalar_ref *scalars)
{
    for (size_t i = 0; i < plan->scalars.count; i++)
        scalars[i].value = ws_add_scalar(session, plan->scalars.items[i]);
    ws_id length = ws_count(&session->graph);
    size_t count = plan->body->graph.nodes.count;
    if (!WS_RESERVE(pasted, count + 1)) return ws_no_memory();
    if (ws_paste(session, plan->body, sources, scalars)) return -1;
    if (count) memcpy(pasted.items, session->renamed.items, count * sizeof(ws_id));
    if (session->prechecks.waiting.count && !session->flush_soon && ws_precheck(session)) return -1;
    if (!session->flush_soon) return 1;
    session->flush_soon = WS_NO_REASON;
    ws_forget_fallibles(session, length);
    ws_graph_truncate(&session->graph, length);
    return 0;
}

static int write_outputs(const ws_plan *plan, ws_session *session)
{
    WS_EACH (slot, plan->slots) {
        if (slot->address.tensor == WS_NONE || is_input(plan, slot)) continue;
        ws_tensor tensor = tensor_in(plan, slot);
        if ((slot->is_fresh ? ws_adopt : ws_write)(session, &tensor, pasted.items[slot->node])) return -1;
    }
    return 0;
}

static int paste_graph(ws_plan *plan, ws_session *session)
{
    WS_EACH (assumption, plan->assumptions) {
        int holds = assumption_holds(plan, session, assumption);
        if (holds <= 0) return holds < 0 ? -1 : WS_NEEDS_ANOTHER_PLAN;
    }
    ws_operand_ref *sources =
        ws_allocate(1, plan->slots.count * sizeof *sources + plan->scalars.count * sizeof(ws_scalar_ref));
    int status = sources ? read_inputs(plan, session, sources) : -1;
    if (status > 0) status = paste_checked(plan, session, sources, (void *)(sources + plan->slots.count));
    PyMem_Free(sources);
    if (status <= 0) return status < 0 ? -1 : WS_NEEDS_PYTHON;
    if (plan->notes) WS_NOTIFY(session, pasted, plan->notes, pasted.items);
    return write_outputs(plan, session) || PyErr_Occurred() ? -1 : WS_REPLAYED;
}

static int finish(ws_plan *plan, ws_session *session)
{
    session->costs.operators += plan->operators - 1;
    session->costs.backwards += plan->backwards;
    session->costs.endings += plan->endings;
    session->costs.calls += 2; /* so that its caller stays a candidate */
    if (!plan->final_break) return ws_apply_effects(plan, WS_FINISH) ? -1 : ws_after_recording(session, NULL);
    if (ws_after_recording(session, NULL) || ws_flush(session)) return -1;
    Py_XSETREF(session->tentative, Py_NewRef(plan->final_break));
    return ws_apply_effects(plan, WS_FINISH);
}

static int paste(ws_plan *plan, ws_session *session, PyObject **result)
{
    if (ws_before_recording(session) || ws_apply_effects(plan, WS_PREPARE)) return -1;
    int status = paste_graph(plan, session);
    if (status != WS_REPLAYED) return status < 0 || ws_apply_effects(plan, WS_UNDO) ? -1 : status;
    if (finish(plan, session)) return -1;
    *result = Py_NewRef(plan->registers[plan->result]);
    return WS_REPLAYED;
}

int ws_paste_plan(ws_plan *plan, ws_session *session, PyObject **result)
{
    if (!ws_bind_scalars(plan)) return WS_NEEDS_PYTHON;
    if (!plan->runs_python) return paste(plan, session, result);
    ws_exception signalled = ws_defer_interrupts();
    int status = signalled.type ? -1 : paste(plan, session, result);
    ws_allow_interrupts();
    ws_raise_again(signalled);
    return status;
}

/* tape_fused(template, outputs, *tensors) */
static PyObject *tape_fused(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (!ws_active || count < 2 || !Py_IS_TYPE(args[0], &ws_template_type) || !PyTuple_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "only a region can apply a fused template");
    return ws_tape_fused(ws_active, (ws_template *)args[0], args + 2, count - 2,
                         PySequence_Fast_ITEMS(args[1]), pasted.items)
               ? NULL
               : Py_NewRef(Py_None);
}

/* record_view(function, keywords, args): makes views, with their entry on the tape. */
static PyObject *record_view(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (!ws_active || count != 3 || !PyDict_Check(args[1]) || !PyTuple_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "only a region can record a view");
    ws_call call = {args[0], args[2], PyDict_GET_SIZE(args[1]) ? args[1] : NULL, false};
    PyObject *result = NULL;
    ws_handling handling = ws_record(ws_active, &call, &result);
    return handling == WS_FAILED || result ? result : PyObject_Call(call.function, call.args, call.kwargs);
}

static PyObject *journal_grad(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    return ws_active && ws_journal_grad(ws_active, tensor) ? NULL : Py_NewRef(Py_None);
}

static PyObject *journal_generator(PyObject *Py_UNUSED(module), PyObject *generator)
{
    return ws_active && ws_journal_generator(ws_active, generator) ? NULL : Py_NewRef(Py_None);
}

PyMethodDef ws_pasting_functions[] = {
    {"tape_fused", (PyCFunction)(void (*)(void))tape_fused, METH_FASTCALL, NULL},
    {"record_view", (PyCFunction)(void (*)(void))record_view, METH_FASTCALL, NULL},
    {"journal_grad", journal_grad, METH_O, NULL},
    {"journal_generator", journal_generator, METH_O, NULL},
    {0},
};
