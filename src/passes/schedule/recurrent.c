#include "passes/schedule/recurrent.h"

enum { GATE_COST = 16 };

void ws_shape_recurrent_nest(const ws_graph *graph, ws_nest *nest)
{
    const ws_id id = nest->node;
    const int operands = ws_operand_count(graph, id);
    nest->rank = operands + 2;
    nest->whole = ~0U;
    for (int axis = 0; axis < nest->rank; axis++) {
        nest->sizes[axis] = axis < operands    ? ws_elements(graph, ws_operand(graph, id, axis))
                            : axis == operands ? ws_elements(graph, id)
                                               : ws_packed_weight_elements(graph, id);
        ws_access *access = &nest->accesses.items[axis];
        *access = (ws_access){.buffer = access->buffer, .writes = access->writes, .offset = access->offset};
        access->strides[axis] = 1;
    }
}

int64_t ws_packed_weight_elements(const ws_graph *graph, ws_id id)
{
    const ws_recurrence r = ws_recurrence_of(graph, id);
    return ws_times(ws_times(ws_cells[r.cell].gates, r.width), ws_padded(r.width, WS_WIDEST_PANEL));
}

double ws_recurrent_cost(const ws_graph *graph, ws_id id)
{
    const ws_recurrence r = ws_recurrence_of(graph, id);
    const int64_t width = ws_typical(r.width),
                  vectors = ws_cells[r.cell].gates * ws_ceil_div(width, WS_COST_LANES);
    return (double)ws_typical(r.rows) * (double)(vectors * ws_dtype_bytes(r.dtype)) / 4 *
           (GATE_COST + 0.6 * (double)width);
}
