/* An input can be updated in place only after its last reader and the last check. Checks, and the outputs
 * that read an input's old value, therefore go first. */
#include <stdlib.h>

#include "passes/graph/passes.h"

typedef struct {
    const ws_graph *graph;
    ws_graph *pruned;
    ws_id *renamed;
    ws_id *outputs; /* for a value, its first OUTPUT; for an OUTPUT, the next of the same value; or 0 */
} copier;

static void copy_node(const copier *copy, ws_id id)
{
    copy->renamed[id] = ws_append_copy(copy->pruned, copy->graph, id, copy->renamed);
}

/* Copies the nodes from `first` to `last`, then their outputs. If `op` is INPUT, it takes only the inputs. */
static void copy_run(const copier *copy, ws_id first, ws_id last, ws_op op)
{
    for (ws_id id = first; id <= last; id++)
        if (op != WS_INPUT || ws_op_of(copy->graph, id) == op) copy_node(copy, id);
    for (ws_id id = first; id <= last; id++)
        if (op != WS_INPUT || ws_op_of(copy->graph, id) == op)
            for (ws_id output = copy->outputs[id]; output; output = copy->outputs[output])
                copy_node(copy, output);
}

static void copy_marked(const copier *copy, const bool *marked)
{
    for (ws_id id = 0; id < ws_count(copy->graph); id++) {
        ws_op op = ws_op_of(copy->graph, id);
        if (!marked[id] || copy->renamed[id] != WS_NONE || op == WS_OUTPUT) continue;
        copy_run(copy, id, op == WS_DELEGATE ? id + (ws_id)ws_attrs(copy->graph, id)[1] : id, op);
    }
}

/* Marks the checks and what they need. A marked delegate marks the earlier ones, to keep their order. */
static void mark_checks(const ws_graph *graph, bool *marked)
{
    bool delegated = false;
    for (ws_id id = ws_count(graph) - 1; id >= 0; id--) {
        ws_op op = ws_op_of(graph, id);
        if (op == WS_DELEGATE) marked[id] = delegated = delegated || marked[id];
        if (op == WS_CHECK) marked[id] = ws_elements(graph, ws_operand(graph, id, 0)) > 0;
        for (int i = 0; marked[id] && i < ws_operand_count(graph, id); i++)
            marked[ws_operand(graph, id, i)] = true;
    }
}

bool ws_prune(const ws_graph *graph, ws_graph *pruned, ws_id *renamed)
{
    ws_id count = ws_count(graph);
    bool *marked = calloc((size_t)count + 1, sizeof *marked);
    copier copy = {graph, pruned, renamed, calloc((size_t)count + 1, sizeof(ws_id))};
    if (!marked || !copy.outputs) pruned->failed = true;
    if (pruned->failed) goto done;

    for (ws_id id = count - 1; id >= 0; id--) {
        renamed[id] = WS_NONE;
        if (ws_op_of(graph, id) != WS_OUTPUT || ws_attrs(graph, id)[1] == WS_OVERLAPS) continue;
        copy.outputs[id] = copy.outputs[ws_operand(graph, id, 0)];
        copy.outputs[ws_operand(graph, id, 0)] = id;
    }
    copy_run(&copy, 0, count - 1, WS_INPUT);
    mark_checks(graph, marked);
    copy_marked(&copy, marked);

    for (ws_id id = 0; id < count; id++)
        marked[id] = ws_op_of(graph, id) == WS_OUTPUT || ws_op_of(graph, id) == WS_DELEGATE;
    ws_mark_operands(graph, marked);
    copy_marked(&copy, marked);
    for (ws_id id = 0; id < count; id++)
        if (ws_op_of(graph, id) == WS_OUTPUT && renamed[id] == WS_NONE) copy_node(&copy, id);
done:
    free(marked);
    free(copy.outputs);
    return !pruned->failed;
}
