/* A recurrence is a call of prelude/recurrent.h, whose code serves every size. */
#include "ir/recurrent.h"

#include "kernels/cpu/nest.h"

extern const char ws_prelude_recurrent[];

enum { ROWS_AT_ONCE = 48, WIDEST_PANEL = 32 };

static void require_prelude(const ws_nest_emitter *emit, ws_dtype dtype)
{
    if (emit->routines->recurrent_dtypes >> dtype & 1) return;
    emit->routines->recurrent_dtypes |= 1U << dtype;
    ws_require_tiles(emit->file, emit->routines);
    ws_print(emit->file, "#define WS_TYPED(name) name##%s\n%s\n#undef WS_TYPED\n", ws_dtypes[dtype].name,
             ws_prelude_recurrent);
}

void ws_emit_recurrent_nest(ws_nest_emitter *emit)
{
    const ws_recurrence r = ws_recurrence_of(&emit->schedule->graph, emit->nest->node);
    const ws_cell_info *cell = &ws_cells[r.cell];
    const char *type = ws_dtypes[r.dtype].name, *way = r.op == WS_RECUR ? "forward" : "backward";
    const int result = WS_COUNTS_OPERAND + (r.counts > 0);
    require_prelude(emit, r.dtype);
    /* The products of some rows, and one row's worth of what is not saved. */
    emit->scratch_bytes = (ROWS_AT_ONCE * cell->gates + cell->saved) * ws_round_up(r.width, WIDEST_PANEL) *
                          ws_dtype_bytes(r.dtype);
    ws_open(emit->out, "const ws_layer layer =");
    ws_line(emit->out,
            ".gates = %" PRId64 ", .states = %" PRId64 ", .saved = %" PRId64 ", .width = %" PRId64 ",",
            cell->gates, cell->states, r.saves ? cell->saved : 0, r.width);
    ws_line(emit->out, ".reversed = %d, .has_own_share = %d, .rows_at_once = %d,", r.reversed,
            r.cell == WS_CELL_GRU, ROWS_AT_ONCE);
    ws_line(emit->out, ".rows = %" PRId64 ", .batch = %" PRId64 ",", r.rows, r.batch);
    if (r.counts) ws_line(emit->out, ".counts = p%d, .steps = %" PRId64 ",", WS_COUNTS_OPERAND, r.counts);
    emit->out->depth--;
    ws_line(emit->out, "};");
    ws_line(emit->out, "ws_recur_%s_%s(layer, ws_%s_%s_%s, p0, p1, p2, p3, p%d, p%d, piece);", way, type,
            cell->name, way, type, result, result + 1);
}
