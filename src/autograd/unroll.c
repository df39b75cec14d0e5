#include "autograd/unroll.h"

#include <stdlib.h>

#include "ir/build.h"

typedef struct {
    ws_graph *graph;
    const ws_recurrence *recurrence;
    ws_id states[2]; /* h, and for an LSTM c: [batch, width] */
} unrolling;

static ws_id gate(const unrolling *work, ws_id gates, int number)
{
    return ws_slice(work->graph, gates, 1, number * work->recurrence->width, work->recurrence->width, 1);
}

static void step_gru(unrolling *work, ws_id x, ws_id share)
{
    ws_graph *graph = work->graph;
    ws_id gates[2]; /* r and z */
    for (int i = 0; i < 2; i++) {
        const ws_id own = gate(work, x, i);
        gates[i] = ws_unary(graph, WS_SIGMOID, ws_binary(graph, WS_ADD, own, gate(work, share, i)));
    }
    const ws_id reset = ws_binary(graph, WS_MUL, gates[0], gate(work, share, 2));
    const ws_id n = ws_unary(graph, WS_TANH, ws_binary(graph, WS_ADD, gate(work, x, 2), reset));
    const ws_id kept = ws_binary(graph, WS_MUL, ws_binary(graph, WS_SUB, work->states[0], n), gates[1]);
    work->states[0] = ws_binary(graph, WS_ADD, kept, n);
}

static void step_lstm(unrolling *work, ws_id sums)
{
    ws_graph *graph = work->graph;
    ws_id gates[4]; /* i, f, g and o */
    for (int i = 0; i < 4; i++)
        gates[i] = ws_unary(graph, i == 2 ? WS_TANH : WS_SIGMOID, gate(work, sums, i));
    const ws_id kept = ws_binary(graph, WS_MUL, gates[1], work->states[1]);
    work->states[1] = ws_binary(graph, WS_ADD, kept, ws_binary(graph, WS_MUL, gates[0], gates[2]));
    work->states[0] = ws_binary(graph, WS_MUL, gates[3], ws_unary(graph, WS_TANH, work->states[1]));
}

static void step(unrolling *work, ws_id x, ws_id w, ws_id bias)
{
    ws_graph *graph = work->graph;
    const ws_cell cell = work->recurrence->cell;
    const ws_id product = ws_matmul(graph, work->states[0], ws_transpose(graph, w));
    const ws_id share = ws_binary(graph, WS_ADD, product, bias);
    if (cell == WS_CELL_GRU)
        step_gru(work, x, share);
    else if (cell == WS_CELL_LSTM)
        step_lstm(work, ws_binary(graph, WS_ADD, x, share));
    else
        work->states[0] =
            ws_unary(graph, cell == WS_CELL_TANH ? WS_TANH : WS_RELU, ws_binary(graph, WS_ADD, x, share));
}

/* [steps * batch, 1]: each sequence's row at each step, or one past the last row if it has ended. */
static ws_id padded_rows(ws_graph *graph, const ws_recurrence *r, ws_id counts)
{
    const ws_shape column = {2, {r->counts, 1}};
    counts = ws_reshape(graph, counts, &column);
    const ws_id ends = ws_shaped(graph, WS_CUMSUM, WS_I64, &column, 1, &counts, &(int64_t){0});
    const ws_id sequence = ws_shaped(graph, WS_IOTA, WS_I64, &(ws_shape){1, {r->batch}}, 0, NULL, NULL);
    const ws_id rows = ws_binary(graph, WS_ADD, ws_binary(graph, WS_SUB, ends, counts), sequence);
    const ws_id lasts = ws_binary(graph, WS_LT, sequence, counts);
    return ws_reshape(graph, ws_where(graph, lasts, rows, ws_const(graph, WS_I64, (double)r->rows)),
                      &(ws_shape){2, {r->counts * r->batch, 1}});
}

void ws_unroll(ws_graph *graph, const ws_recurrence *r, const ws_id *operands, ws_id sections[2])
{
    const int64_t steps = r->counts ? r->counts : r->rows / r->batch, states = ws_cells[r->cell].states;
    const ws_shape state = {2, {r->batch, r->width}}, ends = ws_section_shape(r, WS_ENDS);
    ws_id *outputs = calloc((size_t)steps, sizeof *outputs);
    sections[WS_OUTPUTS] = sections[WS_ENDS] = WS_NONE;
    if (!outputs) {
        graph->failed = true;
        return;
    }
    unrolling work = {graph, r, {WS_NONE, WS_NONE}};
    for (int i = 0; i < states; i++)
        work.states[i] = ws_reshape(graph, ws_slice(graph, operands[3], 0, i, 1, 1), &state);
    /* With counts, every sequence goes through every step, and keeps its state where it has no row. */
    const ws_id rows = r->counts ? padded_rows(graph, r, operands[WS_COUNTS_OPERAND]) : WS_NONE;
    const ws_id x = r->counts ? ws_gather(graph, operands[0], rows, 0) : operands[0];
    const ws_id has_row =
        r->counts ? ws_binary(graph, WS_LT, rows, ws_const(graph, WS_I64, (double)r->rows)) : WS_NONE;
    for (int64_t turn = 0; turn < steps; turn++) {
        const int64_t t = r->reversed ? steps - 1 - turn : turn;
        const unrolling before = work;
        step(&work, ws_slice(graph, x, 0, t * r->batch, r->batch, 1), operands[1], operands[2]);
        for (int i = 0; r->counts && i < states; i++)
            work.states[i] = ws_where(graph, ws_slice(graph, has_row, 0, t * r->batch, r->batch, 1),
                                      work.states[i], before.states[i]);
        outputs[t] = work.states[0];
    }
    ws_id all = ws_shaped(graph, WS_CONCAT, r->dtype, &(ws_shape){2, {steps * r->batch, r->width}},
                          (int)steps, outputs, &(int64_t){0});
    if (r->counts) {
        const ws_id zeros = ws_full(graph, r->dtype, &(ws_shape){2, {r->rows + 1, r->width}}, 0);
        all = ws_slice(graph, ws_scatter(graph, WS_SCATTER, zeros, rows, all, 0), 0, 0, r->rows, 1);
    }
    const ws_id joined = ws_shaped(graph, WS_CONCAT, r->dtype, &(ws_shape){2, {states * r->batch, r->width}},
                                   (int)states, work.states, &(int64_t){0});
    sections[WS_OUTPUTS] = all;
    sections[WS_ENDS] = ws_reshape(graph, joined, &ends);
    free(outputs);
}
