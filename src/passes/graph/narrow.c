/* A lowering widens half types before it multiplies them. Where the target's library takes them as they are,
 * this pass gives it the narrow operands. The sums are float32 either way. */
#include <stdlib.h>

#include "ir/build.h"
#include "passes/graph/passes.h"

/* In `result`: the value that the node was widened from, through any views; or WS_NONE. */
static ws_id narrow_form(const ws_graph *graph, ws_id id, ws_graph *result, const ws_id *renamed,
                         const ws_id *narrow)
{
    const ws_op op = ws_op_of(graph, id);
    if (op != WS_CAST && op != WS_VIEW) return WS_NONE;
    const ws_id source = ws_operand(graph, id, 0);
    if (op == WS_CAST)
        return ws_dtype_of(graph, id) == WS_F32 && ws_is_half(ws_dtype_of(graph, source)) ? renamed[source]
                                                                                          : WS_NONE;
    if (narrow[source] == WS_NONE) return WS_NONE;
    const ws_shape shape = ws_shape_of(graph, id);
    return ws_view(result, narrow[source], &shape, ws_attrs(graph, id)[0], ws_attrs(graph, id) + 1);
}

static ws_id narrow_product(const ws_graph *graph, ws_id id, const ws_engine *engine, ws_graph *result,
                            const ws_id *narrow)
{
    const ws_id operands[] = {narrow[ws_operand(graph, id, 0)], narrow[ws_operand(graph, id, 1)]};
    if (operands[0] == WS_NONE || operands[1] == WS_NONE) return WS_NONE;
    const ws_shape shape = ws_shape_of(graph, id);
    const int last = shape.rank - 1;
    const ws_offered_product product = {ws_dtype_of(result, operands[0]), shape.sizes[last - 1],
                                        shape.sizes[last], ws_sizes(graph, ws_operand(graph, id, 0))[last],
                                        false};
    if (product.dtype != ws_dtype_of(result, operands[1]) || !engine->takes(&product)) return WS_NONE;
    return ws_shaped(result, WS_MATMUL, WS_F32, &shape, 2, operands, NULL);
}

bool ws_narrow_products(const ws_graph *graph, const ws_target *target, const bool *repeated,
                        ws_graph *result, ws_id *renamed)
{
    ws_id *narrow = calloc((size_t)ws_count(graph) + 1, sizeof *narrow);
    if (!narrow) return false;
    for (ws_id id = 0; id < ws_count(graph) && !result->failed; id++) {
        const bool may_narrow = ws_op_of(graph, id) == WS_MATMUL && target->engine && !repeated[id];
        renamed[id] = may_narrow ? narrow_product(graph, id, target->engine, result, narrow) : WS_NONE;
        if (renamed[id] == WS_NONE) renamed[id] = ws_append_copy(result, graph, id, renamed);
        narrow[id] = narrow_form(graph, id, result, renamed, narrow);
    }
    free(narrow);
    return !result->failed;
}
