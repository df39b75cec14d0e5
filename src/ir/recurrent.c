#include "ir/recurrent.h"

#include "ir/build.h"

#define CELL_ROW(id, name, gates, states, saved) {name, gates, states, saved},
const ws_cell_info ws_cells[WS_CELL_COUNT] = {WS_CELLS(CELL_ROW)};

ws_shape ws_section_shape(const ws_recurrence *r, ws_section section)
{
    const ws_cell_info *cell = &ws_cells[r->cell];
    switch (section) {
    case WS_ENDS:
    case WS_TO_INITIAL: return (ws_shape){3, {cell->states, r->batch, r->width}};
    case WS_SAVED: return (ws_shape){2, {r->rows, r->saves ? ws_times(cell->saved, r->width) : 0}};
    case WS_TO_X: return (ws_shape){2, {r->rows, ws_times(cell->gates, r->width)}};
    case WS_TO_SHARE:
        return (ws_shape){2, {r->rows, r->cell == WS_CELL_GRU ? ws_times(cell->gates, r->width) : 0}};
    default: return (ws_shape){2, {r->rows, r->width}};
    }
}

static int64_t section_elements(const ws_recurrence *r, ws_section section)
{
    ws_shape shape = ws_section_shape(r, section);
    return ws_shape_elements(&shape);
}

int64_t ws_section_start(const ws_recurrence *r, ws_section section)
{
    int64_t start = 0;
    for (ws_section before = section < WS_TO_X ? WS_OUTPUTS : WS_TO_X; before < section; before++)
        start = ws_plus(start, section_elements(r, before));
    return start;
}

static ws_shape result_shape(const ws_recurrence *r, ws_op op)
{
    ws_section last = op == WS_RECUR ? WS_SAVED : WS_TO_SHARE;
    return (ws_shape){1, {ws_plus(ws_section_start(r, last), section_elements(r, last))}};
}

static ws_shape operand_shape(const ws_recurrence *r, int number)
{
    const int64_t gates = ws_times(ws_cells[r->cell].gates, r->width);
    switch (number) {
    case 0: return r->op == WS_RECUR ? ws_section_shape(r, WS_TO_X) : result_shape(r, WS_RECUR);
    case 1: return (ws_shape){2, {gates, r->width}};
    case 2: return r->op == WS_RECUR ? (ws_shape){1, {gates}} : ws_section_shape(r, WS_OUTPUTS);
    case 3: return ws_section_shape(r, WS_ENDS);
    default: return (ws_shape){1, {r->counts}};
    }
}

ws_recurrence ws_recurrence_of(const ws_graph *graph, ws_id id)
{
    const ws_op op = ws_op_of(graph, id);
    const int64_t *attrs = ws_attrs(graph, id);
    const ws_shape rows = ws_shape_of(graph, ws_operand(graph, id, op == WS_RECUR ? 0 : 2)),
                   states = ws_shape_of(graph, ws_operand(graph, id, 3));
    const bool is_counted = ws_operand_count(graph, id) > WS_COUNTS_OPERAND;
    return (ws_recurrence){.op = op,
                           .dtype = ws_dtype_of(graph, id),
                           .cell = (ws_cell)attrs[0],
                           .reversed = attrs[1],
                           .saves = attrs[2],
                           .rows = rows.sizes[0],
                           .batch = states.sizes[1],
                           .width = states.sizes[2],
                           .counts =
                               is_counted ? ws_elements(graph, ws_operand(graph, id, WS_COUNTS_OPERAND)) : 0};
}

ws_id ws_recur(ws_graph *graph, const ws_recurrence *r, const ws_id *operands)
{
    const int64_t attrs[WS_RECURRENCE_ATTRS] = {r->cell, r->reversed, r->saves};
    const ws_shape shape = result_shape(r, r->op);
    return ws_append(graph, &(ws_spec){r->op, r->dtype, 1, WS_COUNTS_OPERAND + (r->counts > 0),
                                       WS_RECURRENCE_ATTRS, shape.sizes, operands, attrs});
}

ws_id ws_section_of(ws_graph *graph, ws_id id, ws_section section)
{
    if (graph->failed) return id;
    const ws_recurrence r = ws_recurrence_of(graph, id);
    const ws_shape shape = ws_section_shape(&r, section);
    int64_t strides[WS_MAX_RANK];
    ws_row_major(&shape, strides);
    return ws_view(graph, id, &shape, ws_section_start(&r, section), strides);
}

static bool has_shape(const ws_graph *graph, ws_id id, ws_shape expected)
{
    const ws_shape shape = ws_shape_of(graph, id);
    return ws_shape_equal(&shape, &expected) && ws_elements(graph, id);
}

bool ws_recurrence_valid(const ws_graph *graph, ws_id id)
{
    const int64_t *attrs = ws_attrs(graph, id);
    const int operands = ws_operand_count(graph, id);
    if (ws_at(graph, id)->attr_count != WS_RECURRENCE_ATTRS || attrs[0] < 0 || attrs[0] >= WS_CELL_COUNT ||
        (uint64_t)(attrs[1] | attrs[2]) > 1 || operands < WS_COUNTS_OPERAND ||
        operands > WS_COUNTS_OPERAND + 1)
        return false;
    const ws_recurrence r = ws_recurrence_of(graph, id);
    /* The first operand comes last: once the others fit, no count of its elements can overflow. */
    for (int i = operands - 1; i >= 0; i--) {
        const ws_id operand = ws_operand(graph, id, i);
        if (!has_shape(graph, operand, operand_shape(&r, i)) ||
            ws_dtype_of(graph, operand) != (i == WS_COUNTS_OPERAND ? WS_I64 : r.dtype))
            return false;
    }
    return ws_is_accepted(WS_ACCEPTS_FLOAT, r.dtype) &&
           (r.counts || ws_at_example(r.rows) % ws_at_example(r.batch) == 0) &&
           (r.saves || r.op == WS_RECUR) && has_shape(graph, id, result_shape(&r, r.op));
}
