/* One line for each node, such as `v3 = sum(v2) {1} : f32[1,4]`, with the attrs in braces. */

#include "ir/graph.h"

static void print_list(ws_text *out, const int64_t *numbers, int count)
{
    for (int i = 0; i < count; i++) {
        if (i) ws_print(out, ",");
        ws_print_number(out, numbers[i]);
    }
}

void ws_dump(const ws_graph *graph, ws_text *out)
{
    for (ws_id id = 0; id < ws_count(graph); id++) {
        const ws_node *node = ws_at(graph, id);
        ws_print(out, "v%d = %s(", id, ws_ops[node->op].name);
        for (int i = 0; i < (int)node->operand_count; i++)
            ws_print(out, "%sv%d", i ? ", " : "", ws_operand(graph, id, i));
        ws_print(out, ")");
        if (node->op == WS_CONST && ws_is_float((ws_dtype)node->dtype)) {
            ws_print(out, " {%.17g}", ws_const_value(graph, id));
        } else if (node->attr_count) {
            ws_print(out, " {");
            print_list(out, ws_attrs(graph, id), node->attr_count);
            ws_print(out, "}");
        }
        ws_print(out, " : %s[", ws_dtypes[node->dtype].name);
        print_list(out, ws_sizes(graph, id), node->rank);
        ws_print(out, "]\n");
    }
}
