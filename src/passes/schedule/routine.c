#include "passes/schedule/routine.h"

#include "ir/attention.h"

enum { SCAN_COST = 6, SORT_COST = 50 }; /* for each key, and for each one that is chosen */
enum { FORWARD_PRODUCTS = 2, BACKWARD_PRODUCTS = 5, MULTIPLY_ADDS_IN_A_CYCLE = 20 };

void ws_shape_routine_nest(const ws_graph *graph, ws_nest *nest)
{
    const ws_id id = nest->node;
    const int operands = ws_operand_count(graph, id);
    const int last = ws_at(graph, id)->rank - 1;
    const int64_t rows =
        ws_op_of(graph, id) == WS_ORDER ? ws_quotient(ws_elements(graph, id), ws_sizes(graph, id)[last]) : 1;
    nest->rank = operands + 2;
    nest->sizes[0] = rows;
    nest->whole = ~1U;
    for (int i = 0; i <= operands; i++) {
        const int64_t length =
            ws_quotient(ws_elements(graph, i < operands ? ws_operand(graph, id, i) : id), rows);
        ws_access *access = &nest->accesses.items[i];
        *access = (ws_access){.buffer = access->buffer, .writes = access->writes, .offset = access->offset};
        access->strides[0] = rows == 1 ? 0 : length;
        access->strides[i + 1] = 1;
        nest->sizes[i + 1] = length;
    }
}

double ws_routine_cost(const ws_graph *graph, ws_id id)
{
    if (ws_op_of(graph, id) == WS_ORDER)
        return (double)ws_typical_elements(graph, ws_operand(graph, id, 0)) * SCAN_COST +
               (double)ws_typical_elements(graph, id) * SORT_COST;
    const ws_attention a = ws_attention_of(graph, id);
    return (double)ws_typical_elements(graph, ws_operand(graph, id, 0)) * (double)ws_typical(a.keys) *
           (a.backward ? BACKWARD_PRODUCTS : FORWARD_PRODUCTS) / MULTIPLY_ADDS_IN_A_CYCLE / (1 + a.causal);
}
