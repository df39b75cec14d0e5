/* Puts a handle in the place of each number that varies, and states what the later passes may assume of it.
 */
#include <inttypes.h>

#include "ir/algebra.h"
#include "ir/attention.h"
#include "ir/sliding.h"
#include "passes/graph/passes.h"

#define LARGEST_EXACT ((int64_t)1 << 53) /* in a double */

/* The first of a node's attrs that is a stride, or WS_NONE. */
static int first_stride(ws_op op)
{
    return op == WS_VIEW || op == WS_PLACE || op == WS_INPUT ? 1 : op == WS_OUTPUT ? 2 : WS_NONE;
}

/* Each of these says why the number cannot vary, or gives NULL. */

static const char *vary_size(int64_t size)
{
    if (ws_at_example(size) < 1) return "a size that is 0 in the example";
    ws_assume_size(size);
    return NULL;
}

static const char *vary_attr(ws_node *node, int attr, int64_t number)
{
    ws_op op = (ws_op)node->op;
    if (op == WS_CONST) {
        node->op = WS_IOTA;
        bool is_exact = node->dtype == WS_I64 || (ws_assume_at_most(number, LARGEST_EXACT) &&
                                                  ws_assume_at_most(-LARGEST_EXACT, number));
        return is_exact ? NULL : "so large a constant";
    }
    if (first_stride(op) != WS_NONE && attr >= first_stride(op)) {
        ws_assume_at_least(number < 0 ? -number : number, 0);
        return NULL;
    }
    return op == WS_VIEW || op == WS_PLACE || op == WS_CHECK ? NULL : "an attribute";
}

static ws_status vary_number(const ws_graph *graph, ws_id id, int place, const ws_polynomial *polynomial,
                             ws_graph *varying, ws_error *error)
{
    ws_node *node = &varying->nodes.items[id];
    const char *name = ws_ops[ws_op_of(graph, id)].name;
    int64_t *own = &varying->numbers.items[node->numbers_at + (uint32_t)place],
            number = ws_number_for(polynomial);
    bool is_double = node->op == WS_CONST && ws_is_float((ws_dtype)node->dtype);
    if (is_double ? ws_const_value(graph, id) != (double)ws_at_example(number)
                  : *own != ws_at_example(number))
        return ws_fail(error, WS_INVALID, "v%d, a %s, does not stand at its sizing's example", id, name);
    if (!ws_varies(number)) return WS_OK;
    *own = number;
    const char *obstacle =
        place < node->rank ? vary_size(number) : vary_attr(node, place - node->rank, number);
    return obstacle ? ws_fail(error, WS_UNSUPPORTED, "%s cannot vary, in v%d, a %s", obstacle, id, name)
                    : WS_OK;
}

static ws_status check_limits(const ws_graph *varying, ws_error *error)
{
    for (ws_id id = 0; id < ws_count(varying); id++) {
        if (ws_is_attention(ws_op_of(varying, id)) && ws_varies(ws_attention_of(varying, id).width))
            return ws_fail(error, WS_UNSUPPORTED, "the width of a head cannot vary, in v%d", id);
        if (ws_op_of(varying, id) == WS_ORDER) {
            const int last = ws_at(varying, id)->rank - 1;
            const int64_t keys = ws_sizes(varying, ws_operand(varying, id, 0))[last];
            (void)ws_assume_at_most(ws_sizes(varying, id)[last],
                                    keys); /* which the verifier has seen to hold */
        }
        if (!ws_is_sliding(ws_op_of(varying, id))) continue;
        const ws_sliding sliding = ws_sliding_of(varying, id);
        if (ws_either_varies(sliding.x_channels, sliding.y_channels))
            return ws_fail(error, WS_UNSUPPORTED, "the channels cannot vary, in v%d, a %s", id,
                           ws_ops[sliding.op].name);
    }
    return WS_OK;
}

ws_status ws_vary_graph(const ws_graph *graph, const ws_sizing *sizing, ws_graph *varying, ws_error *error)
{
    if (!ws_graph_copy(varying, graph)) return ws_fail(error, WS_NO_MEMORY, "out of memory for a graph");
    size_t next = 0;
    for (ws_id id = 0; id < ws_count(graph); id++) {
        const ws_node *node = ws_at(graph, id);
        for (int place = 0; place < node->rank + node->attr_count; place++) {
            int64_t number = ws_sizes(graph, id)[place];
            if (node->op != WS_CONST && ws_looks_like_handle(number))
                return ws_fail(error, WS_UNSUPPORTED, "v%d has the number %" PRId64 ", which is reserved", id,
                               number);
            const ws_variable *variable =
                next < sizing->variables.count ? &sizing->variables.items[next] : NULL;
            if (!variable || variable->at != node->numbers_at + (uint32_t)place) continue;
            if (variable->polynomial >= sizing->polynomials.count) continue;
            ws_status status = vary_number(graph, id, place, &sizing->polynomials.items[variable->polynomial],
                                           varying, error);
            if (status != WS_OK) return status;
            next++;
        }
    }
    if (next < sizing->variables.count)
        return ws_fail(error, WS_INVALID, "variable %zu of the sizing is not one of the graph's numbers",
                       next);
    ws_error fault;
    if (ws_verify(varying, &fault) == WS_OK) return check_limits(varying, error);
    return ws_fail(error, WS_UNSUPPORTED, "sizes agree only by chance: at others, %s", fault.message);
}
