#include "capture/flush/precheck.h"

#include <limits.h>

#include "capture/execute/backend.h"
#include "capture/flush/flush.h"
#include "capture/session/aside.h"
#include "capture/session/fallible.h"
#include "ir/build.h"

enum { NOT_STORED = INT_MAX };

/* The nodes that a side graph takes from the step's. */
typedef struct {
    ws_session *session;
    WS_ARRAY(ws_id) nodes, reused;
    ws_map included;
} cone;

static const void *key_for(ws_id id)
{
    return (const void *)((uintptr_t)(id + 1) << 4); /* NOLINT(performance-no-int-to-ptr) */
}

static const ws_tensor *stored_value(const ws_prechecks *prechecks, ws_id id)
{
    int place = ws_map_get(&prechecks->computed, key_for(id));
    return place < 0 || place == NOT_STORED ? NULL : &prechecks->stored.items[place];
}

static bool was_computed(const cone *found, ws_id id)
{
    return ws_map_get(&found->session->prechecks.computed, key_for(id)) >= 0;
}

static bool include(cone *found, ws_id id)
{
    return ws_map_get(&found->included, key_for(id)) >= 0 ||
           (WS_PUSH(found->nodes, id) && ws_map_put(&found->included, key_for(id), 0));
}

static bool is_worth_storing(const ws_graph *graph, ws_id id)
{
    ws_op op = ws_op_of(graph, id);
    return ws_at(graph, id)->operand_count && op != WS_DELEGATE && ws_elements(graph, id);
}

static bool include_operands(cone *found, ws_id id)
{
    const ws_graph *graph = &found->session->graph;
    for (uint32_t i = 0; i < ws_at(graph, id)->operand_count; i++) {
        ws_id operand = ws_operand(graph, id, (int)i), source = operand;
        while (ws_op_of(graph, source) == WS_VIEW)
            source = ws_operand(graph, source, 0);
        bool is_reused = !was_computed(found, id) && was_computed(found, source);
        if (!include(found, operand) ||
            (is_reused && is_worth_storing(graph, source) && !WS_PUSH(found->reused, source)))
            return false;
    }
    return true;
}

static int by_id(const void *a, const void *b)
{
    return *(const ws_id *)a - *(const ws_id *)b;
}

static bool find_cone(cone *found)
{
    const ws_prechecks *prechecks = &found->session->prechecks;
    const ws_backend *backend = ws_backend_of(found->session->placement.device);
    bool waits_for_all = !backend->checks_lag || !backend->checks_lag();
    for (size_t i = 0; i < prechecks->waiting.count; i++) {
        const ws_waiting_node *waiting = &prechecks->waiting.items[i];
        if ((waits_for_all || waiting->is_on_host) && !include(found, waiting->node)) return false;
    }
    for (size_t at = 0; at < found->nodes.count; at++)
        if (!stored_value(prechecks, found->nodes.items[at]) &&
            !include_operands(found, found->nodes.items[at]))
            return false;
    if (found->nodes.count) qsort(found->nodes.items, found->nodes.count, sizeof(ws_id), by_id);
    return true;
}

static void set_slot(ws_graph *graph, ws_id id, size_t slot)
{
    graph->numbers.items[ws_at(graph, id)->numbers_at + ws_at(graph, id)->rank] = (int64_t)slot;
}

/* Slots are numbered afresh, so that the turns of a loop give equal graphs. */
static int bind_like(ws_session *side, ws_id copy, const ws_session *session, ws_id id)
{
    ws_op op = ws_op_of(&session->graph, id);
    if (op != WS_INPUT && op != WS_SCALAR && op != WS_DELEGATE) return 0;
    int64_t slot = ws_attrs(&session->graph, id)[0];
    if (op == WS_DELEGATE) return ws_add_delegate(side, copy, session->delegates.items[slot].object, false);
    set_slot(&side->graph, copy, op == WS_INPUT ? side->slots.count : side->scalars.count);
    if (op == WS_SCALAR) return WS_PUSH(side->scalars, session->scalars.items[slot]) ? 0 : ws_no_memory();
    if (!WS_PUSH(side->slots, session->slots.items[slot])) return ws_no_memory();
    Py_INCREF(session->slots.items[slot].owner);
    return 0;
}

/* Leaves the copy's id in the session's `renamed`. */
static int copy_node(ws_session *session, ws_session *side, ws_id id)
{
    const ws_graph *graph = &session->graph;
    ws_id *renamed = session->renamed.items;
    const ws_tensor *stored = stored_value(&session->prechecks, id);
    if (stored) {
        int slot = ws_add_slot(side, &stored->layout, stored->object);
        renamed[id] = ws_input(&side->graph, slot, stored->layout.dtype, &stored->layout.shape, NULL);
        return slot < 0 ? -1 : 0;
    }
    if (ws_op_of(graph, id) == WS_RESULT) return 0; /* it came with its delegate */
    ws_id last = id + (ws_op_of(graph, id) == WS_DELEGATE ? (ws_id)ws_attrs(graph, id)[1] : 0);
    for (ws_id at = id; at <= last; at++) {
        renamed[at] = ws_append_copy(&side->graph, graph, at, renamed);
        if (ws_map_get(&session->prechecks.computed, key_for(at)) < 0 &&
            !ws_map_put(&session->prechecks.computed, key_for(at), NOT_STORED))
            side->graph.failed = true;
    }
    return side->graph.failed ? ws_no_memory() : bind_like(side, renamed[id], session, id);
}

static int store(ws_session *session, ws_session *side, ws_id id)
{
    ws_prechecks *prechecks = &session->prechecks;
    if (stored_value(prechecks, id)) return 0;
    ws_tensor tensor = {.layout = {.dtype = ws_dtype_of(&session->graph, id),
                                   .shape = ws_shape_of(&session->graph, id),
                                   .device = session->placement.device}};
    ws_row_major(&tensor.layout.shape, tensor.layout.strides);
    if (!WS_RESERVE(prechecks->stored, 1)) return ws_no_memory();
    if (!(tensor.object = ws_new_tensor(&tensor.layout))) return -1;
    prechecks->stored.items[prechecks->stored.count++] = tensor; /* NOLINT(*NullDereference): reserved */
    int slot = ws_add_slot(side, &tensor.layout, tensor.object);
    if (slot < 0) return -1;
    ws_output(&side->graph, slot, session->renamed.items[id], WS_FRESH, tensor.layout.strides);
    bool noted = ws_map_put(&prechecks->computed, key_for(id), (int)prechecks->stored.count - 1);
    return noted && !side->graph.failed ? 0 : ws_no_memory();
}

static bool communicates(const cone *found)
{
    const ws_session *session = found->session;
    for (size_t i = 0; session->communicates && i < found->nodes.count; i++) {
        ws_id id = found->nodes.items[i];
        if (ws_op_of(&session->graph, id) == WS_DELEGATE &&
            session->delegates.items[ws_attrs(&session->graph, id)[0]].communicates)
            return true;
    }
    return false;
}

/* 1 if the side graph ran to its end. */
static int run_cone(const cone *found)
{
    ws_session *session = found->session, *side = session->prechecks.side;
    if (!side && !(side = session->prechecks.side = ws_allocate(1, sizeof *side))) return -1;
    side->placement = session->placement;
    int status = WS_RESERVE(session->renamed, session->graph.nodes.count) ? 0 : ws_no_memory();
    for (size_t i = 0; !status && i < found->nodes.count; i++)
        status = copy_node(session, side, found->nodes.items[i]);
    for (size_t i = 0; !status && i < found->reused.count; i++)
        status = store(session, side, found->reused.items[i]);
    if (!status) status = ws_run_aside(session, side);
    ws_exception raised = ws_set_aside();
    ws_session_reset(side);
    ws_raise_again(raised);
    return status;
}

/* Takes the checks that need no program off the list. */
static int pass_small_checks(ws_session *session)
{
    ws_prechecks *prechecks = &session->prechecks;
    size_t left = 0;
    WS_EACH (waiting, prechecks->waiting) {
        ws_cone small = {.count = 0};
        bool is_small =
            ws_extend_cone(&small, &session->graph, waiting->node) && ws_can_compute_aside(session, &small);
        int passes = is_small ? ws_compute_aside(session, &small, NULL, NULL) : 0;
        if (passes < 0) return -1;
        if (!passes) prechecks->waiting.items[left++] = *waiting;
    }
    prechecks->waiting.count = left;
    return 0;
}

int ws_precheck(ws_session *session)
{
    if (pass_small_checks(session)) return -1;
    cone found = {.session = session};
    int status = find_cone(&found) ? 0 : ws_no_memory();
    if (!status && communicates(&found))
        session->flush_soon = WS_CHECK_NEEDS_RANKS;
    else if (!status && found.nodes.count && !(status = run_cone(&found)))
        session->flush_soon = WS_FAILED_CHECK;
    session->prechecks.waiting.count = 0;
    if (status < 0) ws_map_clear(&session->prechecks.computed); /* some may never have been stored */
    free(found.nodes.items);
    free(found.reused.items);
    ws_map_free(&found.included);
    return status < 0 ? -1 : 0;
}
