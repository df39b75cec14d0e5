#include "autograd/autograd.h"

#include "autograd/formula.h"
#include "autograd/products.h"
#include "autograd/recurrent.h"
#include "autograd/rules.h"

static bool in_graph(const ws_graph *graph, ws_id id)
{
    return id >= 0 && id < ws_count(graph);
}

static bool cotangent_fits(const ws_graph *graph, ws_id output, ws_id cotangent)
{
    if (!in_graph(graph, output) || !in_graph(graph, cotangent)) return false;
    ws_shape shape = ws_shape_of(graph, output), from = ws_shape_of(graph, cotangent);
    return ws_broadcasts_to(&from, &shape);
}

/* Whether the gradient of `id` reaches an operand that depends on an input. */
static bool passes_gradient(const ws_sums *sums, ws_id id)
{
    const ws_graph *graph = sums->graph;
    ws_op op = ws_op_of(graph, id);
    if (op == WS_BITCAST || (op != WS_DELEGATE && !ws_is_float(ws_dtype_of(graph, id)))) return false;
    bool by_formula = ws_ops[op].kind != WS_KIND_STRUCTURED || *ws_ops[op].derivative;
    for (int i = 0; i < ws_operand_count(graph, id); i++)
        if (ws_is_wanted(sums, ws_operand(graph, id, i)) && (!by_formula || ws_has_formula(op, i)))
            return true;
    return false;
}

static void mark_wanted(ws_sums *sums, int input_count, const ws_id *inputs)
{
    for (int i = 0; i < input_count; i++) {
        if (inputs[i] > sums->last || !ws_is_float(ws_dtype_of(sums->graph, inputs[i]))) continue;
        ws_sum *sum = ws_sum_of(sums, inputs[i]);
        sum->wanted = sum->is_input = true;
    }
    for (ws_id id = sums->first; id <= sums->last; id++) {
        if (!passes_gradient(sums, id)) continue;
        ws_sum_of(sums, id)->wanted = true;
        if (ws_op_of(sums->graph, id) == WS_MATMUL) ws_count_product(sums, id);
    }
}

/* Its zeros do not depend on the gradient that reaches it, so they have no derivative, as in eager. */
static bool is_shut_gate(const ws_graph *graph, ws_id id)
{
    if (ws_op_of(graph, id) != WS_WITH_GATE) return false;
    ws_id condition = ws_operand(graph, id, 2);
    return ws_op_of(graph, condition) == WS_CONST && !ws_const_value(graph, condition);
}

static void apply_formulas(ws_sums *sums, ws_id id, ws_id gradient)
{
    ws_graph *graph = sums->graph;
    for (int i = 0; i < ws_operand_count(graph, id); i++) {
        ws_id operand = ws_operand(graph, id, i);
        if (!ws_is_wanted(sums, operand) || !ws_has_formula(ws_op_of(graph, id), i)) continue;
        ws_shape shape = ws_shape_of(graph, id);
        ws_id term =
            is_shut_gate(graph, id) ? ws_zeros(graph, id, &shape) : ws_apply_formula(graph, id, i, gradient);
        ws_add_term(sums, operand, ws_broadcast_with(graph, term, &shape));
    }
}

static ws_status sweep(ws_sums *sums, bool again, ws_error *error)
{
    ws_graph *graph = sums->graph;
    for (ws_id id = sums->last; id >= sums->first && !graph->failed; id--) {
        if (!ws_is_wanted(sums, id)) continue;
        if (ws_op_of(graph, id) == WS_RECUR) {
            ws_status status = ws_recurrence_rule(sums, id, again, error);
            if (status != WS_OK) return status;
            continue;
        }
        ws_settle_products(sums, id);
        ws_id gradient = ws_total(sums, id);
        if (gradient == WS_NONE || !passes_gradient(sums, id)) continue;
        ws_op op = ws_op_of(graph, id);
        if (*ws_ops[op].derivative)
            apply_formulas(sums, id, gradient);
        else if (ws_rules[op])
            ws_rules[op](sums, id, gradient);
        else
            return ws_fail(error, WS_UNSUPPORTED, "v%d, a %s, has no derivative", id, ws_ops[op].name);
    }
    return graph->failed ? ws_fail(error, WS_NO_MEMORY, "out of memory while differentiating") : WS_OK;
}

static ws_status differentiate(ws_graph *graph, int output_count, const ws_id *outputs,
                               const ws_id *cotangents, int input_count, const ws_id *inputs,
                               ws_id *gradients, bool again, ws_error *error)
{
    if (graph->failed) return ws_fail(error, WS_NO_MEMORY, "out of memory while building a graph");
    ws_id first = ws_count(graph), last = WS_NONE;
    for (int i = 0; i < input_count; i++) {
        if (!in_graph(graph, inputs[i])) return ws_fail(error, WS_INVALID, "input %d is not in the graph", i);
        if (inputs[i] < first) first = inputs[i];
    }
    for (int i = 0; i < output_count; i++) {
        if (cotangents[i] == WS_NONE) continue;
        if (!cotangent_fits(graph, outputs[i], cotangents[i]))
            return ws_fail(error, WS_INVALID, "cotangent %d does not fit its output", i);
        if (outputs[i] > last) last = outputs[i];
    }

    ws_sums sums;
    if (!ws_sums_start(&sums, graph, first, last))
        return ws_fail(error, WS_NO_MEMORY, "out of memory while differentiating");
    mark_wanted(&sums, input_count, inputs);
    for (int i = 0; i < output_count; i++)
        if (cotangents[i] != WS_NONE && ws_is_wanted(&sums, outputs[i]))
            ws_add_term(&sums, outputs[i], cotangents[i]);

    ws_status status = sweep(&sums, again, error);
    for (int i = 0; i < input_count; i++)
        gradients[i] = status == WS_OK ? ws_total(&sums, inputs[i]) : WS_NONE;
    ws_sums_free(&sums);
    return status;
}

ws_status ws_differentiate(ws_graph *graph, int output_count, const ws_id *outputs, const ws_id *cotangents,
                           int input_count, const ws_id *inputs, ws_id *gradients, ws_error *error)
{
    return differentiate(graph, output_count, outputs, cotangents, input_count, inputs, gradients, false,
                         error);
}

ws_status ws_differentiate_for_more(ws_graph *graph, int output_count, const ws_id *outputs,
                                    const ws_id *cotangents, int input_count, const ws_id *inputs,
                                    ws_id *gradients, ws_error *error)
{
    return differentiate(graph, output_count, outputs, cotangents, input_count, inputs, gradients, true,
                         error);
}
