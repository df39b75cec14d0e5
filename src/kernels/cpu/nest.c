/* The nests that need no vectors of their own: products, which gemm/, conv/ or a library computes, and
 * indexing and scans. */
#include "kernels/cpu/nest.h"

#include "ir/strides.h"
#include "kernels/cpu/conv/sliding.h"
#include "passes/schedule/products.h"
#include "passes/schedule/sliding.h"

#define SIZE_OF(number) ws_nest_size(emit, number).text

extern const char ws_prelude_order[];

enum { LISTED = 1024, ROWS_AHEAD = 6, FETCHED_BYTES = 512, LONG_ROW = 32 };

ws_code ws_axis_length(const ws_nest_emitter *emit, int axis)
{
    return axis == emit->variable ? ws_code_of("n") : ws_nest_size(emit, emit->sizes[axis]);
}

void ws_open_axis(const ws_nest_emitter *emit, int axis)
{
    ws_open(emit->out, "for (int64_t i%d = 0; i%d < %s; i%d++)", axis, axis, ws_axis_length(emit, axis).text,
            axis);
}

ws_code ws_integer(int64_t value)
{
    return ws_size_code(NULL, value);
}

void ws_emit_gemm_nest(ws_nest_emitter *emit)
{
    const ws_access *a = emit->nest->accesses.items, *b = a + 1, *c = a + 2;
    int k = emit->nest->rank - 1, n = k - 1, m = k - 2;
    ws_gemm gemm = {.dtype = ws_access_dtype(emit, 2),
                    .m = emit->sizes[m],
                    .n = emit->sizes[n],
                    .k = emit->sizes[k],
                    .a = {a->strides[m], a->strides[k]},
                    .b = {b->strides[k], b->strides[n]},
                    .c = {c->strides[m], c->strides[n]},
                    .accumulate = emit->nest->accumulates,
                    .in_order = emit->nest->in_order};
    ws_routine function = ws_emit_gemm(emit->file, emit->routines, &gemm);
    emit->scratch_bytes = function.scratch_bytes;
    const ws_code sizes = ws_pass_sizes(emit->list, emit->routines, &function);
    unsigned batch = (1U << m) - 1;
    for (int axis = 0; axis < m; axis++)
        ws_open_axis(emit, axis);
    ws_line(emit->out, "gemm_%d(p0 + %s, p1 + %s, p2 + %s, piece->scratch%s);", function.number,
            ws_nest_distance(emit, 0, batch).text, ws_nest_distance(emit, 1, batch).text,
            ws_nest_distance(emit, 2, batch).text, sizes.text);
    ws_close_levels(emit->out, m);
}

void ws_emit_library_nest(ws_nest_emitter *emit)
{
    const ws_nest *nest = emit->nest;
    const ws_blas_gemm gemm = ws_blas_gemm_of(nest, emit->sizes);
    const int a = (int)(gemm.a.access - nest->accesses.items), b = 1 - a, batch_axes = nest->rank - 3;
    const bool scales = nest->accesses.items[WS_ALPHA].buffer != WS_NONE;
    ws_line(emit->out, "const ws_product product = {%d, %s, %s, %s, %d, %s, %d, %s, %s, %d, %d};",
            ws_access_dtype(emit, a), SIZE_OF(gemm.m), SIZE_OF(gemm.n), SIZE_OF(gemm.k), gemm.a.transposed,
            SIZE_OF(gemm.a.leading), gemm.b.transposed, SIZE_OF(gemm.b.leading), SIZE_OF(gemm.c.leading),
            scales, nest->accumulates);
    const unsigned batch = (1U << batch_axes) - 1;
    for (int axis = 0; axis < batch_axes; axis++)
        ws_open_axis(emit, axis);
    ws_line(emit->out, "piece->worker->run->multiply(&product, p%d + %s, p%d + %s, p2 + %s, %s);", a,
            ws_nest_distance(emit, a, batch).text, b, ws_nest_distance(emit, b, batch).text,
            ws_nest_distance(emit, WS_PRODUCT, batch).text, scales ? "p3" : "0");
    ws_close_levels(emit->out, batch_axes);
}

void ws_emit_sliding_nest(ws_nest_emitter *emit)
{
    const ws_sliding_kernel part = ws_sliding_part(&emit->schedule->graph, emit->nest, emit->sizes);
    ws_routine function = ws_emit_sliding(emit->file, emit->routines, &part);
    emit->scratch_bytes = function.scratch_bytes;
    ws_line(emit->out, "sliding_%d(p0, p1, p2, piece->scratch, piece->start%s);", function.number,
            ws_pass_sizes(emit->list, emit->routines, &function).text);
}

void ws_emit_order(ws_nest_emitter *emit)
{
    if (!emit->routines->has_order) ws_print(emit->file, "%s\n", ws_prelude_order);
    emit->routines->has_order = true;
    /* Two arrays of items, each a key and a place. */
    emit->scratch_bytes = ws_padded(ws_times(emit->sizes[1], 4 * ws_dtype_bytes(WS_I64)), WS_ALIGNMENT);
    ws_open_axis(emit, 0);
    ws_line(emit->out, "ws_order(p0 + %s, %s, p1 + %s, %s, %" PRId64 ", piece->scratch);",
            ws_nest_distance(emit, 0, 1).text, SIZE_OF(emit->sizes[1]), ws_nest_distance(emit, 1, 1).text,
            SIZE_OF(emit->sizes[2]), ws_attrs(&emit->schedule->graph, emit->nest->node)[0]);
    ws_close(emit->out);
}

/* As a place in this tile, if the indexed axis is cut. */
static void declare_index(const ws_nest_emitter *emit, int access, int indexed)
{
    const ws_code last = ws_nest_size(emit, ws_minus(emit->nest->sizes[indexed], 1));
    ws_line(emit->out, "int64_t i%d = p%d[%s];", indexed, access, ws_nest_distance(emit, access, ~0U).text);
    ws_line(emit->out, "i%d = i%d < 0 ? 0 : i%d > %s ? %s : i%d;", indexed, indexed, indexed, last.text,
            last.text, indexed);
    if (emit->nest->cut == indexed) ws_line(emit->out, "i%d -= piece->start;", indexed);
}

/* Opens two loops, which visit only the places along `axis` whose index falls in this tile. Those are listed
 * first, without branches that would be guessed wrong, and their rows are fetched meanwhile. */
static void open_places_in_tile(const ws_nest_emitter *emit, int axis, unsigned outer_axes, int64_t row_bytes)
{
    int indexed = emit->nest->rank - 1;
    const ws_code size = ws_nest_size(emit, emit->sizes[axis]);
    ws_open(emit->out, "for (int64_t first = 0; first < %s; first += %d)", size.text, LISTED);
    ws_line(emit->out, "int64_t listed[%d], count = 0;", LISTED);
    ws_open(emit->out, "for (int64_t i%d = first; i%d < (first + %d < %s ? first + %d : %s); i%d++)", axis,
            axis, LISTED, size.text, LISTED, size.text, axis);
    declare_index(emit, 0, indexed);
    ws_line(emit->out, "listed[count] = i%d;", axis);
    ws_line(emit->out, "count += (uint64_t)i%d < (uint64_t)n;", indexed);
    ws_close(emit->out);
    ws_open(emit->out, "for (int64_t place = 0; place < count; place++)");
    ws_line(emit->out, "int64_t i%d = listed[place + %d < count ? place + %d : place];", axis, ROWS_AHEAD,
            ROWS_AHEAD);
    for (int64_t at = 0; at < row_bytes && at < FETCHED_BYTES; at += WS_ALIGNMENT)
        ws_line(emit->out, "__builtin_prefetch((const char *)(p1 + %s) + %" PRId64 ");",
                ws_nest_distance(emit, 1, outer_axes).text, at);
    ws_line(emit->out, "i%d = listed[place];", axis);
}

/* The index is read as far out as it can be, so that whole rows move with vectors. */
void ws_emit_indexing(ws_nest_emitter *emit)
{
    const ws_nest *nest = emit->nest;
    bool gathers = nest->kind == WS_NEST_GATHER;
    int indexed = nest->rank - 1, index = gathers ? 1 : 0, source = 1 - index, order[WS_MAX_AXES], outer = 1;
    ws_sort_axes(indexed, nest->accesses.items[gathers ? 2 : source].strides, order);
    for (int at = 0; at < indexed; at++)
        if (nest->accesses.items[index].strides[order[at]]) outer = at + 1;
    int64_t row_bytes = ws_dtype_bytes(ws_access_dtype(emit, source));
    for (int at = outer; at < indexed; at++)
        row_bytes *= ws_typical(nest->sizes[order[at]]);
    unsigned opened = 0;
    int scattered = (int)ws_attrs(&emit->schedule->graph, nest->node)[0];
    for (int at = 0; at < indexed; at++) {
        if (at >= outer && at == indexed - 1 && order[at] != scattered)
            ws_line(emit->out, "#pragma omp simd");
        opened |= 1U << order[at];
        if (at + 1 == outer && nest->cut == indexed)
            open_places_in_tile(emit, order[at], opened, row_bytes);
        else
            ws_open_axis(emit, order[at]);
        if (at + 1 == outer) declare_index(emit, index, indexed);
    }
    const ws_op op = ws_op_of(&emit->schedule->graph, nest->node);
    const ws_code to = ws_nest_distance(emit, 2, ~0U), from = ws_nest_distance(emit, source, ~0U);
    if (op == WS_SCATTER_MAX)
        ws_line(emit->out, "p2[%s] = WS_MAXIMUM(p2[%s], p%d[%s]);", to.text, to.text, source, from.text);
    else
        ws_line(emit->out, "p2[%s] %s p%d[%s];", to.text, op == WS_SCATTER_ADD ? "+=" : "=", source,
                from.text);
    ws_close_levels(emit->out, indexed + (nest->cut == indexed));
}

static bool fails_check(const int64_t *attrs, int64_t x)
{
    return (x < attrs[0] || x >= attrs[1]) && x != attrs[2];
}

static void emit_check(const ws_nest_emitter *emit)
{
    const int64_t *attrs = ws_attrs(&emit->schedule->graph, emit->nest->node);
    ws_dtype dtype = ws_access_dtype(emit, 0);
    ws_line(emit->out, "ws_%s failed = 0;", ws_dtypes[dtype].name);
    for (int axis = 0; axis < emit->nest->rank; axis++) {
        if (axis == emit->nest->rank - 1) ws_line(emit->out, "#pragma omp simd reduction(| : failed)");
        ws_open_axis(emit, axis);
    }
    ws_line(emit->out, "const ws_%s x = p0[%s];", ws_dtypes[dtype].name, ws_nest_distance(emit, 0, ~0U).text);
    const char *x = dtype == WS_BOOL ? "!!x" : "x";
    if (dtype == WS_BOOL && !ws_either_varies(attrs[0], attrs[1]) && !ws_varies(attrs[2]))
        ws_line(emit->out, "failed |= x ? %d : %d;", fails_check(attrs, 1), fails_check(attrs, 0));
    else
        ws_line(emit->out, "failed |= ((%s < %s) | (%s >= %s)) & (%s != %s);", x,
                ws_nest_size(emit, attrs[0]).text, x, ws_nest_size(emit, attrs[1]).text, x,
                ws_nest_size(emit, attrs[2]).text);
    ws_close_levels(emit->out, emit->nest->rank);
    ws_line(emit->out, "if (failed) return 1;");
}

void ws_emit_scan(ws_nest_emitter *emit)
{
    const ws_nest *nest = emit->nest;
    if (nest->kind == WS_NEST_CHECK) {
        emit_check(emit);
        return;
    }
    int along = (int)ws_attrs(&emit->schedule->graph, nest->node)[0];
    ws_dtype dtype = ws_access_dtype(emit, 0);
    ws_code source = ws_nest_distance(emit, 0, ~0U), result = ws_nest_distance(emit, 1, ~0U);
    for (int axis = 0; axis < nest->rank; axis++)
        if (axis != along) ws_open_axis(emit, axis);
    if (nest->kind == WS_NEST_CUMSUM) {
        const bool multiplies = ws_op_of(&emit->schedule->graph, nest->node) == WS_CUMPROD;
        ws_line(emit->out, "%s total = %d;", ws_is_float(dtype) ? "double" : "int64_t",
                multiplies); /* as PyTorch */
        ws_open_axis(emit, along);
        ws_line(emit->out, "p1[%s] = total %c= p0[%s];", result.text, multiplies ? '*' : '+', source.text);
        ws_close(emit->out);
    } else if (dtype == WS_F32 && nest->accesses.items[0].strides[along] == 1 &&
               !ws_varies(emit->sizes[along]) && emit->sizes[along] >= LONG_ROW) {
        ws_line(emit->out, "p1[%s] = ws_argmax_f32(p0 + %s, %" PRId64 ");", result.text,
                ws_nest_distance(emit, 0, ~(1U << along)).text, emit->sizes[along]);
    } else {
        ws_line(emit->out, "ws_%s best = p0[%s];", ws_dtypes[dtype].name,
                ws_nest_distance(emit, 0, ~(1U << along)).text);
        ws_line(emit->out, "int64_t found = 0;");
        ws_open_axis(emit, along);
        ws_line(emit->out, "const ws_%s x = p0[%s];", ws_dtypes[dtype].name, source.text);
        ws_line(emit->out, "if (best == best && !(x <= best)) best = x, found = i%d;", along);
        ws_close(emit->out);
        ws_line(emit->out, "p1[%s] = found;", result.text);
    }
    ws_close_levels(emit->out, nest->rank - 1);
}
