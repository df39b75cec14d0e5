#include "capture/tape/tape.h"

#include <structmember.h>

#include "capture/tape/derivative.h"
#include "capture/tape/strides.h"
#include "ir/build.h"

static uint64_t last_order;

static void unlink_entry(ws_entry *entry)
{
    if (!entry->link) return;
    *entry->link = entry->next;
    if (entry->next) entry->next->link = entry->link;
    entry->link = NULL;
}

void ws_entry_end_walk(ws_entry *entry)
{
    for (int i = 0; i < entry->template->output_count; i++) {
        entry->cotangents[i].value = WS_NONE;
        Py_CLEAR(entry->cotangents[i].tensor);
    }
    Py_CLEAR(entry->unpacked);
    Py_CLEAR(entry->strides);
    entry->visited = entry->needed = entry->is_target = entry->is_partial = false;
}

static void drop_tensors(ws_entry *entry)
{
    for (int i = 0; i < entry->template->source_count; i++) {
        Py_CLEAR(entry->held[i].tensor);
        Py_CLEAR(entry->held[i].twin);
        Py_CLEAR(entry->held[i].values);
    }
    Py_CLEAR(entry->stash);
    Py_CLEAR(entry->intermediates);
}

void ws_entry_release(ws_entry *entry)
{
    if (!entry->template->frees || (entry->is_partial && entry->template->may_split)) return;
    entry->released = true;
    drop_tensors(entry);
}

static void entry_dealloc(ws_entry *entry)
{
    unlink_entry(entry);
    if (entry->template) {
        ws_entry_end_walk(entry);
        drop_tensors(entry);
        for (int i = 0; i < entry->template->source_count; i++)
            Py_XDECREF(entry->held[i].edge.leaf);
        Py_DECREF(entry->template);
    }
    PyMem_Free(entry->held);
    Py_TYPE(entry)->tp_free(entry);
}

static PyMemberDef members[] = {{"released", T_BOOL, offsetof(ws_entry, released), READONLY, NULL}, {0}};

PyTypeObject ws_entry_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "wholestep._core.Entry",
    .tp_basicsize = sizeof(ws_entry),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)entry_dealloc,
    .tp_members = members,
};

static ws_entry *entry_new(ws_session *session, ws_template *template)
{
    size_t held = (size_t)template->source_count * sizeof(ws_saved_input);
    size_t cotangents = (size_t)template->output_count * sizeof(ws_operand_ref);
    ws_entry *entry = (ws_entry *)PyType_GenericAlloc(&ws_entry_type, 0);
    char *memory =
        entry ? ws_allocate(1, held + cotangents + (size_t)template->scalar_count * sizeof(ws_scalar_ref))
              : NULL;
    if (!memory) {
        Py_XDECREF(entry);
        return NULL;
    }
    entry->held = (void *)memory;
    entry->cotangents = (void *)(memory + held);
    entry->scalars = (void *)(memory + held + cotangents);
    entry->template = (ws_template *)Py_NewRef(template);
    entry->serial = session->serial;
    entry->epoch = session->epoch;
    entry->order = ++last_order;
    entry->start = session->pasted_at;
    entry->length = ws_count(&session->graph);
    ws_entry_end_walk(entry);
    return entry;
}

ws_entry *ws_entry_like(const ws_entry *model)
{
    static ws_session none;
    ws_entry *entry = entry_new(&none, model->template);
    if (entry)
        memcpy(entry->scalars, model->scalars,
               (size_t)model->template->scalar_count * sizeof *entry->scalars);
    return entry;
}

static int output_number(PyObject *tensor)
{
    PyObject *number = PyObject_GetAttr(tensor, ws_names.output_nr);
    int value = number ? (int)PyLong_AsLong(number) : -1;
    Py_XDECREF(number);
    return value;
}

/* The placeholder's outputs are the entry's differentiable ones. */
static int nth_differentiable(const ws_template *template, int number)
{
    int output = 0;
    while (!template->outputs[output].differentiable || number--)
        output++;
    return output;
}

int ws_entry_of(const ws_session *session, PyObject *node, ws_entry **entry)
{
    if ((PyObject *)Py_TYPE(node) == ws_py_autograd.PlaceholderNode) {
        if (ws_steal_status((PyObject *)(*entry = (ws_entry *)PyObject_GetAttr(node, ws_names.entry))))
            return -1;
    } else {
        int view = ws_map_get(&session->view_index, node);
        *entry = view < 0 ? NULL : session->views.items[view].entry;
    }
    if (*entry && (*entry)->serial != session->serial) *entry = NULL;
    return 0;
}

int ws_output_of(const ws_session *session, PyObject *node, const ws_entry *entry, int number)
{
    if (entry->template->output_count == 1) return 0;
    return entry->node ? nth_differentiable(entry->template, number)
                       : session->views.items[ws_map_get(&session->view_index, node)].first_output + number;
}

static int edge_to_node(ws_session *session, PyObject *tensor, PyObject *node, ws_edge *edge)
{
    if (ws_entry_of(session, node, &edge->entry)) return -1;
    if (!edge->entry) return 0;
    int number = edge->entry->template->output_count == 1 ? 0 : output_number(tensor);
    if (number < 0) return -1;
    edge->output = ws_output_of(session, node, edge->entry, number);
    return 0;
}

int ws_edge_of(ws_session *session, PyObject *tensor, ws_edge *edge)
{
    *edge = (ws_edge){0};
    PyObject *node = PyObject_GetAttr(tensor, ws_names.grad_fn);
    if (!node) return -1;
    int status = node == Py_None ? 0 : edge_to_node(session, tensor, node, edge);
    if (node == Py_None) edge->leaf = tensor;
    Py_DECREF(node);
    return status;
}

static int connect(ws_session *session, ws_saved_input *held, PyObject *tensor, bool *meets_leaf)
{
    if (ws_edge_of(session, tensor, &held->edge)) return -1;
    Py_XINCREF(held->edge.leaf);
    *meets_leaf |= held->edge.leaf != NULL;
    return 0;
}

/* A hook on a leaf's AccumulateGrad node lasts only while someone holds that node, which its count shows.
 * A view call may have made a chain of nodes. */
static int look_for_hooks(ws_session *session, PyObject *node, bool is_chain) /* NOLINT(misc-no-recursion) */
{
    PyObject *edges = PyObject_GetAttr(node, ws_names.next_functions);
    int status = edges ? 0 : -1;
    for (Py_ssize_t i = 0; !status && i < PyTuple_GET_SIZE(edges); i++) {
        PyObject *next = PyTuple_GET_ITEM(PyTuple_GET_ITEM(edges, i), 0);
        if ((PyObject *)Py_TYPE(next) == ws_py_autograd.AccumulateGrad)
            session->hooked |= Py_REFCNT(next) > PyLong_AsSsize_t(ws_py_autograd.unheld_node_references);
        else if (is_chain && next != Py_None)
            status = look_for_hooks(session, next, true);
    }
    Py_XDECREF(edges);
    return status;
}

/* A differentiable source is kept for its history, if a second derivative can lead back to it. */
static int hold(ws_saved_input *held, const ws_source *source, const ws_operand_ref *given, bool is_fused)
{
    held->value = given->value;
    bool is_saved = source->saved || (source->object && source->needed);
    bool is_kept = is_saved || ((source->needed || is_fused) && source->differentiable) ||
                   (source->may_be_saved && given->tensor);
    if (source->written || !is_kept) return 0;
    held->tensor = Py_NewRef(given->tensor);
    held->version = ws_version(given->tensor);
    if (!is_saved || !source->needed) return 0;
    held->values =
        source->aliased ? PyObject_CallOneArg(ws_py_torch.detach, given->tensor) : Py_NewRef(given->tensor);
    return held->values ? 0 : -1;
}

/* Eager lets the step overwrite an argument that it does not save, though a second derivative of ours leads
 * back to it. */
int ws_keep_history(ws_entry *entry, int source)
{
    ws_saved_input *held = &entry->held[source];
    const ws_source *known = &entry->template->sources[source];
    if (!held->tensor || held->edge.leaf || known->saved || !known->differentiable ||
        !entry->template->eager_nodes)
        return 0;
    ws_tensor_desc
        layout; /* nothing can write to an expanded tensor, such as a region's carrier of gradients */
    if (entry->template->stand_ins && ws_read_layout(held->tensor, &layout) &&
        ws_span(&layout) == ws_dtypes[layout.dtype].bytes && ws_shape_elements(&layout.shape) > 1)
        return 0;
    return (held->twin = PyObject_CallOneArg(ws_py_autograd.twin_of, held->tensor)) ? 0 : -1;
}

int ws_tape_call(ws_session *session, ws_template *template, const ws_operand_ref *sources,
                 const ws_scalar_ref *scalars, PyObject *const *outputs)
{
    ws_entry *entry = entry_new(session, template);
    PyObject **arguments = entry ? ws_allocate((size_t)template->source_count + 1, sizeof *arguments) : NULL;
    int status = arguments ? 0 : -1;
    size_t count = 1;
    bool meets_leaf = false;
    for (int i = 0; !status && i < template->source_count; i++) {
        const ws_source *source = &template->sources[i];
        if (ws_is_placeholder_input(source)) arguments[count++] = sources[i].tensor;
        status = hold(&entry->held[i], source, &sources[i], template->stand_ins);
        if (!status && source->differentiable)
            status = connect(session, &entry->held[i], sources[i].tensor, &meets_leaf);
        if (!status) status = ws_keep_history(entry, i);
    }
    if (!status) {
        memcpy(entry->scalars, scalars, (size_t)template->scalar_count * sizeof *scalars);
        if ((entry->next = session->entries)) entry->next->link = &entry->next;
        *(entry->link = &session->entries) = entry;
        entry->outputs = outputs;
        arguments[0] = (PyObject *)entry;
        status =
            ws_steal_status(PyObject_Vectorcall(ws_py_autograd.apply_placeholder, arguments, count, NULL));
        entry->outputs = NULL;
    }
    if (!status && meets_leaf) status = look_for_hooks(session, entry->node, false);
    PyMem_Free((void *)arguments);
    Py_XDECREF(entry);
    return status;
}

static int write_output(ws_session *session, const ws_template_output *output, PyObject *object,
                        PyObject **bumped)
{
    ws_tensor tensor;
    if (ws_require_tensor(object, &tensor) ||
        ws_write(session, &tensor, session->renamed.items[output->node]))
        return -1;
    if (!output->bumps_version || output->differentiable) return 0; /* the placeholder bumps those */
    return ws_append_item(bumped, object);
}

int ws_apply(ws_session *session, ws_template *template, const ws_operand_ref *sources,
             const ws_scalar_ref *scalars, const ws_tensor_desc *layouts, PyObject **outputs)
{
    PyObject *bumped = NULL;
    int status = ws_paste(session, template, sources, scalars);
    for (int i = 0; !status && i < template->output_count; i++) {
        const ws_template_output *output = &template->outputs[i];
        if (output->argument == WS_NONE) {
            outputs[i] = ws_new_pending(session, layouts ? &layouts[i] : &output->layout,
                                        session->renamed.items[output->node]);
            status = outputs[i] ? 0 : -1;
        } else {
            outputs[i] = Py_NewRef(sources[output->argument].tensor);
            status = write_output(session, output, outputs[i], &bumped);
        }
    }
    if (!status && bumped) status = ws_bump_versions(bumped);
    Py_XDECREF(bumped);
    return !status && template->differentiable ? ws_tape_call(session, template, sources, scalars, outputs)
                                               : status;
}

typedef enum { RETURNED, DIRTY, SAVED } role;

static PyObject *outputs_with_role(const ws_entry *entry, role wanted)
{
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < entry->template->output_count; i++) {
        const ws_template_output *output = &entry->template->outputs[i];
        bool has_role = wanted == SAVED
                            ? output->saved
                            : output->differentiable && (wanted == RETURNED || output->argument != WS_NONE);
        if (has_role && PyList_Append(list, entry->outputs[i])) Py_CLEAR(list);
    }
    if (list) Py_SETREF(list, PyList_AsTuple(list));
    return list;
}

static int mark(PyObject *node, PyObject *name, const ws_entry *entry, role wanted)
{
    PyObject *tensors = outputs_with_role(entry, wanted);
    int status = tensors ? PyObject_SetAttr(node, name, tensors) : -1;
    Py_XDECREF(tensors);
    return status;
}

PyObject *ws_placeholder_forward(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count < 2 || !Py_IS_TYPE(args[1], &ws_entry_type) || !((ws_entry *)args[1])->outputs)
        return PyErr_Format(PyExc_TypeError, "only wholestep can apply its placeholder");
    ws_entry *entry = (ws_entry *)args[1];
    const ws_template *template = entry->template;
    PyObject *node = entry->node = args[0];
    for (int i = 0; i < template->output_count; i++)
        entry->saves_outputs |= template->outputs[i].saved;
    if (PyObject_SetAttr(node, ws_names.entry, args[1]) ||
        PyObject_SetAttr(node, ws_names.materialize_grads, Py_False) ||
        (template->writes && entry->serial && mark(node, ws_names.dirty_tensors, entry, DIRTY)) ||
        (entry->saves_outputs && mark(node, ws_names.to_save, entry, SAVED)))
        return NULL;
    return template->output_count == 1 ? Py_NewRef(entry->outputs[0]) : outputs_with_role(entry, RETURNED);
}

static int add_view_node(ws_session *session, ws_entry *entry, int output, PyObject *tensor, bool meets_leaf)
{
    PyObject *node = PyObject_GetAttr(tensor, ws_names.grad_fn);
    if (!node || node == Py_None || ws_map_get(&session->view_index, node) >= 0) return ws_steal_status(node);
    int number = entry->template->output_count == 1 ? 0 : output_number(tensor);
    if (number < 0 || !WS_PUSH(session->views, (ws_view_node){node, entry, output - number})) {
        Py_DECREF(node);
        return number < 0 ? -1 : ws_no_memory();
    }
    Py_INCREF(entry);
    if (!ws_map_put(&session->view_index, node, (int)session->views.count - 1)) return ws_no_memory();
    return meets_leaf ? look_for_hooks(session, node, true) : 0;
}

int ws_tape_views(ws_session *session, ws_template *template, PyObject *const *sources,
                  PyObject *const *outputs)
{
    ws_entry *entry = entry_new(session, template);
    int status = entry ? 0 : -1;
    bool meets_leaf = false;
    for (int i = 0; !status && i < template->source_count; i++)
        if (template->sources[i].differentiable)
            status = connect(session, &entry->held[i], sources[i], &meets_leaf);
    for (int i = 0; !status && i < template->output_count; i++)
        if (template->outputs[i].differentiable)
            status = add_view_node(session, entry, i, outputs[i], meets_leaf);
    Py_XDECREF(entry);
    return status;
}

static int require_still_attached(const ws_saved_input *held, const ws_source *source)
{
    if (!held->tensor || held->edge.leaf || !source->saved || source->aliased || !source->differentiable)
        return 0;
    int is_leaf = ws_steal_bool(PyObject_GetAttr(held->tensor, ws_names.is_leaf));
    if (is_leaf > 0)
        PyErr_SetString(
            PyExc_RuntimeError,
            "Trying to use a saved tensor that has been detached in-place. Use detach() instead.");
    return is_leaf ? -1 : 0;
}

static int require_unchanged(const ws_saved_input *held, const ws_source *source)
{
    int64_t version = held->tensor && source->saved ? ws_version(held->tensor) : held->version;
    if (version == held->version) return 0;
    PyErr_Format(PyExc_RuntimeError,
                 "one of the variables needed for gradient computation has been modified by an inplace "
                 "operation: it is at version %lld; expected version %lld instead.",
                 (long long)version, (long long)held->version);
    return -1;
}

int ws_entry_unpack(ws_entry *entry)
{
    if (entry->released) {
        PyErr_SetString(
            PyExc_RuntimeError,
            "Trying to backward through the graph a second time, but what it saved has been freed. "
            "Pass retain_graph=True to the first call of backward() or autograd.grad().");
        return -1;
    }
    for (int i = 0; !entry->is_partial && i < entry->template->source_count; i++) {
        const ws_source *source = &entry->template->sources[i];
        if (require_still_attached(&entry->held[i], source) || require_unchanged(&entry->held[i], source))
            return -1;
    }
    if (entry->saves_outputs)
        Py_XSETREF(entry->unpacked, PyObject_GetAttr(entry->node, ws_names.saved_tensors));
    return !entry->saves_outputs || entry->unpacked ? 0 : -1;
}

/* A second derivative reaches an unsaved source through a tensor, whose history must be the one it had. */
static int find_history(const ws_saved_input *held, ws_operand_ref *given)
{
    if (held->edge.leaf || (held->tensor && ws_version(held->tensor) == held->version)) return 0;
    if ((given->tensor = held->twin)) return 0;
    PyErr_SetString(PyExc_RuntimeError,
                    "wholestep cannot create a graph through a call whose argument was changed "
                    "in place afterwards. Change a copy of it instead.");
    return -1;
}

/* For a source that has no tensor, and no node in this graph. */
static int fetch_lost_value(ws_session *session, const ws_entry *entry, int number, ws_id *value)
{
    const ws_source *source = &entry->template->sources[number];
    ws_tensor_desc layout = source->layout;
    if ((layout.data = entry->held[number].stashed))
        *value = ws_read_private(session, entry->stash, &layout);
    else if (entry->template->stand_ins && !source->needed) /* it only carries gradients */
        *value = ws_full(&session->graph, layout.dtype, &layout.shape, 0);
    else
        PyErr_SetString(PyExc_RuntimeError, "backward reached a forward pass that did not finish");
    return PyErr_Occurred() ? -1 : 0;
}

static int fetch_source(ws_session *session, const ws_entry *entry, const ws_source *source,
                        ws_operand_ref *given)
{
    const ws_template *call = entry->template;
    int output = source->origin - call->source_count;
    PyObject *values = NULL;
    if (output >= 2 * call->output_count && entry->intermediates) {
        PyObject *origin = PyLong_FromLong(source->origin);
        values = origin ? PyObject_GetItem(entry->intermediates, origin) : NULL;
        Py_XDECREF(origin);
        if (ws_steal_status(values)) return -1;
    } else if (output >= 2 * call->output_count) {
        *given = (ws_operand_ref){entry->start + output - 2 * call->output_count, NULL};
    } else if (output >= call->output_count) {
        *given = entry->cotangents[output - call->output_count];
        values = given->tensor;
    } else if (output >= 0) {
        int place = 0;
        for (int i = 0; i < output; i++)
            place += call->outputs[i].saved;
        values = given->tensor = PyTuple_GET_ITEM(entry->unpacked, place);
    } else {
        const ws_saved_input *held = &entry->held[source->origin];
        *given = (ws_operand_ref){held->value, held->tensor};
        values = held->values;
        if (source->differentiable && find_history(held, given)) return -1;
        if (entry->is_partial && require_unchanged(held, &call->sources[source->origin])) return -1;
        if (!values && (entry->epoch != session->epoch || held->value == WS_NONE))
            return fetch_lost_value(session, entry, source->origin, &given->value);
    }
    if (!values) return 0;
    ws_tensor tensor;
    if (ws_require_tensor(values, &tensor)) return -1;
    if (tensor.layout.dtype != source->layout.dtype ||
        !ws_shape_equal(&tensor.layout.shape, &source->layout.shape)) {
        PyErr_SetString(PyExc_RuntimeError, "a tensor that backward needs has changed its shape or dtype");
        return -1;
    }
    return (given->value = ws_read(session, &tensor)) == WS_NONE ? -1 : 0;
}

/* Eager saves the argument itself, so one that was frozen during the call and is no longer takes part in a
 * second derivative. */
static int note_sources_tracked_since(const ws_entry *entry, char *request)
{
    for (int i = 0; i < entry->template->source_count; i++) {
        const ws_source *source = &entry->template->sources[i];
        if (source->differentiable || !source->saved || source->aliased || source->stands_in ||
            !entry->held[i].tensor)
            continue;
        int tracked = ws_requires_grad(entry->held[i].tensor);
        if (tracked < 0) return -1;
        if (tracked) request[i] |= WS_TRACKED_SINCE;
    }
    return 0;
}

static ws_template *choose_derivative(const ws_session *session, ws_entry *entry, char *request,
                                      bool create_graph)
{
    ws_template *call = entry->template;
    char *cotangents = request + call->source_count;
    if (create_graph && note_sources_tracked_since(entry, request)) return NULL;
    for (int i = 0; i < call->output_count; i++) {
        const ws_operand_ref *given = &entry->cotangents[i];
        int tracked = create_graph && given->tensor ? ws_requires_grad(given->tensor) : 0;
        if (tracked < 0) return NULL;
        cotangents[i] = (char)(tracked                                    ? WS_DIFFERENTIABLE_COTANGENT
                               : given->tensor || given->value != WS_NONE ? WS_COTANGENT
                                                                          : WS_NO_COTANGENT);
    }
    cotangents[call->output_count] =
        (char)(create_graph ? WS_CREATING_A_GRAPH
               : entry->has_intermediates ||
                       ((call->saved_nodes || call->stand_ins) && entry->epoch == session->epoch)
                   ? WS_IN_THE_SAME_GRAPH
                   : WS_IN_ANOTHER_GRAPH);
    return ws_derivative(call, request);
}

static int lay_out_gradients(const ws_template *call, const ws_template *derivative, PyObject *answer,
                             ws_tensor_desc *layouts)
{
    int status = 0;
    for (int i = 0; !status && i < derivative->output_count; i++) {
        PyObject *strides = ws_gradient_strides(call, answer, derivative->outputs[i].origin);
        layouts[i] = derivative->outputs[i].layout;
        status = strides ? ws_lay_out_gradient(&layouts[i], strides) : -1;
        Py_XDECREF(strides);
    }
    return status;
}

static int record_derivative(ws_session *session, ws_entry *entry, ws_template *derivative, PyObject *strides,
                             ws_operand_ref *gradients)
{
    size_t sources = (size_t)derivative->source_count, scalars = (size_t)derivative->scalar_count;
    size_t outputs = (size_t)derivative->output_count;
    ws_operand_ref *given =
        ws_allocate(1, sources * sizeof *given + scalars * sizeof(ws_scalar_ref) +
                           outputs * (sizeof(void *) + (strides ? sizeof(ws_tensor_desc) : 0)));
    if (!given) return -1;
    ws_scalar_ref *numbers = (void *)(given + sources);
    PyObject **tensors = (void *)(numbers + scalars);
    ws_tensor_desc *layouts = (void *)(tensors + outputs);
    int status = strides ? lay_out_gradients(entry->template, derivative, strides, layouts) : 0;
    for (size_t i = 0; !status && i < sources; i++)
        status = fetch_source(session, entry, &derivative->sources[i], &given[i]);
    for (size_t i = 0; i < scalars; i++) {
        numbers[i] = entry->scalars[i];
        if (entry->epoch != session->epoch) numbers[i].value = ws_add_scalar(session, numbers[i].number);
    }
    if (!status)
        status = strides ? ws_apply(session, derivative, given, numbers, layouts, tensors)
                         : ws_paste(session, derivative, given, numbers);
    for (size_t i = 0; i < outputs; i++) {
        const ws_template_output *output = &derivative->outputs[i];
        if (status)
            Py_XDECREF(tensors[i]);
        else
            gradients[output->origin] =
                (ws_operand_ref){strides ? WS_NONE : session->renamed.items[output->node], tensors[i]};
    }
    PyMem_Free(given);
    return status;
}

int ws_entry_reverse(ws_session *session, ws_entry *entry, char *request, bool create_graph,
                     PyObject *strides, ws_operand_ref *gradients)
{
    bool flows = false;
    for (int i = 0; i < entry->template->source_count; i++)
        gradients[i] = (ws_operand_ref){WS_NONE, NULL};
    for (int i = 0; i < entry->template->output_count; i++)
        flows |= entry->cotangents[i].tensor || entry->cotangents[i].value != WS_NONE;
    int status = 0;
    if (flows) {
        ws_template *derivative = choose_derivative(session, entry, request, create_graph);
        status = derivative ? record_derivative(session, entry, derivative, strides, gradients) : -1;
        if (!status) WS_NOTIFY(session, derived, entry->epoch, entry->length);
        if (PyErr_Occurred()) status = -1;
    }
    bool is_partial = entry->is_partial;
    ws_entry_end_walk(entry);
    entry->is_partial = is_partial; /* for its release */
    return status;
}

/* Frees what a placeholder saved, as the engine would, by packing each tensor into its id. No Python code
 * runs here, so neither can a signal's handler. */
int ws_entry_forget_outputs(ws_entry *entry)
{
    if (!entry->released || !entry->saves_outputs) return 0;
    entry->saves_outputs = false;
    PyObject *saved = PyObject_GetAttr(entry->node, ws_names._raw_saved_tensors);
    int status = saved ? 0 : -1;
    for (Py_ssize_t i = 0; !status && i < PyTuple_GET_SIZE(saved); i++)
        status = ws_steal_status(PyObject_CallMethodObjArgs(
            PyTuple_GET_ITEM(saved, i), ws_names.register_hooks, ws_py_builtins.id, ws_py_builtins.id, NULL));
    Py_XDECREF(saved);
    if (!status || !PyErr_ExceptionMatches(PyExc_RuntimeError)) return status;
    PyErr_Clear(); /* they are freed, or hooked, already */
    return 0;
}

static bool is_needed(const ws_entry *entry, const ws_source *source)
{
    return source->needed || (source->is_intermediate && entry->has_intermediates);
}

static size_t bytes_to_stash(const ws_entry *entry, int number, int device)
{
    enum { ALIGNMENT = 64, LARGEST = 1 << 20 };
    const ws_source *source = &entry->template->sources[number];
    if (!is_needed(entry, source) || entry->held[number].values || source->layout.device != device) return 0;
    size_t bytes = ws_span(&source->layout);
    return bytes > LARGEST ? 0 : (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static int stash_values(ws_session *session, ws_entry *entry)
{
    const ws_template *template = entry->template;
    ws_tensor_desc whole = {
        .dtype = WS_U8, .shape.rank = 1, .strides = {1}, .device = template->outputs[0].layout.device};
    for (int i = 0; i < template->source_count; i++)
        whole.shape.sizes[0] += (int64_t)bytes_to_stash(entry, i, whole.device);
    if (!whole.shape.sizes[0]) return 0;
    PyObject *tensor = ws_new_tensor(&whole);
    int storage = tensor ? ws_track_private(session, tensor, &entry->stash) : -1;
    Py_XDECREF(tensor);
    char *next = whole.data;
    for (int i = 0; storage >= 0 && i < template->source_count; i++) {
        size_t bytes = bytes_to_stash(entry, i, whole.device);
        if (!bytes) continue;
        ws_tensor_desc layout = template->sources[i].layout;
        layout.data = entry->held[i].stashed = next;
        next += bytes;
        if (ws_write_private(session, storage, &layout, entry->held[i].value)) return -1;
    }
    return storage < 0 ? -1 : 0;
}

static int keep_intermediates(ws_session *session, ws_entry *entry)
{
    ws_template *call = entry->template;
    const ws_template *derivative = ws_full_derivative(call, WS_IN_THE_SAME_GRAPH);
    if (!derivative || !(entry->intermediates = PyDict_New())) return -1;
    for (int i = 0; i < derivative->source_count; i++) {
        ws_source source = derivative->sources[i];
        int pasted = source.origin - call->source_count - 2 * call->output_count;
        if (pasted < 0) continue;
        ws_row_major(&source.layout.shape, source.layout.strides);
        source.layout.device = call->outputs[0].layout.device;
        PyObject *item = Py_BuildValue("iN", source.origin,
                                       ws_new_pending(session, &source.layout, entry->start + pasted));
        int status =
            item ? PyDict_SetItem(entry->intermediates, PyTuple_GET_ITEM(item, 0), PyTuple_GET_ITEM(item, 1))
                 : -1;
        Py_XDECREF(item);
        if (status) return -1;
    }
    return 0;
}

static int prepare_entry(ws_session *session, ws_entry *entry)
{
    if (entry->released) return ws_entry_forget_outputs(entry);
    if (entry->epoch != session->epoch) return 0;
    const ws_template *template = entry->template;
    /* Computing them again is right only while their sources stay as they were. */
    entry->has_intermediates = (session->is_provisional || session->runner->uses_data) &&
                               (template->saved_nodes || template->stand_ins);
    if (template->stand_ins ? stash_values(session, entry)
                            : entry->has_intermediates && keep_intermediates(session, entry))
        return -1;
    for (int i = 0; i < entry->template->source_count; i++) {
        const ws_source *source = &entry->template->sources[i];
        ws_saved_input *held = &entry->held[i];
        /* Its new history may lead back here, in a cycle that no collector can see. */
        if (held->tensor && !source->saved && !source->object && !held->edge.leaf &&
            (held->has_changed = ws_has_changed(held)))
            Py_CLEAR(held->tensor);
        if (is_needed(entry, source) && !held->values && !held->stashed &&
            !(held->values = ws_new_pending(session, &source->layout, held->value)))
            return -1;
    }
    return 0;
}

int ws_tape_prepare_flush(ws_session *session)
{
    /* Each entry is unlinked first, since preparing it may free others. */
    while (session->entries) {
        ws_entry *entry = session->entries;
        unlink_entry(entry);
        PyObject *node = Py_XNewRef(entry->node);
        int status = node ? prepare_entry(session, entry) : 0;
        Py_XDECREF(node);
        if (status) return -1;
    }
    return 0;
}

void ws_tape_drop_views(ws_session *session)
{
    ws_map_clear(&session->view_index);
    while (session->views.count) {
        ws_view_node view = session->views.items[--session->views.count];
        Py_DECREF(view.entry);
        Py_DECREF(view.node);
    }
}

void ws_tape_close(ws_session *session)
{
    while (session->entries)
        unlink_entry(session->entries);
}
