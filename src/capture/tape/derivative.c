#include "capture/tape/derivative.h"

#include "autograd/autograd.h"
#include "capture/torch/nodes.h"
#include "ir/build.h"

/* The call's graph, extended by its reverse pass. */
typedef struct {
    const ws_template *call;
    const char *request;
    ws_graph graph;
    ws_id *outputs, *cotangents, *inputs, *gradients; /* the last two by source */
} reversal;

static int differentiate(ws_graph *graph, int output_count, const ws_id *outputs, const ws_id *cotangents,
                         int input_count, const ws_id *inputs, ws_id *gradients, bool again)
{
    ws_error error;
    ws_status status = (again ? ws_differentiate_for_more : ws_differentiate)(
        graph, output_count, outputs, cotangents, input_count, inputs, gradients, &error);
    if (status == WS_NO_MEMORY || graph->failed) return ws_no_memory();
    if (status == WS_OK) return 0;
    PyErr_SetString(PyExc_NotImplementedError, error.message);
    return -1;
}

PyObject *ws_differentiate_nodes(PyObject *Py_UNUSED(module), PyObject *args)
{
    enum { MOST_INPUTS = 8 };
    PyObject *nodes = NULL, *wanted = NULL, *result = NULL;
    ws_id output = 0, cotangent = 0, inputs[MOST_INPUTS], gradients[MOST_INPUTS];
    int64_t numbers[MOST_INPUTS];
    if (!PyArg_ParseTuple(args, "OiiO", &nodes, &output, &cotangent, &wanted)) return NULL;
    int count = ws_parse_integers(wanted, numbers, MOST_INPUTS);
    for (int i = 0; i < count; i++)
        inputs[i] = (ws_id)numbers[i];
    ws_graph graph = {0};
    if (count >= 0 && !ws_parse_nodes(nodes, &graph) &&
        !differentiate(&graph, 1, &output, &cotangent, count, inputs, gradients, false)) {
        for (int i = 0; i < count; i++)
            numbers[i] = gradients[i];
        result = Py_BuildValue("NN", ws_nodes_of(&graph), ws_integers(numbers, count));
    }
    ws_graph_free(&graph);
    return result;
}

static char manner_of(const reversal *work)
{
    return work->request[ws_request_size(work->call) - 1];
}

static bool is_wanted(const reversal *work, int source)
{
    return work->request[source] & WS_WANTED;
}

/* Eager gives zeros, not None, to a source that an output depends on in a way that has no slope. */
static int fill_with_zeros(reversal *work)
{
    const ws_template *call = work->call;
    bool *reached = ws_allocate(call->graph.nodes.count, sizeof *reached);
    if (!reached) return -1;
    int differentiable = 0;
    for (int i = 0; i < call->output_count; i++) {
        differentiable += call->outputs[i].differentiable;
        reached[work->outputs[i]] |= work->cotangents[i] != WS_NONE;
    }
    ws_mark_operands(&call->graph, reached);
    for (int i = 0; i < call->source_count; i++) {
        const ws_source *source = &call->sources[i];
        if (is_wanted(work, i) && work->gradients[i] == WS_NONE &&
            (differentiable == 1 || reached[source->node]))
            work->gradients[i] = ws_full(&work->graph, source->layout.dtype, &source->layout.shape, 0);
    }
    PyMem_Free(reached);
    return 0;
}

static int reverse(reversal *work)
{
    const ws_template *call = work->call;
    int sources = call->source_count, outputs = call->output_count, wanted = 0;
    if (!ws_graph_copy(&work->graph, &call->graph)) return ws_no_memory();
    for (int i = 0; i < outputs; i++) {
        const ws_tensor_desc *layout = &call->outputs[i].layout;
        work->outputs[i] = call->outputs[i].node;
        work->cotangents[i] =
            work->request[sources + i] == WS_NO_COTANGENT
                ? WS_NONE
                : ws_input(&work->graph, sources + outputs + i, layout->dtype, &layout->shape, NULL);
    }
    for (int i = 0; i < sources; i++)
        if (is_wanted(work, i)) work->inputs[wanted++] = call->sources[i].node;
    if (differentiate(&work->graph, outputs, work->outputs, work->cotangents, wanted, work->inputs,
                      work->gradients, manner_of(work) == WS_CREATING_A_GRAPH))
        return -1;
    for (int i = sources - 1; i >= 0; i--)
        work->gradients[i] = is_wanted(work, i) ? work->gradients[--wanted] : WS_NONE;
    return fill_with_zeros(work);
}

typedef struct {
    int origin; /* if the derivative takes this node as a source; else WS_NONE */
    bool live, tracked, follows_output;
} node_fact;

/* A saved output also stands for the nodes that it renames, such as a reduction before its axes are dropped.
 */
static void read_through_outputs(const ws_template *call, node_fact *facts)
{
    for (int i = 0; i < call->output_count; i++) {
        ws_id id = call->outputs[i].node;
        while (call->outputs[i].saved && ws_only_renames(&call->graph, id)) {
            id = ws_operand(&call->graph, id, 0);
            if (facts[id].origin != WS_NONE) break;
            facts[id] = (node_fact){.origin = call->source_count + i, .follows_output = true};
        }
    }
}

/* Besides what it is seen to save, eager's fused operators save a norm's statistics, and all the activations
 * of attention or a recurrent layer. */
static void keep_intermediates(const ws_template *call, node_fact *facts)
{
    const ws_graph *graph = &call->graph;
    bool after_product = false;
    read_through_outputs(call, facts);
    for (ws_id id = 0, origin = call->source_count + 2 * call->output_count; id < ws_count(graph); id++) {
        ws_op op = ws_op_of(graph, id);
        if (op == WS_INPUT || op == WS_SCALAR) continue;
        after_product |= op == WS_MATMUL || op == WS_ATTEND;
        bool is_reduction = op == WS_SUM || op == WS_MAX || op == WS_MIN;
        bool only_moves = op == WS_VIEW || op == WS_CAST || op == WS_CONST || op == WS_DETACH;
        for (uint32_t i = 0; i < ws_at(graph, id)->operand_count; i++) /* then only backward needs it */
            facts[id].follows_output |= facts[ws_operand(graph, id, (int)i)].follows_output;
        bool is_inner = !facts[id].follows_output && (is_reduction || (after_product && !only_moves));
        if (facts[id].origin == WS_NONE && (is_inner || call->saved_nodes[id])) facts[id].origin = origin;
        origin++;
    }
}

/* The source that has this node's value in a derivative of this manner, or WS_NONE. */
static int stand_in_of(const reversal *work, ws_id id)
{
    const ws_template *call = work->call;
    int source = call->stand_ins && id < ws_count(&call->graph) ? call->stand_ins[id] : WS_NONE;
    return source == WS_NONE ||
                   (call->sources[source].is_intermediate && manner_of(work) != WS_IN_THE_SAME_GRAPH)
               ? WS_NONE
               : source;
}

/* Returns how many sources the derivative has. A second derivative must flow through a node that has a
 * stand-in, so when creating a graph both are kept. */
static int find_live_nodes(const reversal *work, node_fact *facts)
{
    const ws_template *call = work->call;
    const ws_graph *graph = &work->graph;
    for (ws_id id = 0; id < ws_count(graph); id++)
        facts[id].origin = ws_op_of(graph, id) == WS_INPUT          ? (int)ws_attrs(graph, id)[0]
                           : manner_of(work) == WS_CREATING_A_GRAPH ? WS_NONE
                                                                    : stand_in_of(work, id);
    for (int i = 0; i < call->output_count; i++)
        if (call->outputs[i].saved && facts[work->outputs[i]].origin == WS_NONE)
            facts[work->outputs[i]].origin = call->source_count + i;
    if (call->saved_nodes && manner_of(work) == WS_IN_THE_SAME_GRAPH) keep_intermediates(call, facts);
    for (int i = 0; i < call->source_count; i++)
        if (work->gradients[i] != WS_NONE) facts[work->gradients[i]].live = true;
    int sources = 0;
    for (ws_id id = ws_count(graph) - 1; id >= 0; id--) {
        if (!facts[id].live) continue;
        sources += facts[id].origin != WS_NONE;
        if (facts[id].origin == WS_NONE && stand_in_of(work, id) != WS_NONE)
            facts[call->sources[stand_in_of(work, id)].node].live = true;
        for (uint32_t i = 0; facts[id].origin == WS_NONE && i < ws_at(graph, id)->operand_count; i++)
            facts[ws_operand(graph, id, (int)i)].live = true;
    }
    return sources;
}

static ws_source source_from(const reversal *work, ws_id id, int origin)
{
    const ws_template *call = work->call;
    int sources = call->source_count, outputs = call->output_count;
    ws_source source = {.origin = origin};
    if (origin < sources) {
        source.layout = call->sources[origin].layout;
        source.differentiable = (call->sources[origin].differentiable && !call->sources[origin].written) ||
                                work->request[origin] & WS_TRACKED_SINCE;
    } else if (origin >= sources + 2 * outputs) {
        source.layout =
            (ws_tensor_desc){.dtype = ws_dtype_of(&call->graph, id), .shape = ws_shape_of(&call->graph, id)};
    } else {
        const ws_template_output *output = &call->outputs[(origin - sources) % outputs];
        source.layout = ws_layout_like(&output->layout);
        source.differentiable = origin < sources + outputs
                                    ? output->differentiable
                                    : work->request[origin - outputs] == WS_DIFFERENTIABLE_COTANGENT;
    }
    source.differentiable &= manner_of(work) == WS_CREATING_A_GRAPH;
    return source;
}

static void extract(const reversal *work, node_fact *facts, ws_id *renamed, ws_template *derivative)
{
    const ws_graph *from = &work->graph;
    ws_graph *graph = &derivative->graph;
    derivative->source_count = derivative->output_count = 0;
    for (ws_id id = 0; id < ws_count(from); id++) {
        if (!facts[id].live) continue;
        if (facts[id].origin == WS_NONE) {
            renamed[id] = ws_append_copy(graph, from, id, renamed);
            if (stand_in_of(work, id) != WS_NONE)
                derivative->stand_ins[renamed[id]] =
                    (int)ws_attrs(graph, renamed[work->call->sources[stand_in_of(work, id)].node])[0];
            for (uint32_t i = 0; i < ws_at(from, id)->operand_count; i++)
                facts[id].tracked |= facts[ws_operand(from, id, (int)i)].tracked;
            continue;
        }
        ws_source source = source_from(work, id, facts[id].origin);
        source.node =
            ws_input(graph, derivative->source_count, source.layout.dtype, &source.layout.shape, NULL);
        ws_shape shape = ws_shape_of(from, id);
        renamed[id] = ws_reshape(graph, source.node, &shape);
        facts[id].tracked = source.differentiable;
        derivative->sources[derivative->source_count++] = source;
    }
    for (int i = 0; i < work->call->source_count; i++) {
        ws_id gradient = work->gradients[i];
        if (gradient == WS_NONE) continue;
        derivative->differentiable |= facts[gradient].tracked;
        derivative->outputs[derivative->output_count++] =
            (ws_template_output){.node = renamed[gradient],
                                 .layout = work->call->sources[i].layout,
                                 .argument = WS_NONE,
                                 .differentiable = facts[gradient].tracked,
                                 .origin = i};
    }
    derivative->frees = work->call->frees;
}

static ws_template *derive(const ws_template *call, const char *request)
{
    size_t sources = (size_t)call->source_count, outputs = (size_t)call->output_count;
    ws_id *ids = ws_allocate(2 * (sources + outputs), sizeof *ids), *renamed = NULL;
    if (!ids) return NULL;
    reversal work = {call,          request,           {.failed = false},          ids,
                     ids + outputs, ids + 2 * outputs, ids + 2 * outputs + sources};
    node_fact *facts = NULL;
    ws_template *derivative = NULL;
    if (!reverse(&work) && (facts = ws_allocate(work.graph.nodes.count, sizeof *facts)) &&
        (renamed = ws_allocate(work.graph.nodes.count, sizeof *renamed)) &&
        (derivative = ws_template_new(find_live_nodes(&work, facts), (int)sources, call->scalar_count))) {
        bool has_room = !call->stand_ins || manner_of(&work) != WS_CREATING_A_GRAPH ||
                        !ws_allow_stand_ins(derivative, 2 * work.graph.nodes.count);
        if (has_room) extract(&work, facts, renamed, derivative);
        if (!has_room || work.graph.failed || derivative->graph.failed) {
            PyErr_NoMemory();
            Py_CLEAR(derivative);
        }
    }
    ws_graph_free(&work.graph);
    PyMem_Free(ids);
    PyMem_Free(facts);
    PyMem_Free(renamed);
    return derivative;
}

/* NOLINTBEGIN(misc-no-recursion): one level, since preparing asks for no graph */
static int prepare_second_order(const ws_template *call, const char *request, ws_template *derivative)
{
    if (!call->eager_nodes) return ws_prepare_derivative(derivative);
    for (int i = 0; i < derivative->source_count; i++) {
        int origin = derivative->sources[i].origin, output = origin - call->source_count;
        derivative->sources[i].may_be_saved =
            output < 0 ? call->sources[origin].saved : output < call->output_count;
    }
    derivative->check_changes = PyObject_CallMethod(
        call->eager_nodes, "checker", "y#", request + call->source_count, (Py_ssize_t)call->output_count);
    return derivative->check_changes ? ws_prepare_derivative(derivative) : -1;
}

ws_template *ws_derivative(ws_template *template, const char *request)
{
    if (!template->derivatives && !(template->derivatives = PyDict_New())) return NULL;
    PyObject *key = PyBytes_FromStringAndSize(request, (Py_ssize_t)ws_request_size(template));
    PyObject *found = key ? PyDict_GetItemWithError(template->derivatives, key) : NULL;
    if (!found && !PyErr_Occurred()) {
        ws_template *derivative = derive(template, request);
        if (derivative &&
            (!derivative->differentiable || !prepare_second_order(template, request, derivative)))
            found = PyDict_SetDefault(template->derivatives, key, (PyObject *)derivative);
        Py_XDECREF(derivative);
    }
    Py_XDECREF(key);
    return (ws_template *)found;
}

/* Once a tensor is overwritten, no tensor is left to carry a second derivative to its old value. */
static int require_flat_in(const ws_template *derivative, ws_id source)
{
    int count = derivative->output_count;
    ws_id *outputs = ws_allocate((size_t)count, sizeof *outputs), gradient = WS_NONE;
    if (!outputs) return -1;
    for (int i = 0; i < count; i++)
        outputs[i] = derivative->outputs[i].node;
    ws_graph graph = {0};
    int status = ws_graph_copy(&graph, &derivative->graph)
                     ? differentiate(&graph, count, outputs, outputs, 1, &source, &gradient, false)
                     : ws_no_memory();
    ws_graph_free(&graph);
    PyMem_Free(outputs);
    if (status || gradient == WS_NONE) return status;
    PyErr_SetString(PyExc_NotImplementedError, "the derivative depends on a value that the call overwrites");
    return -1;
}

ws_template *ws_full_derivative(ws_template *template, char manner)
{
    char *request = ws_allocate(ws_request_size(template), 1);
    if (!request) return NULL;
    request[ws_request_size(template) - 1] = manner;
    for (int i = 0; i < template->source_count; i++)
        request[i] = template->sources[i].differentiable ? WS_WANTED : WS_UNWANTED;
    for (int i = 0; i < template->output_count; i++)
        request[template->source_count + i] =
            template->outputs[i].differentiable ? WS_COTANGENT : WS_NO_COTANGENT;
    ws_template *derivative = ws_derivative(template, request);
    PyMem_Free(request);
    return derivative;
}

int ws_prepare_derivative(ws_template *template)
{
    const ws_template *derivative = ws_full_derivative(template, WS_IN_ANOTHER_GRAPH);
    if (!derivative) return -1;
    for (int i = 0; i < derivative->source_count; i++) {
        if (derivative->sources[i].origin >= template->source_count) continue;
        ws_source *source = &template->sources[derivative->sources[i].origin];
        source->needed = true;
        if (source->written && source->differentiable &&
            require_flat_in(derivative, derivative->sources[i].node))
            return -1;
    }
    return 0;
}
/* NOLINTEND(misc-no-recursion) */
