/* pK points at access K's first element, iA is the index on axis A, and vN is line N's
 * value. Where a loop's fastest axis allows, each thread takes a pack of neighbouring points, and aN holds
 * line N's. */
#include "kernels/cuda/nest.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/code.h"
#include "kernels/cuda/walk.h"

enum { LARGEST_NARROW_INDEX = 1 << 30, LEAST_PACKED_POINTS = 512 };

typedef struct {
    const ws_cuda_schedule *cuda;
    const ws_nest *nest;
    ws_text *out;
    ws_size_list *sizes;
    ws_cuda_walk walk;
    int64_t block_items;
    int team, packed;            /* the threads of a team; the axis of the packs, or WS_NONE */
    const char *counter, *index; /* types: unsigned, and signed */
} printer;

static const char *type_of(const printer *print, int access)
{
    return ws_dtypes[ws_cuda_dtype(print->cuda, &print->nest->accesses.items[access])].name;
}

static ws_code integer(int64_t value)
{
    return value == INT64_MIN ? ws_code_of("(-%" PRId64 "LL - 1)", INT64_MAX)
                              : ws_code_of("%" PRId64 "LL", value);
}

static ws_code wide_number(const printer *print, int64_t number)
{
    return ws_varies(number) ? ws_size_code(print->sizes, number) : integer(number);
}

static ws_code count_of(const printer *print, int64_t number)
{
    ws_code code = ws_size_code(print->sizes, number);
    return ws_varies(number) ? ws_code_of("(%s)%s", print->counter, code.text) : code;
}

static ws_code address(const printer *print, int access)
{
    return ws_code_of("p%d + (%s)", access, ws_sized_distance(print->sizes, print->nest, access, ~0U).text);
}

static void declare_indices(const printer *print, const ws_cuda_axes *axes, const char *counter)
{
    for (int at = 0; at < axes->count; at++) {
        int64_t inside = 1;
        for (int later = at + 1; later < axes->count; later++)
            inside = ws_times(inside, print->nest->sizes[axes->axes[later]]);
        ws_code value = ws_code_of("%s", counter);
        if (inside > 1) value = ws_code_of("%s / %s", counter, count_of(print, inside).text);
        if (at)
            value =
                ws_code_of("%s %% %s", value.text, count_of(print, print->nest->sizes[axes->axes[at]]).text);
        ws_line(print->out, "const %s i%d = %s;", print->index, axes->axes[at], value.text);
    }
}

/* Walking. */

static int lanes_of(const printer *print)
{
    return print->packed == WS_NONE ? 1 : WS_CUDA_LANES;
}

static void open_items(const printer *print)
{
    ws_open(print->out, "for (%s item = begin + threadIdx.x * %d; item < end; item += %d)", print->counter,
            lanes_of(print), WS_CUDA_THREADS * lanes_of(print));
    declare_indices(print, &print->walk.kept, "item");
}

/* Every thread makes every round, with an item or without, since teams meet at barriers. */
static void open_teams(const printer *print)
{
    int teams = WS_CUDA_THREADS / print->team;
    bool rows = print->walk.along_rows;
    ws_open(print->out, "for (%s round = begin; round < end; round += %d)", print->counter, teams);
    ws_line(print->out, "const %s item = round + threadIdx.x %c %d, lane = threadIdx.x %c %d;",
            print->counter, rows ? '/' : '%', rows ? print->team : teams, rows ? '%' : '/',
            rows ? print->team : teams);
    ws_line(print->out, "const %s length = item < end ? %s : 0;", print->counter,
            count_of(print, print->walk.inner.points).text);
    declare_indices(print, &print->walk.kept, "item");
}

static void open_points(const printer *print)
{
    ws_open(print->out, "for (%s point = lane * %d; point < length; point += %d)", print->counter,
            lanes_of(print), print->team * lanes_of(print));
    declare_indices(print, &print->walk.inner, "point");
}

static ws_code team_shape(const printer *print)
{
    return ws_code_of("%d, %d", print->walk.along_rows ? 1 : WS_CUDA_THREADS / print->team, print->team);
}

/* Loops. */

static ws_code converted(ws_dtype to, ws_dtype from, ws_code value)
{
    if (ws_is_half(from)) value = ws_code_of("ws_widen_%s(%s)", ws_dtypes[from].name, value.text);
    if (ws_is_half(to)) return ws_code_of("ws_narrow_%s((ws_f32)%s)", ws_dtypes[to].name, value.text);
    if (to == WS_BOOL) return ws_code_of("%s != 0", value.text);
    /* A float goes through i64, so that it wraps as it does in PyTorch. */
    bool wraps = ws_is_float(from) && !ws_is_float(to) && ws_dtypes[to].bytes < 4;
    return ws_code_of("(ws_%s)%s%s", ws_dtypes[to].name, wraps ? "(ws_i64)" : "", value.text);
}

static ws_code literal(ws_dtype dtype, int64_t bits)
{
    if (!ws_is_float(dtype)) return converted(dtype, WS_I64, integer(bits));
    return converted(dtype, WS_F64, ws_code_of("ws_bits<ws_f64>(0x%" PRIx64 "ULL)", (uint64_t)bits));
}

static ws_code identity(const ws_instruction *line)
{
    if (line->op == WS_SUM) return ws_code_of("0");
    int64_t bits = INT64_MAX >> (64 - 8 * ws_dtypes[line->dtype].bytes);
    if (line->op == WS_MAX) bits = -bits - 1;
    if (line->dtype == WS_U8) bits = line->op == WS_MAX ? 0 : UINT8_MAX;
    double limit = line->op == WS_MAX ? -INFINITY : INFINITY;
    if (ws_is_float(line->dtype)) memcpy(&bits, &limit, sizeof bits);
    return literal(line->dtype, bits);
}

static int64_t pack_stride(const printer *print, int access)
{
    return print->packed == WS_NONE ? 0 : print->nest->accesses.items[access].strides[print->packed];
}

/* Whether each pack of the access can move as one aligned whole. */
static bool is_packed(const printer *print, int number)
{
    const ws_access *access = &print->nest->accesses.items[number];
    int64_t bytes = WS_CUDA_LANES * ws_dtype_bytes(ws_cuda_dtype(print->cuda, access));
    for (int axis = 0; axis < print->nest->rank; axis++)
        if (axis == print->packed ? access->strides[axis] != 1
                                  : ws_remainder(access->strides[axis], WS_CUDA_LANES))
            return false;
    return ws_cuda_alignment(print->cuda, access) >= (bytes < WS_CUDA_ALIGNMENT ? bytes : WS_CUDA_ALIGNMENT);
}

static ws_code value_of(const printer *print, const ws_instruction *line)
{
    const ws_instruction *body = print->nest->body.items;
    if (line->op == WS_CONST) return literal(line->dtype, line->bits);
    if (line->op == WS_INPUT) return ws_code_of("a%d.at[k]", (int)(line - body));
    if (line->op == WS_IOTA) {
        ws_code first = address(print, line->access);
        int64_t stride = pack_stride(print, line->access);
        return stride ? ws_code_of("%s + k * %s", first.text, wide_number(print, stride).text) : first;
    }
    ws_code operands[3] = {{""}};
    ws_dtype dtype = line->dtype;
    for (int i = 0; i < 3 && line->operands[i] != WS_NONE; i++) {
        operands[i] = ws_code_of("v%d", line->operands[i]);
        dtype = body[line->operands[i]].dtype;
    }
    if (line->op == WS_CAST) return converted(line->dtype, dtype, operands[0]);
    if (line->op == WS_BITCAST)
        return ws_code_of("ws_bits<ws_%s>(%s)", ws_dtypes[line->dtype].name, operands[0].text);
    ws_code value = ws_expression(line->op, dtype, operands);
    return line->op == WS_NOT && dtype == WS_BOOL ? ws_code_of("%s & 1", value.text) : value;
}

static void emit_load(const printer *print, const ws_instruction *line, int number)
{
    const char *type = ws_dtypes[line->dtype].name;
    ws_code at = address(print, line->access);
    int64_t stride = pack_stride(print, line->access);
    if (!stride)
        ws_line(print->out, "const ws_%s v%d = ws_load(%s);", type, number, at.text);
    else if (is_packed(print, line->access))
        ws_line(print->out, "const auto a%d = ws_load_pack<%d>(%s);", number, WS_CUDA_LANES, at.text);
    else
        ws_line(print->out, "const auto a%d = ws_load_strided<%d>(%s, %s);", number, WS_CUDA_LANES, at.text,
                wide_number(print, stride).text);
}

static void emit_store(const printer *print, const ws_instruction *line, int number)
{
    ws_code at = address(print, line->access);
    if (print->packed == WS_NONE)
        ws_line(print->out, "ws_store(%s, v%d);", at.text, line->operands[0]);
    else if (is_packed(print, line->access))
        ws_line(print->out, "ws_store_pack(%s, a%d);", at.text, number);
    else
        ws_line(print->out, "ws_store_strided(%s, %s, a%d);", at.text,
                wide_number(print, pack_stride(print, line->access)).text, number);
}

/* All loads come before any store, which may share their memory. */
static void emit_body(const printer *print)
{
    const ws_instruction *body = print->nest->body.items;
    bool packs = print->packed != WS_NONE;
    WS_EACH (line, print->nest->body) {
        if (line->op == WS_INPUT) emit_load(print, line, (int)(line - body));
        if (line->op == WS_OUTPUT && packs)
            ws_line(print->out, "ws_pack<ws_%s, %d> a%d;", ws_dtypes[line->dtype].name, WS_CUDA_LANES,
                    (int)(line - body));
    }
    if (packs) {
        ws_print(print->out, "#pragma unroll\n");
        ws_open(print->out, "for (int k = 0; k < %d; k++)", WS_CUDA_LANES);
    }
    WS_EACH (line, print->nest->body) {
        int number = (int)(line - body);
        if (ws_is_reduction(line->op))
            ws_line(print->out, "sum%d = %s;", number,
                    ws_combine(line, ws_code_of("sum%d", number), ws_code_of("v%d", line->operands[0])).text);
        else if (line->op == WS_OUTPUT && packs)
            ws_line(print->out, "a%d.at[k] = v%d;", number, line->operands[0]);
        else if (line->op != WS_OUTPUT && (line->op != WS_INPUT || pack_stride(print, line->access)))
            ws_line(print->out, "const ws_%s v%d = %s;", ws_dtypes[line->dtype].name, number,
                    value_of(print, line).text);
    }
    if (packs) ws_close(print->out);
    WS_EACH (line, print->nest->body)
        if (line->op == WS_OUTPUT) emit_store(print, line, (int)(line - body));
}

static void emit_reduction(const printer *print)
{
    const ws_instruction *body = print->nest->body.items;
    open_teams(print);
    WS_EACH (line, print->nest->body)
        if (ws_is_reduction(line->op))
            ws_line(print->out, "ws_%s sum%d = %s;", ws_dtypes[line->dtype].name, (int)(line - body),
                    identity(line).text);
    open_points(print);
    emit_body(print);
    ws_close(print->out);
    WS_EACH (line, print->nest->body) {
        if (!ws_is_reduction(line->op)) continue;
        const char *type = ws_dtypes[line->dtype].name;
        int number = (int)(line - body);
        ws_line(print->out, "sum%d = ws_reduce<%s>(sum%d, [](ws_%s a, ws_%s b) { return (ws_%s)(%s); });",
                number, team_shape(print).text, number, type, type, type,
                ws_combine(line, ws_code_of("a"), ws_code_of("b")).text);
        ws_line(print->out, "if (length && !lane) ws_store(%s, sum%d);", address(print, line->access).text,
                number);
    }
}

/* The other nests. */

static void emit_indexing(const printer *print)
{
    const ws_nest *nest = print->nest;
    bool gathers = nest->kind == WS_NEST_GATHER, in_order = print->walk.in_order;
    int indexed = nest->rank - 1;
    open_items(print);
    if (in_order) {
        ws_open(print->out, "for (%s point = 0; point < %s; point++)", print->counter,
                count_of(print, print->walk.inner.points).text);
        declare_indices(print, &print->walk.inner, "point");
    }
    ws_line(print->out, "const %s i%d = ws_clamp_index(ws_load(%s), %s);", print->index, indexed,
            address(print, gathers).text, wide_number(print, ws_minus(nest->sizes[indexed], 1)).text);
    ws_line(print->out, "ws_%s *const to = %s;", type_of(print, 2), address(print, 2).text);
    ws_line(print->out, "const ws_%s value = ws_load(%s);", type_of(print, 2), address(print, !gathers).text);
    if (ws_op_of(&print->cuda->schedule.graph, nest->node) != WS_SCATTER_ADD)
        ws_line(print->out, gathers || in_order ? "ws_store(to, value);" : "ws_store_racing(to, value);");
    else if (in_order)
        ws_line(print->out, "ws_store(to, (ws_%s)(ws_load(to) + value));", type_of(print, 2));
    else
        ws_line(print->out, "ws_add_atomically(to, value);");
    if (in_order) ws_close(print->out);
}

static void emit_argmax(const printer *print)
{
    ws_code found = ws_code_of("ws_found<ws_%s>", type_of(print, 0));
    open_teams(print);
    ws_line(print->out, "%s best = {0, -1};", found.text);
    open_points(print);
    ws_line(print->out, "best = ws_better(best, {ws_load(%s), (ws_i64)point});", address(print, 0).text);
    ws_close(print->out);
    ws_line(print->out, "best = ws_reduce<%s>(best, [](%s a, %s b) { return ws_better(a, b); });",
            team_shape(print).text, found.text, found.text);
    ws_line(print->out, "if (length && !lane) ws_store(%s, best.index);", address(print, 1).text);
}

/* Each thread sums a stretch of the row, learns what came before it, and goes over it again. */
static void emit_cumsum(const printer *print)
{
    ws_code stretch = count_of(print, ws_parts(print->walk.inner.points, print->team));
    open_teams(print);
    ws_line(print->out, "%s total = 0;",
            ws_is_float(ws_cuda_dtype(print->cuda, print->nest->accesses.items)) ? "ws_f64" : "ws_i64");
    for (int pass = print->team == 1; pass < 2; pass++) {
        ws_open(print->out, "for (%s point = lane * %s; point < (lane + 1) * %s && point < length; point++)",
                print->counter, stretch.text, stretch.text);
        declare_indices(print, &print->walk.inner, "point");
        ws_line(print->out, "total += ws_load(%s);", address(print, 0).text);
        if (pass)
            ws_line(print->out, "ws_store(%s, (ws_%s)total);", address(print, 1).text, type_of(print, 1));
        ws_close(print->out);
        if (!pass) ws_line(print->out, "total = ws_sum_before<%s>(total);", team_shape(print).text);
    }
}

static void emit_check(const printer *print)
{
    const int64_t *attrs = ws_attrs(&print->cuda->schedule.graph, print->nest->node);
    open_items(print);
    ws_line(print->out, "const ws_i64 x = ws_load(%s);", address(print, 0).text);
    ws_line(print->out, "if ((x < %s || x >= %s) && x != %s) %s;", wide_number(print, attrs[0]).text,
            wide_number(print, attrs[1]).text, wide_number(print, attrs[2]).text,
            ws_cuda_check_waits(print->cuda, print->nest) ? "ws_store_racing((ws_i32 *)ws_load(at + 1), 1)"
                                                          : "ws_refuse_index()");
}

static bool needs_wide_indices(const ws_nest *nest, const ws_cuda_walk *walk)
{
    bool narrow = ws_assume_at_most(walk->kept.points, LARGEST_NARROW_INDEX) &&
                  ws_assume_at_most(walk->inner.points, LARGEST_NARROW_INDEX);
    WS_EACH (access, nest->accesses) {
        int64_t reach = 0;
        for (int axis = 0; axis < nest->rank; axis++)
            reach = ws_plus(reach, ws_times(llabs(access->strides[axis]), nest->sizes[axis]));
        narrow = narrow && ws_assume_at_most(reach, LARGEST_NARROW_INDEX);
    }
    return !narrow;
}

static int choose_packed_axis(const printer *print)
{
    const ws_cuda_walk *walk = &print->walk;
    const ws_nest *nest = print->nest;
    if (nest->kind != WS_NEST_LOOP || ws_typical(ws_nest_points(nest)) < LEAST_PACKED_POINTS) return WS_NONE;
    const ws_cuda_axes *fastest = walk->along_rows ? &walk->inner : &walk->kept;
    int axis = fastest->axes[fastest->count - 1];
    bool suits = walk->along_rows ? ws_typical(walk->inner.points) >= (int64_t)WS_CUDA_LANES * print->team
                                  : !nest->reduced && !ws_remainder(print->block_items, WS_CUDA_LANES);
    return suits && !ws_remainder(nest->sizes[axis], WS_CUDA_LANES) ? axis : WS_NONE;
}

static void declare_operands(const printer *print)
{
    const ws_nest *nest = print->nest;
    WS_EACH (access, nest->accesses) {
        int number = (int)(access - nest->accesses.items);
        ws_code type = access->buffer == WS_NONE
                           ? ws_code_of("ws_i64")
                           : ws_code_of("%sws_%s *", access->writes ? "" : "const ", type_of(print, number));
        ws_line(print->out, "const auto p%d = (%s)ws_load(at + %d);", number, type.text, number);
    }
    /* A flat loop reads its length, so that one function updates parameters of every size. */
    bool flat = nest->kind == WS_NEST_LOOP && nest->rank == 1 && !nest->reduced;
    ws_code items = flat ? ws_code_of("ws_load(at + %zu)", nest->accesses.count + WS_ITEMS_WORD)
                         : count_of(print, print->walk.kept.points);
    ws_code share = count_of(print, print->block_items);
    ws_line(print->out, "const %s items = %s, begin = (%s)block * %s;", print->counter, items.text,
            print->counter, share.text);
    ws_line(print->out, "const %s end = items - begin < %s ? items : begin + %s;", print->counter, share.text,
            share.text);
}

void ws_cuda_emit_nest(const ws_cuda_schedule *cuda, int32_t number, ws_size_list *sizes, ws_text *out)
{
    const ws_nest *nest = &cuda->schedule.nests.items[number];
    printer print = {.cuda = cuda,
                     .nest = nest,
                     .out = out,
                     .sizes = sizes,
                     .walk = ws_cuda_walk_of(cuda, nest),
                     .block_items = cuda->nests[number].block_items};
    bool wide = needs_wide_indices(nest, &print.walk);
    print.counter = wide ? "ws_word" : "unsigned";
    print.index = wide ? "ws_i64" : "int";
    print.team = ws_cuda_team_size(&print.walk, print.block_items);
    print.packed = choose_packed_axis(&print);
    declare_operands(&print);
    switch (nest->kind) {
    case WS_NEST_GATHER:
    case WS_NEST_SCATTER: emit_indexing(&print); break;
    case WS_NEST_ARGMAX: emit_argmax(&print); break;
    case WS_NEST_CUMSUM: emit_cumsum(&print); break;
    case WS_NEST_CHECK: emit_check(&print); break;
    default:
        if (nest->reduced) {
            emit_reduction(&print);
        } else {
            open_items(&print);
            emit_body(&print);
        }
    }
    ws_close(out);
}
