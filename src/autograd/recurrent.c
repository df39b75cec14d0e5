#include "autograd/recurrent.h"

#include "autograd/autograd.h"
#include "autograd/unroll.h"

enum { X, W, BIAS, INITIAL, FLOAT_OPERANDS };

/* By section: OUTPUTS and ENDS, or WS_NONE. Adding them up into a gradient of the whole node would write
 * zeros for all that it saves. False if another part has a gradient. */
static bool find_cotangents(const ws_sums *sums, ws_id id, ws_id cotangents[2])
{
    const ws_recurrence r = ws_recurrence_of(sums->graph, id);
    cotangents[WS_OUTPUTS] = cotangents[WS_ENDS] = WS_NONE;
    for (int32_t at = ws_sum_of(sums, id)->last_part; at != WS_NONE; at = sums->parts.items[at].previous) {
        const ws_window *part = &sums->parts.items[at].window;
        const ws_section section = part->layout.offset ? WS_ENDS : WS_OUTPUTS;
        const ws_shape shape = ws_section_shape(&r, section);
        ws_layout layout = ws_dense_layout(&shape, NULL);
        layout.offset = ws_section_start(&r, section);
        if (!ws_shape_equal(&shape, &part->shape) || !ws_layout_equal(&layout, &part->layout)) return false;
        ws_id *sum = &cotangents[section];
        *sum = *sum == WS_NONE ? part->value : ws_binary(sums->graph, WS_ADD, *sum, part->value);
    }
    return ws_sum_of(sums, id)->whole == WS_NONE;
}

static void add_operand_term(ws_sums *sums, ws_id id, int number, ws_id term)
{
    const ws_id operand = ws_operand(sums->graph, id, number);
    if (term != WS_NONE && ws_is_wanted(sums, operand)) ws_add_term(sums, operand, term);
}

static void go_back_at_once(ws_sums *sums, ws_id id, const ws_id cotangents[2])
{
    ws_graph *graph = sums->graph;
    ws_recurrence r = ws_recurrence_of(graph, id);
    ws_id operands[] = {id, ws_operand(graph, id, W), cotangents[WS_OUTPUTS], cotangents[WS_ENDS],
                        r.counts ? ws_operand(graph, id, WS_COUNTS_OPERAND) : WS_NONE};
    for (ws_section section = WS_OUTPUTS; section <= WS_ENDS; section++) {
        const ws_shape shape = ws_section_shape(&r, section);
        if (cotangents[section] == WS_NONE) operands[2 + section] = ws_zeros(graph, id, &shape);
    }
    r.op = WS_RECUR_BACK;
    const ws_id back = ws_recur(graph, &r, operands), to_x = ws_section_of(graph, back, WS_TO_X);
    const ws_id to_share = r.cell == WS_CELL_GRU ? ws_section_of(graph, back, WS_TO_SHARE) : to_x;
    const ws_id previous = ws_section_of(graph, id, WS_PREVIOUS);
    add_operand_term(sums, id, X, to_x);
    add_operand_term(sums, id, BIAS, to_share);
    add_operand_term(sums, id, W, ws_matmul(graph, ws_transpose(graph, to_share), previous));
    add_operand_term(sums, id, INITIAL, ws_section_of(graph, back, WS_TO_INITIAL));
}

static ws_status go_back_by_steps(ws_sums *sums, ws_id id, const ws_id cotangents[2], ws_error *error)
{
    ws_graph *graph = sums->graph;
    const ws_recurrence r = ws_recurrence_of(graph, id);
    ws_id operands[FLOAT_OPERANDS + 1], sections[2], gradients[FLOAT_OPERANDS];
    for (int i = 0; i < ws_operand_count(graph, id); i++) { /* copies, so that none depends on another */
        const ws_id operand = ws_operand(graph, id, i);
        const ws_shape shape = ws_shape_of(graph, operand);
        operands[i] = ws_shaped(graph, WS_CAST, ws_dtype_of(graph, operand), &shape, 1, &operand, NULL);
    }
    ws_unroll(graph, &r, operands, sections);
    const ws_status status =
        ws_differentiate(graph, 2, sections, cotangents, FLOAT_OPERANDS, operands, gradients, error);
    for (int i = 0; i < FLOAT_OPERANDS && status == WS_OK; i++)
        add_operand_term(sums, id, i, gradients[i]);
    return status;
}

ws_status ws_recurrence_rule(ws_sums *sums, ws_id id, bool again, ws_error *error)
{
    ws_id cotangents[2];
    if (!find_cotangents(sums, id, cotangents))
        return ws_fail(error, WS_UNSUPPORTED, "only the outputs and ends of v%d have derivatives", id);
    if (cotangents[WS_OUTPUTS] == WS_NONE && cotangents[WS_ENDS] == WS_NONE) return WS_OK;
    if (again || !ws_recurrence_of(sums->graph, id).saves)
        return go_back_by_steps(sums, id, cotangents, error);
    go_back_at_once(sums, id, cotangents);
    return WS_OK;
}
