#include "capture/tape/fused.h"

#include "capture/tape/derivative.h"
#include "ir/build.h"

typedef struct {
    const ws_graph *region;
    ws_template *fused;
    int inputs;
    int *source_of;          /* by node of the region: the source that has its value, or 0 */
    WS_ARRAY(int) stand_ins; /* by node of the template, as far as any is set */
    WS_ARRAY(ws_id) outputs; /* of each call in turn */
    WS_ARRAY(size_t) firsts; /* where each call's are */
    /* Of the call in hand, by node: its copy in the template, and the same value in the region. */
    ws_id *copies, *values;
} fusion;

static const ws_entry *entry_of(PyObject *call)
{
    return (ws_entry *)PyTuple_GET_ITEM(call, 0);
}

static int number_at(PyObject *numbers, Py_ssize_t index)
{
    return (int)PyLong_AsLong(PyTuple_GET_ITEM(numbers, index));
}

static ws_source *define_source(fusion *work, int number, const ws_tensor_desc *layout)
{
    ws_source *source = &work->fused->sources[number];
    if (source->node != WS_NONE) return source;
    source->layout = *layout;
    source->node = ws_input(&work->fused->graph, number, layout->dtype, &layout->shape, NULL);
    return source;
}

/* Values that differ only in shape share a source, and so are stored once. */
static int value_source(fusion *work, ws_id value, int device, bool is_intermediate)
{
    while (ws_only_renames(work->region, value))
        value = ws_operand(work->region, value, 0);
    if (!work->source_of[value]) {
        ws_tensor_desc layout = {.dtype = ws_dtype_of(work->region, value),
                                 .shape = ws_shape_of(work->region, value),
                                 .device = device};
        ws_row_major(&layout.shape, layout.strides);
        ws_source *source =
            define_source(work, work->source_of[value] = work->fused->source_count++, &layout);
        source->origin = value;
        source->is_intermediate = true;
    }
    work->fused->sources[work->source_of[value]].is_intermediate &= is_intermediate;
    return work->source_of[value];
}

static int tensor_source(fusion *work, int tensor, const ws_tensor_desc *layout, bool aliased, bool stands_in)
{
    ws_source *source = define_source(work, work->inputs + tensor, layout);
    source->saved = true;
    source->aliased = aliased;
    source->stands_in = stands_in;
    return work->inputs + tensor;
}

static void set_stand_in(fusion *work, ws_id node, int source)
{
    ws_graph *graph = &work->fused->graph;
    while (!graph->failed && work->stand_ins.count <= (size_t)node)
        graph->failed = !WS_PUSH(work->stand_ins, WS_NONE);
    if (!graph->failed && ws_op_of(graph, node) != WS_INPUT && work->stand_ins.items[node] == WS_NONE)
        work->stand_ins.items[node] = source;
}

static ws_id wire_source(fusion *work, const ws_entry *entry, int number, PyObject *link)
{
    ws_graph *graph = &work->fused->graph;
    const ws_source *source = &entry->template->sources[number];
    const ws_tensor_desc *layout = &source->layout;
    int call = number_at(link, 0), output = number_at(link, 1), tensor = number_at(link, 2), given = WS_NONE;
    if (tensor != WS_NONE)
        given = tensor_source(work, tensor, layout, source->aliased, source->differentiable);
    else if (source->needed && !entry->template->is_view)
        given = value_source(work, entry->held[number].value, layout->device, false);
    if (!source->differentiable)
        return given == WS_NONE ? ws_full(graph, layout->dtype, &layout->shape, 0)
                                : ws_reshape(graph, work->fused->sources[given].node, &layout->shape);
    if (call == WS_NONE) define_source(work, output, layout)->differentiable = true;
    ws_id from = call == WS_NONE ? work->fused->sources[output].node
                                 : work->outputs.items[work->firsts.items[call] + (size_t)output];
    /* This changes nothing, but no rule looks through it. */
    ws_id copy = ws_shaped(graph, WS_CAST, layout->dtype, &layout->shape, 1, &from, NULL);
    if (given != WS_NONE) set_stand_in(work, copy, given);
    return copy;
}

/* Sets `values`. An entry's nodes lie together, in the template's order. */
static void locate_values(fusion *work, const ws_entry *entry)
{
    const ws_graph *own = &entry->template->graph;
    for (ws_id id = 0, next = entry->start; id < ws_count(own); id++) {
        ws_op op = ws_op_of(own, id);
        work->values[id] = op == WS_INPUT    ? entry->held[ws_attrs(own, id)[0]].value
                           : op == WS_SCALAR ? entry->scalars[ws_attrs(own, id)[0]].value
                                             : next++;
    }
}

/* Sets `saved`, by node, to the sources that have what the call's derivative reads besides its own sources.
 */
static int find_saved_values(fusion *work, const ws_entry *entry, PyObject *tensors, int *saved)
{
    ws_template *template = entry->template;
    for (int i = 0; i < template->output_count; i++) {
        const ws_template_output *output = &template->outputs[i];
        int tensor = number_at(tensors, i);
        if (!output->saved) continue;
        saved[output->node] =
            tensor == WS_NONE ? value_source(work, work->values[output->node], output->layout.device, false)
                              : tensor_source(work, tensor, &output->layout, false, true);
    }
    const ws_template *derivative =
        template->saved_nodes ? ws_full_derivative(template, WS_IN_THE_SAME_GRAPH) : NULL;
    for (int i = 0; derivative && i < derivative->source_count; i++) {
        int pasted = derivative->sources[i].origin - template->source_count - 2 * template->output_count;
        for (ws_id id = 0; pasted >= 0 && id < ws_count(&template->graph); id++)
            if (work->values[id] == entry->start + pasted && !saved[id])
                saved[id] = value_source(work, work->values[id], template->outputs[0].layout.device, true);
    }
    return PyErr_Occurred() ? -1 : 0;
}

static ws_id copy_scalar(fusion *work, ws_id value)
{
    work->fused->scalars[work->fused->scalar_count].argument = value;
    return ws_scalar(&work->fused->graph, work->fused->scalar_count++);
}

static int add_call(fusion *work, PyObject *call)
{
    const ws_entry *entry = entry_of(call);
    const ws_template *template = entry->template;
    const ws_graph *own = &template->graph;
    size_t count = own->nodes.count;
    if (!(work->copies = ws_allocate(3 * count, sizeof *work->copies))) return -1;
    work->values = work->copies + count;
    int *saved = work->values + count;
    if (!template->is_view) locate_values(work, entry);
    int status = template->is_view ? 0 : find_saved_values(work, entry, PyTuple_GET_ITEM(call, 2), saved);
    for (ws_id id = 0; !status && id < ws_count(own); id++) {
        ws_op op = ws_op_of(own, id);
        int slot = op == WS_INPUT ? (int)ws_attrs(own, id)[0] : WS_NONE;
        work->copies[id] =
            op == WS_INPUT ? wire_source(work, entry, slot, PyTuple_GET_ITEM(PyTuple_GET_ITEM(call, 1), slot))
            : op == WS_SCALAR ? copy_scalar(work, work->values[id])
                              : ws_append_copy(&work->fused->graph, own, id, work->copies);
        if (saved[id]) set_stand_in(work, work->copies[id], saved[id]);
    }
    work->fused->frees |= template->frees;
    bool has_room = WS_PUSH(work->firsts, work->outputs.count);
    for (int i = 0; has_room && i < template->output_count; i++)
        has_room = WS_PUSH(work->outputs, work->copies[template->outputs[i].node]);
    PyMem_Free(work->copies);
    return status || (has_room && !work->fused->graph.failed) ? status : ws_no_memory();
}

/* Whether the calls branch, on the way back from the last, before any of them frees what it saved. */
static bool may_split(PyObject *calls)
{
    for (int at = (int)PyList_GET_SIZE(calls) - 1; at != WS_NONE;) {
        PyObject *call = PyList_GET_ITEM(calls, at);
        const ws_template *template = entry_of(call)->template;
        if (template->frees) return false;
        at = WS_NONE;
        for (int i = 0, edges = 0; i < template->source_count; i++) {
            if (!template->sources[i].differentiable) continue;
            if (edges++) return true;
            at = number_at(PyTuple_GET_ITEM(PyTuple_GET_ITEM(call, 1), i), 0);
        }
    }
    return false;
}

static int conclude(fusion *work, PyObject *calls)
{
    ws_template *fused = work->fused;
    const ws_template *last = entry_of(PyList_GET_ITEM(calls, PyList_GET_SIZE(calls) - 1))->template;
    const ws_id *nodes = work->outputs.items + work->outputs.count - last->output_count;
    for (int i = 0; i < last->output_count; i++)
        if (last->outputs[i].differentiable)
            fused->outputs[fused->output_count++] = (ws_template_output){.node = nodes[i],
                                                                         .layout = last->outputs[i].layout,
                                                                         .argument = WS_NONE,
                                                                         .differentiable = true};
    fused->differentiable = true;
    fused->may_split = may_split(calls);
    if (ws_allow_stand_ins(fused, fused->graph.nodes.count)) return -1;
    for (size_t id = 0; id < work->stand_ins.count; id++)
        fused->stand_ins[id] = work->stand_ins.items[id];
    return ws_prepare_derivative(fused);
}

/* With room for as many sources and scalars as it could come to have, and only the first sources counted. */
static ws_template *allocate_template(PyObject *calls, int tensors)
{
    int sources = tensors, outputs = 0, nodes = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(calls); i++) {
        const ws_template *template = entry_of(PyList_GET_ITEM(calls, i))->template;
        outputs = template->output_count;
        nodes += ws_count(&template->graph);
        sources += template->source_count + (template->saved_nodes ? ws_count(&template->graph) : outputs);
    }
    ws_template *fused = ws_template_new(sources, outputs, nodes);
    if (!fused) return NULL;
    for (int i = 0; i < sources; i++)
        fused->sources[i].node = fused->sources[i].origin = WS_NONE;
    fused->source_count = tensors;
    fused->output_count = fused->scalar_count = 0;
    return fused;
}

ws_template *ws_fuse(const ws_graph *region, PyObject *calls, int inputs, int tensors, PyObject *eager_nodes)
{
    fusion work = {.region = region, .fused = allocate_template(calls, inputs + tensors), .inputs = inputs};
    int status = work.fused && (work.source_of = ws_allocate(region->nodes.count, sizeof(int))) ? 0 : -1;
    if (!status) work.fused->eager_nodes = Py_NewRef(eager_nodes);
    for (Py_ssize_t i = 0; !status && i < PyList_GET_SIZE(calls); i++)
        status = add_call(&work, PyList_GET_ITEM(calls, i));
    if (status || conclude(&work, calls)) Py_CLEAR(work.fused);
    PyMem_Free(work.source_of);
    free(work.stand_ins.items);
    free(work.outputs.items);
    free(work.firsts.items);
    return work.fused;
}

int ws_tape_fused(ws_session *session, ws_template *template, PyObject *const *tensors, Py_ssize_t count,
                  PyObject *const *outputs, const ws_id *renamed)
{
    ws_operand_ref *sources = ws_allocate(1, (size_t)template->source_count * sizeof *sources +
                                                 (size_t)template->scalar_count * sizeof(ws_scalar_ref));
    if (!sources) return -1;
    ws_scalar_ref *scalars = (void *)(sources + template->source_count);
    for (int i = 0; i < template->source_count; i++)
        sources[i] = i < count ? (ws_operand_ref){WS_NONE, tensors[i]}
                               : (ws_operand_ref){renamed[template->sources[i].origin], NULL};
    for (int i = 0; i < template->scalar_count; i++) {
        ws_id value = renamed[template->scalars[i].argument];
        scalars[i] = (ws_scalar_ref){value, session->scalars.items[ws_attrs(&session->graph, value)[0]]};
    }
    session->pasted_at = ws_count(&session->graph);
    int status = ws_tape_call(session, template, sources, scalars, outputs);
    PyMem_Free(sources);
    return status;
}
