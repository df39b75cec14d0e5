#include "ir/attention.h"

#include "ir/build.h"

enum { RANK = 4, FORWARD_OPERANDS = 3, BACKWARD_OPERANDS = 5 };

static int required_operands(const ws_graph *graph, ws_id id)
{
    return ws_op_of(graph, id) == WS_ATTEND ? FORWARD_OPERANDS : BACKWARD_OPERANDS;
}

ws_attention ws_attention_of(const ws_graph *graph, ws_id id)
{
    const int64_t *query = ws_sizes(graph, ws_operand(graph, id, 0));
    const int required = required_operands(graph, id);
    return (ws_attention){.backward = required == BACKWARD_OPERANDS,
                          .causal = ws_attrs(graph, id)[0] != 0,
                          .batch = query[0],
                          .heads = query[1],
                          .queries = query[2],
                          .keys = ws_sizes(graph, ws_operand(graph, id, 1))[2],
                          .width = query[3],
                          .mask = ws_operand_count(graph, id) > required ? required : 0};
}

static ws_shape result_shape(const ws_attention *a, bool backward)
{
    return (ws_shape){RANK,
                      {a->batch, a->heads, backward ? ws_plus(a->queries, ws_times(2, a->keys)) : a->queries,
                       ws_plus(a->width, !backward)}};
}

bool ws_attention_valid(const ws_graph *graph, ws_id id)
{
    const int count = ws_operand_count(graph, id), required = required_operands(graph, id);
    if (count < required || count > required + 1 || ws_at(graph, id)->attr_count != 1 ||
        ws_dtype_of(graph, id) != WS_F32)
        return false;
    for (int i = 0; i < count; i++) {
        const ws_id operand = ws_operand(graph, id, i);
        if (ws_at(graph, operand)->rank != RANK || ws_dtype_of(graph, operand) != WS_F32 ||
            !ws_elements(graph, operand))
            return false;
    }
    const ws_attention a = ws_attention_of(graph, id);
    const ws_shape key = {RANK, {a.batch, a.heads, a.keys, a.width}}, attended = result_shape(&a, false),
                   scores = {RANK, {a.batch, a.heads, a.queries, a.keys}};
    for (int i = 1; i < count; i++) {
        const ws_shape shape = ws_shape_of(graph, ws_operand(graph, id, i));
        if (i == a.mask ? !ws_broadcasts_to(&shape, &scores)
                        : !ws_shape_equal(&shape, i < FORWARD_OPERANDS ? &key : &attended))
            return false;
    }
    const ws_shape own = ws_shape_of(graph, id), wanted = result_shape(&a, a.backward);
    return ws_shape_equal(&own, &wanted);
}

ws_id ws_attend_back(ws_graph *graph, ws_id id, ws_id gradient)
{
    const ws_attention a = ws_attention_of(graph, id);
    const ws_shape shape = result_shape(&a, true);
    const ws_id operands[] = {ws_operand(graph, id, 0),
                              ws_operand(graph, id, 1),
                              ws_operand(graph, id, 2),
                              id,
                              gradient,
                              a.mask ? ws_operand(graph, id, a.mask) : WS_NONE};
    return ws_shaped(graph, WS_ATTEND_BACK, WS_F32, &shape, BACKWARD_OPERANDS + (a.mask > 0), operands,
                     &(int64_t){a.causal});
}
