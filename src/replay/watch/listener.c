/* Turns what capture tells a watch into guards, or into a refusal. */
#include "capture/tape/template.h"
#include "replay/plan/sizes.h"
#include "replay/watch/watch.h"

static void read_gradient(ws_watch *watch, PyObject *tensor)
{
    ws_read_descriptor(watch, tensor, ws_py_replay.grad_getter);
    ws_allow_writes(watch, tensor);
}

/* `needs` is None for a call that changes nothing, or (tensors whose .grad it uses, leaves that it reaches).
 * It is the hook itself for a call that adds one. */
static void guard_arguments(ws_watch *watch, const ws_call *call, PyObject *needs)
{
    if (!needs || needs == Py_None) return;
    if (!PyTuple_Check(needs)) {
        ws_watch_hook(watch, needs);
        return;
    }
    ws_use_operand(watch, call->args, WS_ARGUMENT);
    if (call->kwargs) ws_use_operand(watch, call->kwargs, WS_ARGUMENT);
    PyObject *owners = PyTuple_GET_ITEM(needs, 0), *leaves = PyTuple_GET_ITEM(needs, 1);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(owners); i++)
        read_gradient(watch, PyList_GET_ITEM(owners, i));
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(leaves); i++)
        ws_guard_leaf(watch, PyList_GET_ITEM(leaves, i));
}

static void note_result(ws_watch *watch, const ws_call *call, PyObject **result)
{
    if (call->function == ws_py_torch.item && !watch->assumed) ws_set_apart(watch, result);
    if (!watch->peeked && !watch->has_flushed && ws_watch_conversion(watch, call, *result)) return;
    PyObject *keywords = call->kwargs ? call->kwargs : Py_None;
    if (ws_call_recording(
            watch, "after",
            Py_BuildValue("OOOOi", call->function, call->args, keywords, *result, watch->assumed)) != Py_True)
        return;
    ws_add_known(watch, *result, WS_KIND_COMPUTED, WS_NONE);
    if (!watch->answers_python) ws_use_operand(watch, *result, WS_WHOLE); /* as in math.exp(loss) */
}

static void on_peeked(ws_listener *self, const ws_cone *cone, const void *elements)
{
    ws_watch *watch = (ws_watch *)self;
    const ws_graph *graph = &self->session->graph;
    watch->peeked++;
    bool is_constant = true;
    for (int i = 0; i < cone->count; i++)
        is_constant &=
            ws_op_of(graph, cone->ids[i]) != WS_INPUT && ws_op_of(graph, cone->ids[i]) != WS_SCALAR;
    ws_assumption assumption = {cone->ids[cone->count - 1], {0}};
    int64_t bytes = ws_elements(graph, assumption.node) * ws_dtype_bytes(ws_dtype_of(graph, assumption.node));
    bool is_kept = elements && bytes <= WS_LARGEST_ASSUMPTION;
    watch->assumed += is_constant || is_kept;
    ws_plan_sizes *sizes = watch->plan->sizes; /* where they vary, so may a constant */
    if (sizes) sizes->must_not_vary |= !is_kept;
    if (!is_kept || (is_constant && !sizes)) return;
    memcpy(assumption.elements, elements, (size_t)bytes);
    (void)ws_out_of_memory(watch, WS_PUSH(watch->plan->assumptions, assumption));
}

/* The Python that handles a call is ours or torch's, so it is not followed. */
static void on_calling(ws_listener *self, const ws_call *call)
{
    ws_watch *watch = (ws_watch *)self;
    if (watch->torch_depth++ || !watch->is_tracing) return;
    watch->is_paused = true;
    PyThreadState_EnterTracing(PyThreadState_Get());
    ws_watched_frame *frame = ws_top_frame(watch);
    watch->answers_python = !watch->trusted_depth && (frame->awaits_torch || frame->converts);
    frame->awaits_torch = frame->converts = watch->has_read_counter = false;
    watch->peeked = watch->assumed = 0;
    PyObject *keywords = call->kwargs ? call->kwargs : Py_None;
    guard_arguments(
        watch, call,
        ws_call_recording(watch, "before", PyTuple_Pack(3, call->function, call->args, keywords)));
    ws_note_sizes_of_call(watch, call);
    ws_let_go(watch);
}

static void on_called(ws_listener *self, const ws_call *call, PyObject **result)
{
    ws_watch *watch = (ws_watch *)self;
    if (--watch->torch_depth || !watch->is_paused) return;
    if (!*result) {
        bool is_expected = PyErr_ExceptionMatches(ws_py_replay.StopRecomputation); /* by a checkpoint */
        ws_exception raised = ws_set_aside();
        if (!is_expected) ws_refuse(watch, "the step catches an error of PyTorch's");
        ws_raise_again(raised);
    } else if (!watch->has_read_counter && !watch->is_refused) {
        note_result(watch, call, result);
    }
    if (*result) ws_note_sizes_of_result(watch, call, result);
    PyThreadState_LeaveTracing(PyThreadState_Get());
    watch->is_paused = false;
}

static void on_handling(ws_listener *self, const ws_call *call, ws_handling handling)
{
    /* A truth that is checked in the graph is as settled as one that has a guard. */
    ((ws_watch *)self)->assumed +=
        handling == WS_RECORDED && PyDict_GetItem(ws_py_builtins.conversions, call->function);
    if (ws_watching == (ws_watch *)self && handling != WS_RECORDED && handling != WS_DIRECT)
        ws_call_recording((ws_watch *)self, "unrecorded",
                          Py_BuildValue("Oi", call->function, handling == WS_READ && !call->is_operator));
}

static void on_made(ws_listener *self, const ws_call *call, PyObject *result)
{
    if (ws_watching == (ws_watch *)self)
        ws_call_recording((ws_watch *)self, "made", PyTuple_Pack(3, call->function, call->args, result));
}

static void bind_scalar(ws_watch *watch, int slot, int source, double largest)
{
    (void)ws_out_of_memory(watch, WS_PUSH(watch->plan->variables, (ws_scalar_source){slot, source, largest}));
}

static double largest_for(const ws_template *template, PyObject *object)
{
    if (!PyFloat_Check(object)) return INT32_MAX - 1;
    double number = PyFloat_AS_DOUBLE(object);
    for (ws_id id = 0; ws_is_within(number, WS_LARGEST_F16) && id < ws_count(&template->graph); id++)
        if (ws_dtype_of(&template->graph, id) == WS_F16) return WS_LARGEST_F16;
    return WS_LARGEST_BF16;
}

static void on_scalars(ws_listener *self, const ws_template *template)
{
    const ws_session *session = self->session;
    ws_watch *watch = (ws_watch *)self;
    int first = (int)session->scalars.count - template->scalar_count;
    /* Beneath autograd, or in a call of our own, numbers are not the step's objects. */
    for (size_t k = 0; watch == ws_watching && session->general_depth == watch->general_depth &&
                       k < session->arguments.numbers.count;
         k++) {
        ws_known *old = ws_old(watch, session->arguments.numbers.items[k].object);
        if (!old || old->kind != WS_KIND_NUMBER) continue;
        old->loose_uses--;
        for (int i = 0; i < template->scalar_count; i++)
            if (template->scalars[i].argument == (int)k)
                bind_scalar(watch, first + i, old->guard, largest_for(template, old->object));
    }
}

static void on_input(ws_listener *self, PyObject *tensor, PyObject *source, PyObject *generator)
{
    if (ws_watching == (ws_watch *)self)
        ws_call_recording((ws_watch *)self, "input",
                          PyTuple_Pack(3, tensor, source, generator ? generator : Py_None));
}

/* Optimizers. Their floats stay hidden, so that a rate is not tied to an equal one that shares its object. */

static PyObject *own_attribute(ws_watch *watch, PyObject *optimizer, PyObject *name)
{
    ws_get_attribute(watch, optimizer, name, false);
    PyObject *attributes = ws_hold(watch, PyObject_GenericGetDict(optimizer, NULL));
    PyObject *value = attributes ? PyDict_GetItem(attributes, name) : NULL;
    PyObject *method = _PyType_Lookup(Py_TYPE(optimizer), ws_names.__getattribute__);
    if (!value || _PyType_Lookup(Py_TYPE(optimizer), name) || PyFunction_Check(method))
        ws_refuse(watch, "the optimizer's %U is not a plain attribute", name);
    return watch->is_refused ? NULL : value;
}

static bool open_as(ws_watch *watch, PyObject *object, ws_kind kind)
{
    if (!object || watch->is_refused) return false;
    if (ws_kind_of(watch, object) != kind)
        ws_refuse(watch, "the optimizer holds a %s", Py_TYPE(object)->tp_name);
    ws_guard_items(watch, object, true);
    return !watch->is_refused;
}

static void watch_group(ws_watch *watch, PyObject *group, bool updates)
{
    if (updates ? !open_as(watch, group, WS_KIND_DICT) : !PyDict_Check(group)) return;
    PyObject *betas = updates ? PyDict_GetItem(group, ws_names.betas) : NULL;
    if (betas) open_as(watch, betas, PyList_Check(betas) ? WS_KIND_LIST : WS_KIND_TUPLE);
    PyObject *parameters = ws_read_item(watch, group, ws_names.params);
    for (Py_ssize_t i = 0; open_as(watch, parameters, WS_KIND_LIST) && i < PyList_GET_SIZE(parameters); i++) {
        PyObject *parameter = PyList_GET_ITEM(parameters, i);
        if (ws_kind_of(watch, parameter) != WS_KIND_TENSOR) ws_use_operand(watch, parameter, WS_ARGUMENT);
        read_gradient(watch, parameter);
    }
}

void ws_watch_optimizer(ws_watch *watch, PyObject *optimizer, bool updates)
{
    PyObject *groups = own_attribute(watch, optimizer, ws_names.param_groups);
    for (Py_ssize_t i = 0; open_as(watch, groups, WS_KIND_LIST) && i < PyList_GET_SIZE(groups); i++)
        watch_group(watch, PyList_GET_ITEM(groups, i), updates);
    PyObject *states = updates ? own_attribute(watch, optimizer, ws_names.state) : NULL, *state = NULL;
    if (!open_as(watch, states, WS_KIND_DICT)) return;
    ws_allow_writes(watch, states);
    for (Py_ssize_t at = 0; PyDict_Next(states, &at, NULL, &state) && open_as(watch, state, WS_KIND_DICT);)
        ws_allow_writes(watch, state);
}

/* The register of the float `owner[key]`, which holds `value` now; or WS_NONE if that is a constant. */
static int source_of(ws_watch *watch, PyObject *owner, PyObject *key, PyObject *value)
{
    const ws_known *old = ws_old(watch, owner);
    const ws_place *place = old ? ws_find_place(watch, old, key) : NULL;
    if (ws_kind_of(watch, value) != WS_KIND_NUMBER || !PyFloat_Check(value)) {
        ws_use_operand(watch, value, WS_WHOLE);
        return WS_NONE;
    }
    if (place && place->value == value && place->is_hidden) return place->guard;
    return (old = ws_old(watch, value)) ? old->guard : WS_NONE;
}

static void on_setting(ws_listener *self, PyObject *group, PyObject *key, int index, int slot)
{
    ws_watch *watch = (ws_watch *)self;
    PyObject *value = watch == ws_watching ? PyDict_GetItem(group, key) : NULL;
    if (value && index != WS_NONE) {
        group = value;
        value = (key = PyLong_FromLong(index)) ? PySequence_Fast_GET_ITEM(group, index) : NULL;
        Py_XDECREF(key); /* a small integer, which lives on */
    }
    if (!value) return;
    PyThreadState_EnterTracing(PyThreadState_Get());
    int source = source_of(watch, group, key, value);
    if (slot == WS_NONE && ws_is_tensor(value)) ws_refuse(watch, "the optimizer's %S is a tensor", key);
    if (source != WS_NONE && slot != WS_NONE)
        bind_scalar(watch, slot, source, WS_LARGEST_BF16);
    else if (source != WS_NONE)
        ws_admit(watch, ws_guard_from(source, WS_FETCH_ARITHMETIC, ws_py_builtins.truth, WS_NONE),
                 PyFloat_AS_DOUBLE(value) != 0 ? Py_True : Py_False);
    PyThreadState_LeaveTracing(PyThreadState_Get());
}

/* The graph */

/* A list of (storage, address, bytes, whether it is written, whether it was made pending). */
static PyObject *describe_slots(const ws_session *session)
{
    const ws_graph *graph = &session->graph;
    bool *is_written = ws_allocate(session->slots.count, sizeof *is_written);
    PyObject *slots = is_written ? PyList_New((Py_ssize_t)session->slots.count) : NULL;
    for (ws_id id = 0; slots && id < ws_count(graph); id++)
        if (ws_op_of(graph, id) == WS_OUTPUT) is_written[ws_attrs(graph, id)[0]] = true;
    for (size_t i = 0; slots && i < session->slots.count; i++) {
        const ws_slot *slot = &session->slots.items[i];
        int storage = ws_map_get(&session->memory.index, slot->owner);
        PyObject *item =
            Py_BuildValue("ONnii", slot->owner, PyLong_FromVoidPtr(slot->data), (Py_ssize_t)slot->bytes,
                          is_written[i], storage >= 0 && session->memory.storages.items[storage].fresh);
        if (item)
            PyList_SET_ITEM(slots, i, item);
        else
            Py_CLEAR(slots);
    }
    PyMem_Free(is_written);
    return slots;
}

static bool copy_bindings(ws_plan *plan, const ws_session *session, PyObject *delegates)
{
    bool copied = true;
    for (size_t i = 0; copied && i < session->scalars.count; i++)
        copied = WS_PUSH(plan->scalars, session->scalars.items[i]);
    for (size_t i = 0; copied && i < session->checks.count; i++)
        copied = WS_PUSH(plan->checks, session->checks.items[i].node);
    for (size_t i = 0; copied && i < session->delegates.count; i++)
        copied = !PyList_Append(delegates, session->delegates.items[i].object) &&
                 WS_PUSH(plan->delegates, session->delegates.items[i]);
    return copied && !PyList_Append(plan->held, delegates);
}

/* A replay that fails is run again in Python, so it must fail before it has communicated. */
static bool checks_need_a_delegate(ws_watch *watch, const ws_session *session)
{
    const ws_graph *graph = &session->graph;
    bool *needed = calloc(graph->nodes.count, sizeof *needed), found = false;
    if (ws_out_of_memory(watch, needed)) return true;
    for (size_t i = 0; i < session->checks.count; i++)
        needed[session->checks.items[i].node] = true;
    ws_mark_operands(graph, needed);
    for (size_t i = 0; i < session->delegates.count; i++)
        found |= needed[session->delegates.items[i].node];
    free(needed);
    return found;
}

static ws_template *copy_graph(const ws_session *session)
{
    const ws_graph *graph = &session->graph;
    ws_template *body = ws_template_new(0, 0, 0);
    if (!body) return NULL;
    body->fallibles = PyTuple_New((Py_ssize_t)(session->checks.count + session->delegates.count));
    if (!body->fallibles || (!ws_graph_copy(&body->graph, graph) && ws_no_memory())) Py_CLEAR(body);
    size_t checks = 0, delegates = 0;
    for (ws_id id = 0; body && id < ws_count(graph); id++) {
        ws_op op = ws_op_of(graph, id);
        if (op != WS_CHECK && op != WS_DELEGATE) continue;
        PyObject *object = op == WS_CHECK ? session->checks.items[checks++].object
                                          : session->delegates.items[delegates++].object;
        PyTuple_SET_ITEM(body->fallibles, checks + delegates - 1, Py_NewRef(object));
    }
    return body;
}

static void on_flushing(ws_listener *self, ws_executable *Py_UNUSED(executable), bool Py_UNUSED(is_new))
{
    const ws_session *session = self->session;
    ws_watch *watch = (ws_watch *)self;
    ws_plan *plan = watch->plan;
    if (watch->has_flushed) ws_refuse(watch, "the step's graph has a break");
    if (watch->is_refused) return;
    watch->has_flushed = true;
    if (plan->is_region && (session->communicates || session->reductions))
        ws_refuse(watch, "it takes part in data-parallel training");
    if (session->communicates && checks_need_a_delegate(watch, session))
        ws_refuse(watch, "a check of values must wait for other ranks");
    if (session->placement.several_streams) ws_refuse(watch, "the step changes the current stream");
    PyObject *delegates = watch->is_refused ? NULL : ws_hold(watch, PyList_New(0));
    if (!delegates || ws_out_of_memory(watch, copy_bindings(plan, session, delegates) &&
                                                  (plan->body = copy_graph(session))))
        return;
    if (plan->is_region) WS_NOTIFY(session, keeping, &plan->notes);
    bool is_asynchronous = ws_backend_of(session->placement.device)->is_asynchronous;
    ws_call_recording(watch, "run",
                      Py_BuildValue("ONOii", plan->body, describe_slots(session), delegates,
                                    session->checks.count || plan->assumptions.count,
                                    session->may_fail || is_asynchronous));
}

const ws_listener_events ws_watch_events = {.calling = on_calling,
                                            .called = on_called,
                                            .handling = on_handling,
                                            .made = on_made,
                                            .input = on_input,
                                            .scalars = on_scalars,
                                            .setting = on_setting,
                                            .peeked = on_peeked,
                                            .element_term = ws_watch_element,
                                            .number_term = ws_watch_number,
                                            .function_term = ws_watch_arithmetic,
                                            .counted = ws_watch_counter,
                                            .flushing = on_flushing};
