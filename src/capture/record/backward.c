#include "capture/record/backward.h"

#include "capture/flush/breaks.h"
#include "capture/flush/flush.h"
#include "capture/record/grads.h"
#include "capture/record/record.h"
#include "capture/session/mode_stack.h"
#include "capture/tape/derivative.h"
#include "capture/tape/strides.h"
#include "capture/tape/tape.h"
#include "ir/build.h"

typedef struct {
    ws_edge edge;
    ws_tensor_desc layout;
    ws_operand_ref gradient; /* owns its tensor */
    PyObject *strides;       /* of the gradient, if the walk returns any: owned, or NULL */
} endpoint;

typedef struct {
    ws_session *session;
    bool keep_graph, create_graph, accumulate, has_inputs;
    WS_ARRAY(endpoint) roots, targets;
    WS_ARRAY(ws_entry *) entries; /* owned; oldest first, once sorted */
    ws_map leaves;                /* to their targets */
} walk;

/* The functions that prepare a walk return UNSUPPORTED or SUPPORTED, or -1. */
enum { UNSUPPORTED, SUPPORTED };

static bool is_present(const ws_operand_ref *given)
{
    return given->tensor || given->value != WS_NONE;
}

static int attribute_is(PyObject *object, PyObject *name, PyObject *expected)
{
    PyObject *value = PyObject_GetAttr(object, name);
    return ws_steal_status(value) ? -1 : value == expected;
}

/* Not if it has hooks, has since gained a history, or takes gradients of another dtype. Nor if it is a view
 * taken under no_grad, which passes for a leaf but gets no gradient. */
static int is_plain_leaf(PyObject *leaf, const ws_tensor_desc *layout)
{
    int hooked = ws_steal_bool(PyObject_GetAttr(leaf, ws_names._backward_hooks));
    if (hooked) return hooked < 0 ? -1 : UNSUPPORTED;
    int plain = attribute_is(leaf, ws_names.grad_fn, Py_None);
    if (plain == SUPPORTED) plain = attribute_is(leaf, ws_names.grad_dtype, ws_torch_dtype(layout));
    if (plain != SUPPORTED) return plain;
    PyObject *base = PyObject_GetAttr(leaf, ws_names._base);
    if (!base) return -1;
    if (base != Py_None) plain = attribute_is(base, ws_names.requires_grad, Py_False);
    Py_DECREF(base);
    return plain;
}

static int add_target(walk *pass, ws_edge edge, const ws_tensor_desc *layout)
{
    if (edge.leaf) {
        int can = is_plain_leaf(edge.leaf, layout);
        if (can == SUPPORTED && pass->accumulate) can = ws_can_accumulate(edge.leaf, layout);
        if (can != SUPPORTED) return can;
        if (ws_map_get(&pass->leaves, edge.leaf) >= 0) return UNSUPPORTED;
        if (!ws_map_put(&pass->leaves, edge.leaf, (int)pass->targets.count)) return ws_no_memory();
    } else if (!edge.entry || pass->accumulate) {
        return UNSUPPORTED;
    }
    return WS_PUSH(pass->targets, (endpoint){edge, *layout, {WS_NONE, NULL}, NULL}) ? SUPPORTED
                                                                                    : ws_no_memory();
}

static int follow(walk *pass, ws_edge edge, const ws_tensor_desc *layout)
{
    if (edge.leaf)
        return pass->has_inputs || ws_map_get(&pass->leaves, edge.leaf) >= 0 ? SUPPORTED
                                                                             : add_target(pass, edge, layout);
    if (!edge.entry) return UNSUPPORTED;
    if (edge.entry->visited) return SUPPORTED;
    if (!WS_PUSH(pass->entries, edge.entry)) return ws_no_memory();
    Py_INCREF(edge.entry);
    edge.entry->visited = true;
    return SUPPORTED;
}

static int find_endpoint(walk *pass, PyObject *object, endpoint *found)
{
    ws_tensor tensor;
    if (!ws_describe(object, &tensor)) return UNSUPPORTED;
    int tracked = ws_requires_grad(object);
    if (tracked != SUPPORTED) return tracked;
    *found = (endpoint){.layout = ws_layout_like(&tensor.layout), .gradient = {WS_NONE, NULL}};
    return ws_edge_of(pass->session, object, &found->edge) ? -1 : SUPPORTED;
}

static int add_input(walk *pass, PyObject *object)
{
    endpoint input;
    int status = find_endpoint(pass, object, &input);
    return status == SUPPORTED ? add_target(pass, input.edge, &input.layout) : status;
}

/* A NULL gradient stands for ones. */
static int add_root(walk *pass, PyObject *object, PyObject *gradient)
{
    endpoint root;
    int status = find_endpoint(pass, object, &root);
    if (status != SUPPORTED) return status;
    ws_tensor seed;
    if (gradient ? !ws_describe(gradient, &seed) || seed.layout.dtype != root.layout.dtype ||
                       !ws_shape_equal(&seed.layout.shape, &root.layout.shape)
                 : ws_shape_elements(&root.layout.shape) != 1)
        return UNSUPPORTED;
    int may_be_returned =
        gradient && !pass->create_graph && !pass->accumulate ? ws_requires_grad(gradient) : 0;
    if (may_be_returned) return may_be_returned < 0 ? -1 : UNSUPPORTED; /* with its history */
    root.gradient.tensor = gradient;
    if (gradient) memcpy(root.layout.strides, seed.layout.strides, sizeof seed.layout.strides);
    if (!WS_PUSH(pass->roots, root)) return ws_no_memory();
    Py_XINCREF(gradient);
    return follow(pass, root.edge, &root.layout);
}

static bool is_wanted(const walk *pass, const ws_edge *edge)
{
    if (edge->leaf) return ws_map_get(&pass->leaves, edge->leaf) >= 0;
    return edge->entry && (edge->entry->needed || edge->entry->is_target);
}

static int by_order(const void *a, const void *b)
{
    return (*(ws_entry *const *)a)->order < (*(ws_entry *const *)b)->order ? -1 : 1;
}

static bool may_have_saved_a_changed_tensor(const ws_entry *entry, int source)
{
    return entry->template->sources[source].may_be_saved && ws_has_changed(&entry->held[source]);
}

static int find_entries(walk *pass)
{
    for (size_t at = 0; at < pass->entries.count; at++) {
        const ws_entry *entry = pass->entries.items[at];
        for (int i = 0; i < entry->template->source_count; i++) {
            const ws_source *source = &entry->template->sources[i];
            int status =
                source->differentiable ? follow(pass, entry->held[i].edge, &source->layout) : SUPPORTED;
            if (status != SUPPORTED) return status;
        }
    }
    if (pass->entries.count)
        qsort((void *)pass->entries.items, pass->entries.count, sizeof(ws_entry *), by_order);
    for (size_t i = 0; i < pass->targets.count; i++) {
        ws_entry *entry = pass->targets.items[i].edge.entry;
        if (entry) entry->is_target = entry->visited;
    }
    for (size_t at = 0; at < pass->entries.count; at++) {
        ws_entry *entry = pass->entries.items[at];
        for (int i = 0; i < entry->template->source_count; i++)
            entry->needed |= is_wanted(pass, &entry->held[i].edge);
        for (int i = 0; entry->needed && i < entry->template->source_count; i++)
            if (may_have_saved_a_changed_tensor(entry, i)) return UNSUPPORTED;
        if (entry->needed && ws_entry_unpack(entry)) {
            PyErr_Clear();
            return UNSUPPORTED;
        }
    }
    return SUPPORTED;
}

/* Steals the tensor of `gradient`. Under create_graph every gradient is a tensor; otherwise none is. */
static int add_to(walk *pass, ws_operand_ref *sum, ws_operand_ref gradient)
{
    if (!is_present(sum)) {
        *sum = gradient;
    } else if (gradient.tensor) {
        Py_SETREF(sum->tensor, ws_record_add(pass->session, sum->tensor, gradient.tensor));
        Py_DECREF(gradient.tensor);
        if (!sum->tensor) return -1;
    } else {
        ws_graph *graph = &pass->session->graph;
        ws_dtype dtype = ws_dtype_of(graph, sum->value), wide = ws_is_half(dtype) ? WS_F32 : dtype;
        ws_id total =
            ws_binary(graph, WS_ADD, ws_cast(graph, sum->value, wide), ws_cast(graph, gradient.value, wide));
        sum->value = ws_cast(graph, total, dtype);
    }
    return 0;
}

static PyObject *new_list_of_none(int count)
{
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++)
        PyList_SET_ITEM(list, i, Py_NewRef(Py_None));
    return list;
}

/* Goes with `send`, in a walk that returns gradients. Steals `strides`, which may be NULL. */
static int send_strides(walk *pass, const ws_edge *edge, PyObject *strides, const ws_shape *shape)
{
    if (!strides || !is_wanted(pass, edge)) return ws_steal_status(strides);
    ws_entry *entry = edge->leaf ? NULL : edge->entry;
    if (entry && !entry->strides && !(entry->strides = new_list_of_none(entry->template->output_count))) {
        Py_DECREF(strides);
        return -1;
    }
    PyObject **sum = entry ? &PySequence_Fast_ITEMS(entry->strides)[edge->output]
                           : &pass->targets.items[ws_map_get(&pass->leaves, edge->leaf)].strides;
    if (*sum && *sum != Py_None) Py_SETREF(strides, ws_strides_of_sum(*sum, strides, shape));
    if (strides) Py_XSETREF(*sum, strides);
    return strides ? 0 : -1;
}

static int send(walk *pass, const ws_edge *edge, ws_operand_ref gradient)
{
    if (!is_present(&gradient) || !is_wanted(pass, edge)) {
        Py_XDECREF(gradient.tensor);
        return 0;
    }
    return add_to(pass,
                  edge->leaf ? &pass->targets.items[ws_map_get(&pass->leaves, edge->leaf)].gradient
                             : &edge->entry->cotangents[edge->output],
                  gradient);
}

static int seed(walk *pass, endpoint *root)
{
    ws_operand_ref gradient = root->gradient;
    const ws_tensor_desc *layout = &root->layout;
    if (!pass->accumulate &&
        send_strides(pass, &root->edge, ws_integers(layout->strides, layout->shape.rank), &layout->shape))
        return -1;
    root->gradient.tensor = NULL;
    if (!gradient.tensor) {
        gradient.value = ws_full(&pass->session->graph, root->layout.dtype, &root->layout.shape, 1);
    } else if (!pass->create_graph) {
        gradient.value = ws_read_object(pass->session, gradient.tensor);
        Py_CLEAR(gradient.tensor);
        if (gradient.value == WS_NONE) return -1;
    }
    return send(pass, &root->edge, gradient);
}

static ws_operand_ref *allocate_gradients(const ws_template *template, char **request)
{
    size_t sources = (size_t)template->source_count;
    ws_operand_ref *gradients = ws_allocate(1, sources * sizeof *gradients + ws_request_size(template));
    *request = gradients ? (char *)(gradients + sources) : NULL;
    return gradients;
}

static PyObject *ask_for_strides(const ws_entry *entry)
{
    PyObject *given = entry->strides ? PyList_AsTuple(entry->strides) : Py_NewRef(Py_None);
    if (given && entry->strides) Py_SETREF(given, ws_ask_gradient_strides(entry->template, given));
    return given;
}

static int visit(walk *pass, ws_entry *entry)
{
    for (size_t i = 0; entry->is_target && i < pass->targets.count; i++) {
        endpoint *target = &pass->targets.items[i];
        if (target->edge.entry != entry) continue;
        target->gradient = entry->cotangents[target->edge.output];
        Py_XINCREF(target->gradient.tensor);
        if (entry->strides) target->strides = Py_NewRef(PyList_GET_ITEM(entry->strides, target->edge.output));
    }
    if (!entry->needed) return 0;
    int sources = entry->template->source_count;
    char *request = NULL;
    PyObject *strides = ask_for_strides(entry);
    ws_operand_ref *gradients = strides ? allocate_gradients(entry->template, &request) : NULL;
    if (!gradients) {
        Py_XDECREF(strides);
        return -1;
    }
    for (int i = 0; i < sources; i++) {
        request[i] = is_wanted(pass, &entry->held[i].edge) ? WS_WANTED : WS_UNWANTED;
        entry->is_partial |=
            entry->template->stand_ins && entry->template->sources[i].differentiable && !request[i];
    }
    int status = ws_entry_reverse(pass->session, entry, request, pass->create_graph,
                                  pass->create_graph ? strides : NULL, gradients);
    for (int i = 0; i < sources; i++) {
        const ws_edge *edge = &entry->held[i].edge;
        if (!status && !pass->accumulate && is_present(&gradients[i]))
            status = send_strides(pass, edge, ws_gradient_strides(entry->template, strides, i),
                                  &entry->template->sources[i].layout.shape);
        if (status)
            Py_XDECREF(gradients[i].tensor);
        else
            status = send(pass, edge, gradients[i]);
    }
    Py_DECREF(strides);
    PyMem_Free(gradients);
    if (!pass->keep_graph) ws_entry_release(entry);
    /* On a GPU, even tensors that are never written take memory. */
    return status || !pass->session->placement.device ? status : ws_entry_forget_outputs(entry);
}

static PyObject *new_gradient(ws_session *session, const endpoint *target)
{
    ws_tensor_desc layout = target->layout;
    if (ws_lay_out_gradient(&layout, target->strides)) return NULL;
    return ws_expand_gradient(ws_new_pending(session, &layout, target->gradient.value), &layout,
                              target->strides);
}

static PyObject *deliver(walk *pass)
{
    PyObject *results = PyTuple_New(pass->accumulate ? 0 : (Py_ssize_t)pass->targets.count);
    for (size_t i = 0; results && i < pass->targets.count; i++) {
        const endpoint *target = &pass->targets.items[i];
        const ws_operand_ref *gradient = &target->gradient;
        if (pass->accumulate) {
            if (is_present(gradient) && ws_accumulate(pass->session, target->edge.leaf, gradient->value))
                Py_CLEAR(results);
            continue;
        }
        PyObject *result = gradient->tensor       ? Py_NewRef(gradient->tensor)
                           : is_present(gradient) ? new_gradient(pass->session, target)
                                                  : Py_NewRef(Py_None);
        if (result)
            PyTuple_SET_ITEM(results, i, result);
        else
            Py_CLEAR(results);
    }
    return results;
}

static int list_if_wanted(const walk *pass, const ws_edge *edge, PyObject *leaves)
{
    return edge->leaf && is_wanted(pass, edge) ? PyList_Append(leaves, edge->leaf) : 0;
}

/* Sets `reduce` to what averages this walk's gradients across ranks. */
static int find_reductions(const walk *pass, PyObject **reduce)
{
    PyObject *leaves = PyList_New(0);
    int status = leaves ? 0 : -1;
    for (size_t at = 0; !status && at < pass->entries.count; at++) {
        const ws_entry *entry = pass->entries.items[at];
        for (int i = 0; !status && i < entry->template->source_count; i++)
            status = list_if_wanted(pass, &entry->held[i].edge, leaves);
    }
    for (size_t i = 0; !status && i < pass->roots.count; i++)
        status = list_if_wanted(pass, &pass->roots.items[i].edge, leaves);
    *reduce = status ? NULL : PyObject_CallMethod(pass->session->reductions, "prepare", "O", leaves);
    Py_XDECREF(leaves);
    return !*reduce ? -1 : *reduce == Py_None ? UNSUPPORTED : SUPPORTED;
}

/* A walk cannot pause for a flush, but the engine can. A derivative is about twice the size of its call. */
static bool would_pass_the_limit(const walk *pass)
{
    int64_t nodes = ws_count(&pass->session->graph);
    for (size_t i = 0; i < pass->entries.count; i++)
        nodes += 2 * (int64_t)ws_count(&pass->entries.items[i]->template->graph);
    return nodes > WS_NODE_LIMIT;
}

/* Runs a walk whose inputs and roots were added with this status, and frees it. */
static PyObject *finish(walk *pass, int status)
{
    if (status == SUPPORTED) status = pass->session->hooked ? UNSUPPORTED : find_entries(pass);
    if (status == SUPPORTED && would_pass_the_limit(pass)) status = UNSUPPORTED;
    PyObject *reduce = NULL;
    if (status == SUPPORTED && pass->accumulate && pass->session->reductions)
        status = find_reductions(pass, &reduce);
    PyObject *results = status == UNSUPPORTED ? Py_NewRef(Py_NotImplemented) : NULL;
    if (status == SUPPORTED) {
        int failed = ws_before_recording(pass->session);
        for (size_t i = 0; !failed && i < pass->roots.count; i++)
            failed = seed(pass, &pass->roots.items[i]);
        for (size_t i = pass->entries.count; !failed && i--;)
            failed = visit(pass, pass->entries.items[i]);
        if (!failed) results = deliver(pass);
    }
    for (size_t i = 0; i < pass->roots.count; i++)
        Py_XDECREF(pass->roots.items[i].gradient.tensor);
    for (size_t i = 0; i < pass->targets.count; i++) {
        Py_XDECREF(pass->targets.items[i].gradient.tensor);
        Py_XDECREF(pass->targets.items[i].strides);
    }
    for (size_t i = 0; i < pass->entries.count; i++) {
        ws_entry_end_walk(pass->entries.items[i]);
        Py_DECREF(pass->entries.items[i]);
    }
    free(pass->roots.items);
    free(pass->targets.items);
    free((void *)pass->entries.items);
    ws_map_free(&pass->leaves);
    if (results && status == SUPPORTED && ws_after_recording(pass->session, NULL)) Py_CLEAR(results);
    if (results && status == SUPPORTED && reduce && ws_steal_status(PyObject_CallNoArgs(reduce)))
        Py_CLEAR(results);
    Py_XDECREF(reduce);
    return results;
}

int ws_plain_backward(ws_session *session, PyObject *loss)
{
    walk pass = {.session = session, .accumulate = true};
    PyObject *results = finish(&pass, add_root(&pass, loss, NULL));
    return ws_steal_status(results) ? -1 : results != Py_NotImplemented;
}

PyObject *ws_walk(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *outputs = NULL, *gradients = NULL, *inputs = NULL;
    int keep_graph = 0, create_graph = 0, accumulate = 0;
    if (!PyArg_ParseTuple(args, "O!O!ppO!p", &PyTuple_Type, &outputs, &PyTuple_Type, &gradients, &keep_graph,
                          &create_graph, &PyTuple_Type, &inputs, &accumulate))
        return NULL;
    if (!ws_active || (create_graph && accumulate) ||
        PyTuple_GET_SIZE(outputs) != PyTuple_GET_SIZE(gradients))
        Py_RETURN_NOTIMPLEMENTED;
    ws_hiding hiding;
    if (ws_hide_modes(&hiding)) return NULL;
    walk pass = {.session = ws_active,
                 .keep_graph = keep_graph,
                 .create_graph = create_graph,
                 .accumulate = accumulate,
                 .has_inputs = !accumulate || PyTuple_GET_SIZE(inputs)};
    int status = hiding.dispatch ? SUPPORTED : UNSUPPORTED;
    for (Py_ssize_t i = 0; status == SUPPORTED && i < PyTuple_GET_SIZE(inputs); i++)
        status = add_input(&pass, PyTuple_GET_ITEM(inputs, i));
    for (Py_ssize_t i = 0; status == SUPPORTED && i < PyTuple_GET_SIZE(outputs); i++)
        status = add_root(&pass, PyTuple_GET_ITEM(outputs, i), PyTuple_GET_ITEM(gradients, i));
    return ws_show_modes(&hiding, finish(&pass, status));
}

static int take_cotangents(ws_entry *entry, PyObject *const *given, Py_ssize_t count)
{
    for (int i = 0; count && i < entry->template->output_count; i++) {
        if (!entry->template->outputs[i].differentiable) continue;
        PyObject *gradient = (count--, *given++);
        ws_tensor tensor;
        if (gradient == Py_None) continue;
        gradient = ws_describe(gradient, &tensor)
                       ? Py_NewRef(gradient)
                       : PyObject_CallOneArg(ws_py_autograd.plain_gradient, gradient);
        if (!gradient) return -1;
        Py_XSETREF(entry->cotangents[i].tensor, gradient);
    }
    return 0;
}

/* One gradient for each of the placeholder's inputs, of which the first was the entry. */
static PyObject *pack_gradients(const ws_template *template, const ws_operand_ref *gradients)
{
    PyObject *list = Py_BuildValue("[O]", Py_None);
    for (int i = 0; list && i < template->source_count; i++)
        if (ws_is_placeholder_input(&template->sources[i]) &&
            PyList_Append(list, gradients[i].tensor ? gradients[i].tensor : Py_None))
            Py_CLEAR(list);
    if (list) Py_SETREF(list, PyList_AsTuple(list));
    return list;
}

/* Without create_graph, only a cotangent that eager passes on can give a gradient a history. */
static int pass_on_history(ws_template *template, PyObject *const *given, Py_ssize_t count,
                           ws_operand_ref *gradients)
{
    int tracked = 0;
    for (Py_ssize_t i = 0; template->eager_nodes && !tracked && i < count; i++)
        tracked = given[i] == Py_None ? 0 : ws_requires_grad(given[i]);
    if (tracked <= 0 || ws_learn_eager_nodes(template)) return tracked ? -1 : 0;
    PyObject *cotangents = PyTuple_New(count);
    int status = cotangents ? 0 : -1;
    for (Py_ssize_t i = 0; !status && i < count; i++)
        PyTuple_SET_ITEM(cotangents, i, Py_NewRef(given[i]));
    for (int i = 0; !status && i < template->source_count; i++) {
        if (!gradients[i].tensor) continue;
        PyObject *found = PyObject_CallMethod(template->eager_nodes, "passed_through", "iO", i, cotangents);
        if (found && found != Py_None) Py_SETREF(gradients[i].tensor, Py_NewRef(found));
        status = ws_steal_status(found);
    }
    Py_XDECREF(cotangents);
    return status;
}

/* In a second-order backward, raises if a tensor that eager would have saved has changed since. */
static int check_changes(const ws_entry *entry)
{
    const ws_template *template = entry->template;
    for (int i = 0; i < template->source_count; i++) {
        for (int k = 0; may_have_saved_a_changed_tensor(entry, i) && k < template->output_count; k++) {
            if (entry->cotangents[k].tensor && ws_steal_status(PyObject_CallFunction(
                                                   template->check_changes, "Oii", entry->node,
                                                   template->outputs[k].origin, template->sources[i].origin)))
                return -1;
        }
    }
    return 0;
}

static PyObject *ask_for_strides_of_cotangents(ws_entry *entry)
{
    for (int i = 0; i < entry->template->output_count; i++) {
        ws_tensor tensor;
        if (!entry->cotangents[i].tensor) continue;
        if ((!entry->strides && !(entry->strides = new_list_of_none(entry->template->output_count))) ||
            ws_require_tensor(entry->cotangents[i].tensor, &tensor))
            return NULL;
        PyObject *strides = ws_integers(tensor.layout.strides, tensor.layout.shape.rank);
        if (!strides || PyList_SetItem(entry->strides, i, strides)) return NULL;
    }
    return ask_for_strides(entry);
}

static int expand_gradients(const ws_template *template, PyObject *answer, ws_operand_ref *gradients)
{
    for (int i = 0; i < template->source_count; i++) {
        if (!gradients[i].tensor) continue;
        PyObject *strides = ws_gradient_strides(template, answer, i);
        if (strides)
            gradients[i].tensor =
                ws_expand_gradient(gradients[i].tensor, &template->sources[i].layout, strides);
        if (ws_steal_status(strides) || !gradients[i].tensor) return -1;
    }
    return 0;
}

/* Eager's engine would skip the calls of a fused template that lead to no gradient that is wanted. */
static int ask_engine(ws_entry *entry, char *request)
{
    const ws_template *template = entry->template;
    PyObject *wanted =
        template->stand_ins ? PyObject_CallOneArg(ws_py_autograd.wanted_inputs, entry->node) : NULL;
    if (template->stand_ins && !wanted) return -1;
    for (int i = 0, input = 0; i < template->source_count; i++) {
        if (!template->sources[i].differentiable) continue;
        request[i] = !wanted || PyList_GET_ITEM(wanted, input++) == Py_True ? WS_WANTED : WS_UNWANTED;
        entry->is_partial |= !request[i];
    }
    Py_XDECREF(wanted);
    return 0;
}

static PyObject *run_for_engine(ws_session *session, ws_entry *entry, PyObject *const *given,
                                Py_ssize_t count, bool is_repeated)
{
    const ws_template *template = entry->template;
    int create_graph = ws_steal_bool(PyObject_CallNoArgs(ws_py_torch.is_grad_enabled));
    int keep_graph =
        create_graph < 0 ? -1 : ws_steal_bool(PyObject_CallNoArgs(ws_py_autograd.engine_keeps_graph));
    char *request = NULL;
    ws_operand_ref *gradients = keep_graph < 0 ? NULL : allocate_gradients(template, &request);
    if (!gradients) return NULL;
    PyObject *results = NULL, *strides = NULL;
    if (!ask_engine(entry, request) && !ws_before_recording(session) &&
        !take_cotangents(entry, given, count) && !ws_entry_unpack(entry) && !check_changes(entry) &&
        (strides = ask_for_strides_of_cotangents(entry)) &&
        !ws_entry_reverse(session, entry, request, create_graph, strides, gradients) &&
        (create_graph || (!expand_gradients(template, strides, gradients) &&
                          !pass_on_history(entry->template, given, count, gradients))))
        results = pack_gradients(template, gradients);
    Py_XDECREF(strides);
    for (int i = 0; i < template->source_count; i++)
        Py_XDECREF(gradients[i].tensor);
    PyMem_Free(gradients);
    if (results && !keep_graph && !is_repeated) {
        ws_entry_release(entry);
        entry->saves_outputs &= !entry->released; /* the engine frees those itself */
    }
    ws_entry_end_walk(entry);
    if (results && ws_after_recording(session, NULL)) Py_CLEAR(results);
    return results;
}

/* As under vmap. It may set an exception. */
static bool has_batched_gradient(PyObject *const *given, Py_ssize_t count)
{
    int found = 0;
    ws_tensor_desc layout;
    for (Py_ssize_t i = 0; !found && i < count; i++)
        if (given[i] != Py_None && !ws_read_layout(given[i], &layout))
            found = ws_steal_bool(PyObject_CallOneArg(ws_py_autograd.is_batched, given[i]));
    return found > 0;
}

static PyObject *backward_for_engine(PyObject *const *args, Py_ssize_t count, bool is_repeated)
{
    PyObject *entry = count ? PyObject_GetAttr(args[0], ws_names.entry) : NULL, *results = NULL;
    ws_hiding hiding;
    if (!entry || !Py_IS_TYPE(entry, &ws_entry_type)) {
        PyErr_SetString(PyExc_TypeError, "expected a placeholder node");
    } else if (has_batched_gradient(args + 1, count - 1)) {
        PyObject *arguments = PyTuple_New(count);
        for (Py_ssize_t i = 0; arguments && i < count; i++)
            PyTuple_SET_ITEM(arguments, i, Py_NewRef(args[i]));
        if (arguments) results = PyObject_Call(ws_py_autograd.batched_backward, arguments, NULL);
        Py_XDECREF(arguments);
    } else if (!PyErr_Occurred() && !ws_hide_modes(&hiding)) {
        /* Outside any step, each derivative is a graph of its own. */
        ws_session *own = ws_active ? NULL : ws_session_begin(ws_default_runner);
        if (ws_active)
            results = run_for_engine(ws_active, (ws_entry *)entry, args + 1, count - 1, is_repeated);
        ws_call_report report = {0};
        if (own && ws_session_end(own, &report)) Py_CLEAR(results);
        Py_XDECREF(report.breaks);
        Py_XDECREF(report.delegated);
        results = ws_show_modes(&hiding, results);
    }
    Py_XDECREF(entry);
    return results;
}

PyObject *ws_placeholder_backward(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    return backward_for_engine(args, count, false);
}

PyObject *ws_repeat_backward(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    return backward_for_engine(args, count, true);
}
