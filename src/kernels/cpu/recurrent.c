/* A recurrence is a call of prelude/recurrent.h, whose code serves every size. */
#include "passes/schedule/recurrent.h"

#include "kernels/cpu/nest.h"

extern const char ws_prelude_recurrent[];

enum { ROWS_AT_ONCE = 48 };

static void require_prelude(const ws_nest_emitter *emit, ws_dtype dtype)
{
    if (emit->routines->recurrent_dtypes >> dtype & 1) return;
    emit->routines->recurrent_dtypes |= 1U << dtype;
    ws_require_tiles(emit->file, emit->routines);
    ws_print(emit->file, "#define WS_TYPED(name) name##%s\n%s\n#undef WS_TYPED\n", ws_dtypes[dtype].name,
             ws_prelude_recurrent);
}

static void set_field(const ws_nest_emitter *emit, const char *name, int64_t number)
{
    ws_line(emit->out, "layer.%s = %s;", name, ws_nest_size(emit, number).text);
}

void ws_emit_recurrent_nest(ws_nest_emitter *emit)
{
    const ws_recurrence r = ws_recurrence_of(&emit->schedule->graph, emit->nest->node);
    const ws_cell_info *cell = &ws_cells[r.cell];
    const char *type = ws_dtypes[r.dtype].name, *way = r.op == WS_RECUR ? "forward" : "backward";
    const int result = WS_COUNTS_OPERAND + (r.counts > 0);
    require_prelude(emit, r.dtype);
    /* The products of some rows, and one row's worth of what is not saved. */
    emit->scratch_bytes = ws_times((ROWS_AT_ONCE * cell->gates + cell->saved) * ws_dtype_bytes(r.dtype),
                                   ws_padded(r.width, WS_WIDEST_PANEL));
    ws_line(emit->out,
            "ws_layer layer = {.gates = %" PRId64 ", .states = %" PRId64 ", .saved = %" PRId64
            ", .has_own_share = %d, .reversed = %d};",
            cell->gates, cell->states, r.saves ? cell->saved : 0, r.cell == WS_CELL_GRU, r.reversed);
    set_field(emit, "rows_at_once", ROWS_AT_ONCE);
    set_field(emit, "width", r.width);
    set_field(emit, "rows", r.rows);
    set_field(emit, "batch", r.batch);
    if (r.counts) {
        set_field(emit, "steps", r.counts);
        ws_line(emit->out, "layer.counts = p%d;", WS_COUNTS_OPERAND);
    }
    ws_line(emit->out, "ws_recur_%s_%s(layer, ws_%s_%s_%s, p0, p1, p2, p3, p%d, p%d, piece);", way, type,
            cell->name, way, type, result, result + 1);
}
