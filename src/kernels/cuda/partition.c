#include "kernels/cuda/partition.h"

#include <stdlib.h>

#include "ir/build.h"
#include "passes/graph/passes.h"

typedef struct {
    bool bound;  /* it depends on the GPU's memory, a delegate or a size that varies */
    bool varies; /* it depends on a host input or a scalar */
    bool single; /* it and all that it depends on have one element */
    bool wanted; /* by the GPU's graph */
} fact;

typedef struct {
    const ws_graph *graph;
    const bool *on_host;
    ws_partition *partition;
    fact *facts;
    bool *hosted; /* what the host's graph computes */
    ws_id *in_host, *in_device;
} partitioner;

static bool is_host_slot(const partitioner *work, ws_id id)
{
    return work->on_host[ws_attrs(work->graph, id)[0]];
}

static bool crosses(const partitioner *work, ws_id id)
{
    const fact *own = &work->facts[id];
    return !own->bound && own->varies && (own->single || ws_op_of(work->graph, id) == WS_INPUT);
}

static void find_facts(const partitioner *work)
{
    const ws_graph *graph = work->graph;
    for (ws_id id = 0; id < ws_count(graph); id++) {
        ws_op op = ws_op_of(graph, id);
        bool is_slot = op == WS_INPUT || op == WS_OUTPUT;
        fact own = {.bound = op == WS_DELEGATE || (is_slot && !is_host_slot(work, id)) ||
                             ws_is_varying_const(graph, id),
                    .varies = op == WS_INPUT || op == WS_SCALAR,
                    .single = ws_elements(graph, id) == 1};
        for (int i = 0; i < ws_operand_count(graph, id); i++) {
            ws_id operand = ws_operand(graph, id, i);
            own.bound |= work->facts[operand].bound;
            own.varies |= work->facts[operand].varies;
            own.single &= work->facts[operand].single;
        }
        work->facts[id] = own;
    }
}

static void find_owners(const partitioner *work)
{
    const ws_graph *graph = work->graph;
    for (ws_id id = ws_count(graph) - 1; id >= 0; id--) {
        ws_op op = ws_op_of(graph, id);
        fact *own = &work->facts[id];
        if (op == WS_OUTPUT || op == WS_CHECK || op == WS_DELEGATE || op == WS_RESULT || op == WS_INPUT) {
            own->wanted |= own->bound;
            work->hosted[id] = !own->bound && op != WS_INPUT;
        }
        if (!own->wanted) continue;
        work->hosted[id] = crosses(work, id);
        for (int i = 0; !work->hosted[id] && i < ws_operand_count(graph, id); i++)
            work->facts[ws_operand(graph, id, i)].wanted = true;
    }
    ws_mark_operands(graph, work->hosted);
}

static int64_t add_transfer(const partitioner *work, ws_id id, ws_transfer_route route, int64_t output)
{
    ws_partition *partition = work->partition;
    int64_t bytes = ws_times(ws_elements(work->graph, id), ws_dtype_bytes(ws_dtype_of(work->graph, id)));
    if (!WS_PUSH(partition->transfers, (ws_transfer){route, bytes, output})) partition->device.failed = true;
    return partition->slot_count + (int64_t)partition->transfers.count - 1;
}

static bool place_output(const partitioner *work, ws_id id)
{
    const int64_t *attrs = ws_attrs(work->graph, id);
    bool bound = work->facts[id].bound;
    const ws_id *renamed = bound ? work->in_device : work->in_host;
    int64_t slot = attrs[0];
    ws_id overwrites = attrs[1] < 0 ? (ws_id)attrs[1] : renamed[attrs[1]];
    if (is_host_slot(work, id)) {
        ws_shape shape = ws_shape_of(work->graph, id);
        ws_layout layout = ws_slot_layout(work->graph, id);
        if (!ws_layout_distinct(&shape, &layout) ||
            ws_layout_reach(&shape, &layout) != ws_shape_elements(&shape))
            return false;
        slot = add_transfer(work, id, bound ? WS_TRANSFER_DOWN : WS_TRANSFER_KEPT, slot);
        overwrites = WS_FRESH;
    }
    work->in_device[id] = ws_output(bound ? &work->partition->device : &work->partition->host, slot,
                                    renamed[ws_operand(work->graph, id, 0)], overwrites, attrs + 2);
    return true;
}

static ws_id place_on_device(const partitioner *work, ws_id id)
{
    const ws_graph *graph = work->graph;
    ws_graph *device = &work->partition->device;
    ws_shape shape = ws_shape_of(graph, id);
    if (crosses(work, id)) {
        int64_t slot = add_transfer(work, id, WS_TRANSFER_UP, WS_NONE);
        ws_output(&work->partition->host, slot, work->in_host[id], WS_FRESH, NULL);
        return ws_input(device, slot, ws_dtype_of(graph, id), &shape, NULL);
    }
    return ws_append_copy(device, graph, id, work->in_device);
}

static bool place_nodes(const partitioner *work)
{
    for (ws_id id = 0; id < ws_count(work->graph); id++) {
        if (ws_op_of(work->graph, id) == WS_OUTPUT) {
            if (!place_output(work, id)) return false;
            continue;
        }
        if (work->hosted[id])
            work->in_host[id] = ws_append_copy(&work->partition->host, work->graph, id, work->in_host);
        if (work->facts[id].wanted) work->in_device[id] = place_on_device(work, id);
    }
    return true;
}

static bool varies_on_host(const ws_partition *partition)
{
    bool varies = false;
    WS_EACH (transfer, partition->transfers)
        varies |= ws_varies(transfer->bytes);
    WS_EACH (number, partition->host.numbers)
        varies |= ws_varies(*number);
    return varies;
}

ws_status ws_partition_graph(const ws_graph *graph, const bool *on_host, int64_t slot_count,
                             ws_partition *partition, ws_error *error)
{
    *partition = (ws_partition){.slot_count = slot_count};
    ws_graph simple = {0};
    ws_id *renamed = partition->renamed = calloc((size_t)ws_count(graph) + 1, sizeof *renamed);
    bool simplified = renamed && ws_simplify(graph, &(ws_target){.threads = 1}, &simple, renamed);
    size_t count = (size_t)ws_count(&simple) + 1;
    partitioner work = {&simple,
                        on_host,
                        partition,
                        calloc(count, sizeof(fact)),
                        calloc(count, sizeof(bool)),
                        calloc(count, sizeof(ws_id)),
                        calloc(count, sizeof(ws_id))};
    ws_status status = WS_NO_MEMORY;
    if (simplified && work.facts && work.hosted && work.in_host && work.in_device) {
        find_facts(&work);
        find_owners(&work);
        if (!place_nodes(&work))
            status = ws_fail(error, WS_UNSUPPORTED, "a graph on a GPU writes a host tensor that has gaps");
        else if (varies_on_host(partition))
            status = ws_fail(error, WS_UNSUPPORTED, "a graph on a GPU has a host tensor whose size varies");
        else if (!partition->host.failed && !partition->device.failed)
            status = WS_OK;
        for (ws_id id = 0; id < ws_count(graph); id++)
            renamed[id] = work.facts[renamed[id]].wanted ? work.in_device[renamed[id]] : WS_NONE;
    }
    free(work.facts);
    free(work.hosted);
    free(work.in_host);
    free(work.in_device);
    ws_graph_free(&simple);
    return status == WS_NO_MEMORY ? ws_fail(error, status, "out of memory while dividing a graph") : status;
}

void ws_partition_free(ws_partition *partition)
{
    ws_graph_free(&partition->host);
    ws_graph_free(&partition->device);
    free(partition->transfers.items);
    free(partition->renamed);
    *partition = (ws_partition){0};
}
