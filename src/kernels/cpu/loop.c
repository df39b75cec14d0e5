/* Prints a loop with explicit vectors along one axis. Each line of the body goes as far out as its operands
 * allow.
 *
 * If the vector axis is reduced, the reduced axes go inside and each result is summed in a register.
 * Otherwise one other axis may go inside the vector loop, a block at a time: a reduced one, so that columns
 * are summed in registers, or the one along which some operand is contiguous, so that a transposition stays
 * in cache. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/nest.h"
#include "passes/schedule/cost.h"

enum {
    BLOCK = 32,
    WIDE_BLOCK = 4,
    WIDE_ROW_BYTES = 512,
    MOST_BLOCKS = 8192,
    MOST_RUNS = 256,
    LONG_ROW = 256,
    SUM_LATENCY = 4,
    LONG_RUN = 2048,
    LONGEST_ROW = 1 << 17, /* that is summed in one stretch */
    WIDEST_VECTOR = 16,
    AHEAD = 2048,
    FAR_BYTES = 1 << 20
};

typedef struct {
    ws_nest_emitter *emit;
    const ws_nest *nest;
    ws_text *out;
    int vector, inner; /* axes, or WS_NONE */
    int outer[WS_MAX_AXES], outer_count, kept_count;
    bool along_rows; /* the vector axis is reduced */
    int block;       /* how much of the inner axis is done for each vector */
    bool in_runs;    /* a row is summed a stretch at a time */
    bool in_double;  /* and so many stretches are added up that f32 would not do */
    int turns;       /* how many accumulators each result of a row has */
    int *levels;     /* for each line, how many loops are around it */
} printer;

static int64_t stride_of(const ws_access *access, int axis)
{
    return axis == WS_NONE ? 0 : access->strides[axis];
}

static double cost_along(const ws_nest_emitter *emit, int axis)
{
    int64_t size = ws_typical(emit->sizes[axis]), vectors = ws_ceil_div(size, WS_COST_LANES);
    double each = ws_body_cost(emit->nest);
    WS_EACH_IN_MEMORY (access, emit->nest->accesses) {
        bool scattered = access->strides[axis] != 0 && access->strides[axis] != 1;
        if (scattered) each += (access->writes ? 1.5 : 1) * (double)size / (double)vectors;
    }
    return ((double)vectors * each + (emit->nest->reduced >> axis & 1 ? 4 : 0)) / (double)size;
}

static void choose_axes(printer *loop)
{
    const ws_nest *nest = loop->nest;
    loop->vector = nest->rank - 1;
    for (int axis = nest->rank - 2; axis >= 0; axis--)
        if (cost_along(loop->emit, axis) < 0.8 * cost_along(loop->emit, loop->vector)) loop->vector = axis;
    loop->along_rows = nest->rank && nest->reduced >> loop->vector & 1;
    loop->inner = WS_NONE;
    for (int axis = 0; axis < nest->rank && !loop->along_rows; axis++) {
        bool transposed = false;
        WS_EACH (access, nest->accesses)
            transposed |= access->strides[axis] == 1 && access->strides[loop->vector] > 1;
        if (nest->reduced ? nest->reduced >> axis & 1 : transposed) loop->inner = axis;
    }
    for (unsigned reduced = 0; reduced < 2; reduced++) {
        loop->kept_count = loop->outer_count;
        for (int axis = 0; axis < nest->rank; axis++)
            if (axis != loop->vector && axis != loop->inner && (nest->reduced >> axis & 1) == reduced)
                loop->outer[loop->outer_count++] = axis;
    }
}

/* Rows that lie far apart fall in the same few sets of the cache, so only a few are walked side by side,
 * unless that many blocks would add up too much rounding error. */
static int choose_block(const printer *loop)
{
    WS_EACH (line, loop->nest->body) {
        if (line->access == WS_NONE || line->op == WS_IOTA) continue;
        const ws_access *access = &loop->nest->accesses.items[line->access];
        int64_t apart = ws_typical(stride_of(access, loop->inner)) * ws_dtype_bytes(line->dtype);
        if (loop->nest->reduced && apart >= WIDE_ROW_BYTES)
            return (int)fmin(
                fmax((double)ws_typical(loop->nest->sizes[loop->inner]) / MOST_BLOCKS, WIDE_BLOCK), BLOCK);
    }
    return BLOCK;
}

/* A light body would wait for its one running sum, so several take the terms in turn. */
static int choose_turns(const printer *loop)
{
    if (!loop->along_rows || ws_typical(loop->emit->sizes[loop->vector]) < LONG_ROW) return 1;
    int results = 0;
    WS_EACH (line, loop->nest->body)
        results += ws_is_reduction(line->op);
    double cycles = ws_body_cost(loop->nest);
    return cycles > SUM_LATENCY + 1 ? 1 : results > 1 ? 2 : SUM_LATENCY;
}

/* A sum that is typically short is assumed not to grow very long. Any other that varies is ready for that. */
static void choose_runs(printer *loop)
{
    if (!loop->along_rows) return;
    int64_t summed = 1, length = loop->emit->sizes[loop->vector];
    for (int axis = 0; axis < loop->nest->rank; axis++)
        if (loop->nest->reduced >> axis & 1) summed = ws_times(summed, loop->emit->sizes[axis]);
    if (ws_varies(summed)) {
        loop->in_runs = loop->in_double =
            ws_typical(summed) > LONG_ROW || !ws_assume_at_most(summed, LONGEST_ROW);
        return;
    }
    loop->in_runs = summed > 4 * (int64_t)LONG_RUN;
    loop->in_double = loop->in_runs && summed / length * ws_ceil_div(length, LONG_RUN) > MOST_RUNS;
}

static void find_levels(const printer *loop)
{
    int deepest = loop->outer_count + (loop->vector != WS_NONE) + (loop->inner != WS_NONE);
    for (size_t at = 0; at < loop->nest->body.count; at++) {
        const ws_instruction *line = &loop->nest->body.items[at];
        int level = 0;
        for (int i = 0; i < 3 && line->operands[i] != WS_NONE; i++)
            if (loop->levels[line->operands[i]] > level) level = loop->levels[line->operands[i]];
        if (line->access != WS_NONE) {
            const ws_access *access = &loop->nest->accesses.items[line->access];
            for (int i = 0; i < loop->outer_count; i++)
                if (access->strides[loop->outer[i]]) level = i + 1;
            if (stride_of(access, loop->vector)) level = loop->outer_count + 1;
            if (access->writes || stride_of(access, loop->inner)) level = deepest;
        }
        loop->levels[at] = level;
    }
}

/* Expressions. `lanes` is NULL for a whole vector, or else names how many lanes count. */

static ws_code literal(ws_dtype dtype, int64_t bits)
{
    const char *type = ws_dtypes[dtype].name;
    if (!ws_is_float(dtype)) return ws_code_of("ws_splat_%s(%s)", type, ws_integer(bits).text);
    double value = 0;
    memcpy(&value, &bits, sizeof value);
    /* Digits by hand, since printf's decimal point follows the locale. */
    int exponent = 0;
    int64_t digits = isfinite(value) ? (int64_t)ldexp(fabs(frexp(value, &exponent)), 53) : 0;
    for (exponent -= 53; digits && digits % 2 == 0; digits /= 2)
        exponent++;
    ws_code size = isnan(value)   ? ws_code_of("__builtin_nan(\"\")")
                   : isinf(value) ? ws_code_of("__builtin_inf()")
                                  : ws_code_of("0x%" PRIx64 "p%d", digits, digits ? exponent : 0);
    ws_code splat = ws_code_of("ws_splat_%s(%s%s)", ws_is_half(dtype) ? "f32" : type,
                               signbit(value) ? "-" : "", size.text);
    return ws_is_half(dtype) ? ws_code_of("ws_%s_from_f32(%s)", type, splat.text) : splat;
}

static ws_code address(const printer *loop, int access)
{
    return ws_code_of("p%d + %s", access, ws_nest_distance(loop->emit, access, ~0U).text);
}

static ws_code load(const printer *loop, const ws_instruction *line, const char *lanes)
{
    const char *type = ws_dtypes[line->dtype].name;
    int64_t stride = stride_of(&loop->nest->accesses.items[line->access], loop->vector);
    ws_code at = address(loop, line->access);
    if (!stride) return ws_code_of("ws_splat_%s(*(%s))", type, at.text);
    if (stride != 1)
        return ws_code_of("ws_load_strided_%s(%s, %s, %s)", type, at.text,
                          ws_nest_size(loop->emit, stride).text, lanes ? lanes : "WS_LANES");
    return lanes ? ws_code_of("ws_load_first_%s(%s, %s)", type, at.text, lanes)
                 : ws_code_of("ws_load_%s(%s)", type, at.text);
}

static void store(const printer *loop, const ws_instruction *line, const char *value, const char *lanes)
{
    const char *type = ws_dtypes[line->dtype].name;
    int64_t stride = stride_of(&loop->nest->accesses.items[line->access], loop->vector);
    ws_code at = address(loop, line->access);
    if (stride != 1)
        ws_line(loop->out, "ws_store_strided_%s(%s, %s, %s, %s);", type, at.text,
                ws_nest_size(loop->emit, stride).text, value, lanes ? lanes : "WS_LANES");
    else if (lanes)
        ws_line(loop->out, "ws_store_first_%s(%s, %s, %s);", type, at.text, value, lanes);
    else
        ws_line(loop->out, "ws_store_%s(%s, %s);", type, at.text, value);
}

static ws_code iota(const printer *loop, const ws_instruction *line)
{
    const ws_access *access = &loop->nest->accesses.items[line->access];
    ws_code first = ws_nest_size(loop->emit, access->offset);
    first = ws_code_of("%s + %s", first.text, ws_nest_distance(loop->emit, line->access, ~0U).text);
    if (stride_of(access, loop->nest->cut))
        first = ws_code_of("%s + piece->start * %s", first.text,
                           ws_nest_size(loop->emit, access->strides[loop->nest->cut]).text);
    int64_t stride = stride_of(access, loop->vector);
    if (stride == 1) return ws_code_of("ws_iota_i64(%s)", first.text);
    if (!stride) return ws_code_of("ws_splat_i64(%s)", first.text);
    return ws_code_of("ws_iota_i64(0) * %s + (%s)", ws_nest_size(loop->emit, stride).text, first.text);
}

static ws_code value_of(const printer *loop, const ws_instruction *line, const char *lanes)
{
    if (line->op == WS_CONST) return literal(line->dtype, line->bits);
    if (line->op == WS_INPUT) return load(loop, line, lanes);
    if (line->op == WS_IOTA) return iota(loop, line);
    ws_code operands[3] = {{""}};
    ws_dtype dtype = line->dtype;
    for (int i = 0; i < 3 && line->operands[i] != WS_NONE; i++) {
        operands[i] = ws_code_of("v%d", line->operands[i]);
        dtype = loop->nest->body.items[line->operands[i]].dtype;
    }
    if (line->op == WS_BITCAST)
        return ws_code_of("(ws_v%s)%s", ws_dtypes[line->dtype].name, operands[0].text);
    if (ws_ops[line->op].gives == WS_GIVES_BOOL)
        return ws_code_of("ws_%s_%s(%s, %s)", ws_ops[line->op].name, ws_dtypes[dtype].name, operands[0].text,
                          operands[1].text);
    if (line->op != WS_CAST) return ws_expression(line->op, dtype, operands);
    return ws_code_of("ws_%s_from_%s(%s)", ws_dtypes[line->dtype].name, ws_dtypes[dtype].name,
                      operands[0].text);
}

/* Reductions. Line K has the accumulator `sumK`, and `runK` for a stretch of a long row. */

static ws_code identity(const ws_instruction *line)
{
    const char *type = ws_dtypes[line->dtype].name;
    if (line->op == WS_SUM) return ws_code_of("ws_splat_%s(0)", type);
    if (ws_is_float(line->dtype))
        return ws_code_of("ws_splat_%s(%s__builtin_inf())", type, line->op == WS_MAX ? "-" : "");
    if (line->dtype == WS_U8) return ws_code_of("ws_splat_u8(%d)", line->op == WS_MAX ? 0 : UINT8_MAX);
    return ws_code_of("ws_splat_%s(INT%zu_%s)", type, 8 * ws_dtypes[line->dtype].bytes,
                      line->op == WS_MAX ? "MIN" : "MAX");
}

static ws_code accumulator(const printer *loop, const char *name, const ws_instruction *line)
{
    return ws_code_of("%s%d", name, (int)(line - loop->nest->body.items));
}

static bool is_widened(const printer *loop, const ws_instruction *line)
{
    return loop->in_double && line->op == WS_SUM && line->dtype == WS_F32;
}

static void declare_accumulators(const printer *loop, const char *name)
{
    WS_EACH (line, loop->nest->body)
        if (is_widened(loop, line) && !strcmp(name, "sum"))
            ws_line(loop->out, "ws_vf64 %s = {0};", accumulator(loop, name, line).text);
        else if (ws_is_reduction(line->op))
            ws_line(loop->out, "ws_v%s %s = %s;", ws_dtypes[line->dtype].name,
                    accumulator(loop, name, line).text, identity(line).text);
}

static ws_code spare(const printer *loop, const ws_instruction *line, int turn)
{
    return ws_code_of("%s_%d", accumulator(loop, "spare", line).text, turn);
}

/* The processor renames registers, so passing the accumulators round costs next to nothing. */
static void add_in_turn(const printer *loop, const ws_instruction *line, ws_code sum, ws_code value,
                        int turns)
{
    if (turns == 1) {
        ws_line(loop->out, "%s = %s;", sum.text, ws_combine(line, sum, value).text);
        return;
    }
    ws_line(loop->out, "const ws_v%s %s = %s;", ws_dtypes[line->dtype].name, spare(loop, line, turns).text,
            ws_combine(line, sum, value).text);
    for (int turn = 0; turn < turns; turn++)
        ws_line(loop->out, "%s = %s;", turn ? spare(loop, line, turn).text : sum.text,
                spare(loop, line, turn + 1).text);
}

static void declare_spares(const printer *loop)
{
    WS_EACH (line, loop->nest->body)
        for (int turn = 1; ws_is_reduction(line->op) && turn < loop->turns; turn++)
            ws_line(loop->out, "ws_v%s %s = %s;", ws_dtypes[line->dtype].name, spare(loop, line, turn).text,
                    identity(line).text);
}

static void gather_spares(const printer *loop, const char *sums)
{
    WS_EACH (line, loop->nest->body)
        for (int turn = 1; ws_is_reduction(line->op) && turn < loop->turns; turn++)
            add_in_turn(loop, line, accumulator(loop, sums, line), spare(loop, line, turn), 1);
}

/* The processor's own prefetching stops at each page, and so cannot keep several far streams coming. */
static void prefetch(const printer *loop, int number)
{
    const ws_access *access = &loop->nest->accesses.items[number];
    if (access->buffer == WS_NONE || stride_of(access, loop->vector) != 1) return;
    const ws_storage *buffer = ws_storage_of(loop->emit->schedule, access);

    if (buffer->space > WS_IN_ARENA || ws_access_bytes(loop->emit->schedule, loop->nest, access) < FAR_BYTES)
        return;
    WS_EACH (other, loop->nest->accesses)
        if (other < access && other->buffer == access->buffer) return;
    int64_t ahead = loop->block * ws_typical(stride_of(access, loop->inner)) * ws_dtype_bytes(buffer->dtype);
    ws_line(loop->out, "__builtin_prefetch((const char *)(%s) + %" PRId64 ");", address(loop, number).text,
            ahead > AHEAD ? ahead : AHEAD);
}

static void emit_level(const printer *loop, int level, const char *lanes, const char *sums)
{
    const ws_instruction *body = loop->nest->body.items;
    WS_EACH (line, loop->nest->body)
        if (loop->levels[line - body] == level && line->access != WS_NONE && !lanes)
            prefetch(loop, line->access);
    WS_EACH (line, loop->nest->body)
        if (loop->levels[line - body] == level && line->op != WS_OUTPUT && !ws_is_reduction(line->op))
            ws_line(loop->out, "const ws_v%s v%d = %s;", ws_dtypes[line->dtype].name, (int)(line - body),
                    value_of(loop, line, lanes).text);
    WS_EACH (line, loop->nest->body) {
        if (loop->levels[line - body] != level) continue;
        ws_code value = ws_code_of("v%d", line->operands[0]);
        if (line->op == WS_OUTPUT) store(loop, line, value.text, lanes);
        if (!ws_is_reduction(line->op)) continue;
        if (lanes && loop->along_rows)
            value = ws_code_of("ws_select_%s(ws_first_lanes(%s), %s, %s)", ws_dtypes[line->dtype].name, lanes,
                               value.text, identity(line).text);
        add_in_turn(loop, line, accumulator(loop, sums, line), value, lanes ? 1 : loop->turns);
    }
}

/* A block's sums go to memory: the first block's as they are, the others' added. */
static void finish_columns(const printer *loop, const char *lanes)
{
    ws_code later = ws_code_of(loop->nest->accumulates ? "1" : "block");
    for (int i = loop->kept_count; i < loop->outer_count; i++)
        later = ws_code_of("%s || i%d", later.text, loop->outer[i]);
    WS_EACH (line, loop->nest->body) {
        if (!ws_is_reduction(line->op)) continue;
        ws_code sum = accumulator(loop, "sum", line);
        ws_line(loop->out, "if (%s) %s = %s;", later.text, sum.text,
                ws_combine(line, load(loop, line, lanes), sum).text);
        store(loop, line, sum.text, lanes);
    }
}

static void finish_rows(const printer *loop)
{
    WS_EACH (line, loop->nest->body)
        if (ws_is_reduction(line->op))
            ws_line(loop->out, "*(%s) %s ws_reduce_%s_%s(%s);", address(loop, line->access).text,
                    loop->nest->accumulates ? "+=" : "=", ws_ops[line->op].name,
                    ws_dtypes[is_widened(loop, line) ? WS_F64 : line->dtype].name,
                    accumulator(loop, "sum", line).text);
}

/* Loops. */

static void emit_vector(const printer *loop, const char *lanes, const char *sums)
{
    emit_level(loop, loop->outer_count + 1, lanes, sums);
    if (loop->inner == WS_NONE) return;
    declare_accumulators(loop, sums);
    ws_open(loop->out, "for (int64_t i%d = block; i%d < block_end; i%d++)", loop->inner, loop->inner,
            loop->inner);
    emit_level(loop, loop->outer_count + 2, lanes, sums);
    ws_close(loop->out);
    finish_columns(loop, lanes);
}

static void open_stretches(const printer *loop, const char *name, const char *length, int stretch)
{
    ws_open(loop->out, "for (int64_t %s = 0; %s < %s; %s += %d)", name, name, length, name, stretch);
    ws_line(loop->out, "const int64_t %s_end = %s + %d < %s ? %s + %d : %s;", name, name, stretch, length,
            name, stretch, length);
}

/* One function updates parameters of every size, so it always handles a last, partial vector. */
static bool may_have_tail(const printer *loop)
{
    const ws_nest_emitter *emit = loop->emit;
    return !ws_is_multiple(emit->sizes[loop->vector], WIDEST_VECTOR) ||
           (loop->vector == emit->variable && ws_nest_overwrites(emit->schedule, loop->nest));
}

static void emit_vectors(const printer *loop, const char *from, const char *to, const char *sums)
{
    int axis = loop->vector;
    bool narrow = axis != loop->emit->variable && loop->emit->sizes[axis] < WIDEST_VECTOR;
    declare_spares(loop);
    if (narrow) ws_print(loop->out, "#if WS_LANES <= %" PRId64 "\n", loop->emit->sizes[axis]);
    ws_open(loop->out, "for (int64_t i%d = %s; i%d + WS_LANES <= %s; i%d += WS_LANES)", axis, from, axis, to,
            axis);
    emit_vector(loop, NULL, sums);
    ws_close(loop->out);
    if (narrow) ws_print(loop->out, "#endif\n");
    gather_spares(loop, sums);
    if (!may_have_tail(loop)) return;
    ws_open(loop->out, "if (%s %% WS_LANES)", to);
    ws_line(loop->out, "const int64_t lanes = (uint64_t)%s %% WS_LANES, i%d = %s - lanes;", to, axis, to);
    emit_vector(loop, "lanes", sums);
    ws_close(loop->out);
}

/* Long sums are taken in stretches, which keeps their rounding error small. */
static void emit_row(const printer *loop)
{
    ws_code length = ws_axis_length(loop->emit, loop->vector);
    if (!loop->in_runs) {
        emit_vectors(loop, "0", length.text, "sum");
        return;
    }
    open_stretches(loop, "run", length.text, LONG_RUN);
    declare_accumulators(loop, "run");
    emit_vectors(loop, "run", "run_end", "run");
    WS_EACH (line, loop->nest->body) {
        ws_code run = accumulator(loop, "run", line);
        if (is_widened(loop, line)) run = ws_code_of("ws_f64_from_f32(%s)", run.text);
        if (ws_is_reduction(line->op)) add_in_turn(loop, line, accumulator(loop, "sum", line), run, 1);
    }
    ws_close(loop->out);
}

static void emit_loops(const printer *loop)
{
    emit_level(loop, 0, "1", "sum");
    if (loop->vector == WS_NONE) return;
    for (int i = 0; i <= loop->outer_count; i++) {
        if (loop->along_rows && i == loop->kept_count) declare_accumulators(loop, "sum");
        if (i == loop->outer_count) break;
        ws_open_axis(loop->emit, loop->outer[i]);
        emit_level(loop, i + 1, NULL, "sum");
    }
    if (loop->along_rows) {
        emit_row(loop);
    } else {
        if (loop->inner != WS_NONE)
            open_stretches(loop, "block", ws_axis_length(loop->emit, loop->inner).text, loop->block);
        emit_vectors(loop, "0", ws_axis_length(loop->emit, loop->vector).text, "sum");
        if (loop->inner != WS_NONE) ws_close(loop->out);
    }
    for (int i = loop->outer_count; i >= 0; i--) {
        if (loop->along_rows && i == loop->kept_count) finish_rows(loop);
        if (i) ws_close(loop->out);
    }
}

void ws_emit_loop(ws_nest_emitter *emit)
{
    printer loop = {.emit = emit,
                    .nest = emit->nest,
                    .out = emit->out,
                    .levels = calloc(emit->nest->body.count + 1, sizeof(int))};
    if (!loop.levels) {
        emit->out->failed = true;
        return;
    }
    choose_axes(&loop);
    loop.block = choose_block(&loop);
    loop.turns = choose_turns(&loop);
    choose_runs(&loop);
    find_levels(&loop);
    emit_loops(&loop);
    free(loop.levels);
}
