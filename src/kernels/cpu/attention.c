/* Attention is a call of prelude/attention.h, with three products generated for its width. */
#include "ir/attention.h"

#include "ir/strides.h"
#include "kernels/cpu/nest.h"

extern const char ws_prelude_attention[];

enum { QUERIES = 128, KEYS = 96 };
enum {
    SCORE_BLOCKS = 2,
    QUERY_BLOCKS = 5,
    KEY_BLOCKS = 2,
    QUERY_ROWS = 2
}; /* that the backward pass holds */

static void set_product(ws_nest_emitter *emit, const char *name, ws_gemm gemm)
{
    gemm.dtype = WS_F32;
    const ws_routine function = ws_emit_gemm(emit->file, emit->routines, &gemm);
    emit->scratch_bytes = ws_max(emit->scratch_bytes, function.scratch_bytes);
    ws_line(emit->out, "a.%s = gemm_%d;", name, function.number);
}

void ws_emit_attention_nest(ws_nest_emitter *emit)
{
    const ws_graph *graph = &emit->schedule->graph;
    const ws_attention a = ws_attention_of(graph, emit->nest->node);
    ws_require_tiles(emit->file, emit->routines);
    if (!emit->routines->has_attention)
        ws_print(emit->file, "#define WS_QUERIES %d\n#define WS_KEYS %d\n%s\n", QUERIES, KEYS,
                 ws_prelude_attention);
    emit->routines->has_attention = true;

    ws_line(emit->out, "ws_attention a = {%s, %s, %s, %s, " I64 ", %d, .query = p0, p1, p2%s};",
            ws_nest_size(emit, a.batch).text, ws_nest_size(emit, a.heads).text,
            ws_nest_size(emit, a.queries).text, ws_nest_size(emit, a.keys).text, a.width, a.causal,
            a.backward ? ", p3, p4" : "");
    if (a.mask) {
        const ws_shape shape = ws_shape_of(graph, ws_operand(graph, emit->nest->node, a.mask));
        const ws_layout layout = ws_dense_layout(&shape, NULL);
        ws_line(emit->out, "a.mask = p%d;", a.mask);
        for (int axis = 0; axis < shape.rank; axis++)
            ws_line(emit->out, "a.mask_strides[%d] = %s;", axis,
                    ws_nest_size(emit, layout.strides[axis]).text);
    }
    const ws_matrix_strides rows = {a.width, 1}, columns = {1, a.width}, scores = {QUERIES, 1};
    /* In order, so that both passes round the scores alike. */
    set_product(emit, "to_scores",
                (ws_gemm){.m = KEYS, QUERIES, a.width, rows, scores, scores, .in_order = true});
    set_product(emit, "to_queries", (ws_gemm){.m = a.width, QUERIES, KEYS, columns, scores, scores, true});
    if (a.backward)
        set_product(emit, "to_keys", (ws_gemm){.m = KEYS, a.width, QUERIES, scores, rows, rows, true});
    emit->scratch_bytes += ws_dtype_bytes(WS_F32) * ((int64_t)QUERIES * (SCORE_BLOCKS * KEYS + QUERY_ROWS) +
                                                     a.width * (QUERY_BLOCKS * QUERIES + KEY_BLOCKS * KEYS));
    ws_line(emit->out, "ws_%s(&a, p%zu, piece);", ws_ops[ws_op_of(graph, emit->nest->node)].name,
            emit->nest->accesses.count - 1);
}
