/* Decides which pointwise values are computed inside the loops that read them, and which are stored. A value
 * is inlined only into loops of its own shape; merge.c joins loops across views, and drops the stores it can.
 */
#include <stdlib.h>

#include "passes/graph/passes.h"

enum {
    MANY = -2,
    SMALL_PART = 8,       /* times smaller than the whole */
    LARGEST_LOOP = 64,    /* nodes */
    NEAR_RECOMPUTE = 2,   /* the most a reader may pay to spare a store that would have stayed in cache */
    FAR_RECOMPUTE = 20,   /* and to spare one that would wait for the backward pass */
    FAR_BYTES = 1U << 17U /* a smaller value stays in cache however long it waits */
};

typedef struct {
    ws_id epoch;      /* the latest product, or other heavy node, that it waits for */
    ws_id loop;       /* the node whose loop reads it, WS_NONE or MANY */
    ws_id last_loop;  /* the last of those loops */
    ws_id last_epoch; /* and the latest epoch among them */
    int size;         /* a loop's nodes so far */
    double repeated;  /* the cost of the recomputed nodes between it and a loop */
    bool stored;      /* something reads it from memory */
    bool is_base;     /* of a PLACE */
} usage;

static bool is_source(ws_op op)
{
    return op == WS_INPUT || op == WS_CONST || op == WS_SCALAR || op == WS_IOTA;
}

/* A view shares its operand's memory, unless it is a small part of what a later PLACE changes. Reading that
 * after the PLACE would stop it from working in place, so the view gets a copy of its own. */
static void find_owners(const ws_graph *graph, ws_value *values, usage *uses)
{
    for (ws_id id = ws_count(graph) - 1; id >= 0; id--) {
        ws_op op = ws_op_of(graph, id);
        values[id].owner = id;
        if (op != WS_PLACE && op != WS_VIEW) continue;
        ws_id whole = ws_operand(graph, id, 0);
        if (op == WS_PLACE)
            uses[whole].is_base = true;
        else if (!uses[whole].is_base ||
                 SMALL_PART * ws_typical_elements(graph, id) > ws_typical_elements(graph, whole))
            values[id].owner = whole;
    }
    for (ws_id id = 0; id < ws_count(graph); id++)
        values[id].owner = values[values[id].owner].owner;
}

static void find_epochs(const ws_graph *graph, ws_value *values, usage *uses)
{
    for (ws_id id = 0; id < ws_count(graph); id++) {
        ws_op op = ws_op_of(graph, id);
        bool light = ws_is_elementwise(op) || ws_is_reduction(op) || is_source(op) || op == WS_VIEW ||
                     op == WS_PLACE || op == WS_CONCAT;
        uses[id] = (usage){.epoch = light ? 0 : id, .loop = WS_NONE};
        for (int i = 0; i < ws_operand_count(graph, id); i++)
            if (uses[ws_operand(graph, id, i)].epoch > uses[id].epoch)
                uses[id].epoch = uses[ws_operand(graph, id, i)].epoch;
        values[id].last_read = WS_NONE;
    }
}

/* How many different operands are as large as the node. */
static int large_operands(const ws_graph *graph, const ws_value *values, ws_id id, bool counting_inputs)
{
    int count = 0;
    ws_id previous = WS_NONE;
    for (int i = 0; i < ws_operand_count(graph, id); i++) {
        ws_id operand = ws_operand(graph, id, i), owner = values[operand].owner;
        if (operand == previous || ws_typical_elements(graph, operand) < ws_typical_elements(graph, id))
            continue;
        count += counting_inputs || !is_source(ws_op_of(graph, owner));
        previous = operand;
    }
    return count;
}

static bool worth_recomputing(const ws_graph *graph, const ws_value *values, const usage *use, ws_id id)
{
    int64_t bytes = ws_typical_elements(graph, id) * ws_dtype_bytes(ws_dtype_of(graph, id));
    bool far = use->last_epoch > use->epoch && bytes >= FAR_BYTES;
    return ws_elements(graph, id) > 1 && large_operands(graph, values, id, true) <= 1 &&
           use->repeated + ws_ops[ws_op_of(graph, id)].cost <= (far ? FAR_RECOMPUTE : NEAR_RECOMPUTE);
}

static bool should_inline(const ws_graph *graph, const ws_target *target, const ws_value *values,
                          const usage *uses, ws_id id)
{
    const usage *use = &uses[id];
    if (!ws_is_elementwise(ws_op_of(graph, id)) || use->stored || !ws_enabled(target, WS_FUSE_LOOPS))
        return false;
    if (use->loop == MANY)
        return ws_enabled(target, WS_FUSE_RECOMPUTE) && worth_recomputing(graph, values, use, id);

    /* Inlining a sum of gradients would keep each of them alive until the last is ready. */
    bool waits = ws_op_of(graph, id) == WS_ADD && use->epoch < use->last_epoch &&
                 large_operands(graph, values, id, false) > 1;
    return !waits && uses[use->loop].size < LARGEST_LOOP;
}

static void note_read(const ws_graph *graph, ws_value *values, usage *uses, ws_id id, ws_id operand)
{
    ws_op op = ws_op_of(graph, id);
    const usage *reader = &uses[id];
    usage *use = &uses[operand];
    ws_shape shape = ws_shape_of(graph, id), own = ws_shape_of(graph, operand);
    if (!ws_is_reduction(op) && !(ws_is_elementwise(op) && ws_shape_equal(&shape, &own))) use->stored = true;
    use->loop = use->loop == WS_NONE || use->loop == reader->loop ? reader->loop : MANY;
    if (reader->last_loop > use->last_loop) use->last_loop = reader->last_loop;
    if (reader->last_epoch > use->last_epoch) use->last_epoch = reader->last_epoch;
    if (reader->repeated > use->repeated) use->repeated = reader->repeated;

    /* An output may be stored at the very end, though from a copy if it is an input's old value. */
    ws_id owner = values[operand].owner;
    ws_id when = op == WS_OUTPUT && ws_op_of(graph, owner) != WS_INPUT ? INT32_MAX : reader->last_loop;
    if (when > values[owner].last_read) values[owner].last_read = when;
}

bool ws_choose_inlining(const ws_graph *graph, const ws_target *target, ws_value *values)
{
    usage *uses = calloc((size_t)ws_count(graph) + 1, sizeof *uses);
    if (!uses) return false;
    find_owners(graph, values, uses);
    find_epochs(graph, values, uses);
    for (ws_id id = ws_count(graph) - 1; id >= 0; id--) {
        usage *use = &uses[id];
        values[id].inlined = should_inline(graph, target, values, uses, id);
        values[id].recomputed = values[id].inlined && use->loop == MANY;
        if (values[id].recomputed)
            use->repeated += ws_ops[ws_op_of(graph, id)].cost;
        else if (values[id].inlined)
            uses[use->loop].size++;
        else
            *use = (usage){.epoch = use->epoch, .loop = id, .last_loop = id, .last_epoch = use->epoch};
        for (int i = 0; i < ws_operand_count(graph, id); i++)
            note_read(graph, values, uses, id, ws_operand(graph, id, i));
    }
    free(uses);
    return true;
}
