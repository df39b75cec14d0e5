#include "ir/cone.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "support/integers.h"

enum { MOST_ELEMENTS = 1 << 15 }; /* in all of a cone's values */

/* The place of `id`, or the one that it would take. */
static int place_of(const ws_cone *cone, ws_id id)
{
    int low = 0, high = cone->count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (cone->ids[middle] < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool ws_extend_cone(ws_cone *cone, const ws_graph *graph, ws_id id) /* NOLINT(misc-no-recursion) */
{
    int at = place_of(cone, id);
    if (at < cone->count && cone->ids[at] == id) return true;
    if (cone->count == WS_LARGEST_CONE || ws_op_of(graph, id) == WS_RESULT ||
        ws_op_of(graph, id) == WS_MATMUL || ws_op_of(graph, id) == WS_RECUR ||
        ws_op_of(graph, id) == WS_ATTEND)
        return false;
    memmove(cone->ids + at + 1, cone->ids + at, (size_t)(cone->count++ - at) * sizeof id);
    cone->ids[at] = id;
    for (int i = 0; i < ws_operand_count(graph, id); i++)
        if (!ws_extend_cone(cone, graph, ws_operand(graph, id, i))) return false;
    return true;
}

static bool is_known(const ws_graph *graph, ws_id id)
{
    ws_dtype dtype = ws_dtype_of(graph, id);
    ws_op op = ws_op_of(graph, id);
    if (ws_dtypes[dtype].needs == WS_NEEDS_NARROW) return false;
    /* clang-format off */
    switch (op) {
    case WS_CAST: /* Processors differ on floats that no integer holds. A SCALAR that is cast was an integer. */
        return dtype == WS_BOOL || ws_is_float(dtype) || ws_op_of(graph, ws_operand(graph, id, 0)) == WS_SCALAR ||
               !ws_is_float(ws_dtype_of(graph, ws_operand(graph, id, 0)));
    case WS_SUM: case WS_CUMSUM: case WS_MAX: case WS_MIN:
    case WS_GATHER: case WS_SCATTER: return !ws_is_float(dtype);
    case WS_INPUT: case WS_SCALAR: case WS_CONST: case WS_IOTA: case WS_VIEW: case WS_CONCAT: case WS_CHECK:
    case WS_ADD: case WS_SUB: case WS_MUL: case WS_WHERE: case WS_EQ: case WS_NE: case WS_LT: case WS_LE:
    case WS_AND: case WS_OR: case WS_XOR: case WS_NOT: return true;
    default: return ws_ops[op].kind == WS_KIND_MARKER;
    }
    /* clang-format on */
}

bool ws_can_evaluate(const ws_cone *cone, const ws_graph *graph)
{
    int64_t elements = 0;
    for (int i = 0; i < cone->count; i++)
        if (!is_known(graph, cone->ids[i]) || (elements += ws_elements(graph, cone->ids[i])) > MOST_ELEMENTS)
            return false;
    return true;
}

typedef union {
    int64_t integer;
    double real;
} cell;

typedef struct {
    const ws_cone *cone;
    const ws_graph *graph;
    cell *values[WS_LARGEST_CONE]; /* by place, each in row-major order */
} evaluation;

/* Goes through a shape in row-major order, keeping an offset by each of some sets of strides. */
typedef struct {
    ws_shape shape;
    int64_t index[WS_MAX_RANK], strides[3][WS_MAX_RANK], at[3];
} cursor;

static void advance(cursor *walk)
{
    for (int axis = walk->shape.rank - 1; axis >= 0; axis--) {
        bool wraps = ++walk->index[axis] == walk->shape.sizes[axis];
        for (int k = 0; k < 3; k++)
            walk->at[k] += walk->strides[k][axis] * (wraps ? 1 - walk->shape.sizes[axis] : 1);
        if (!wraps) return;
        walk->index[axis] = 0;
    }
}

/* A cursor's place, which stays in registers along the innermost axis that is longer than one. */
typedef struct {
    int64_t i, end, row_end, at[3], steps[3];
    int axis;
} place;

static inline place first_place(const cursor *walk)
{
    place here = {.end = ws_shape_elements(&walk->shape), .axis = (int)ws_max(walk->shape.rank - 1, 0)};
    while (here.axis && walk->shape.sizes[here.axis] == 1)
        here.axis--;
    here.row_end = walk->shape.rank ? walk->shape.sizes[here.axis] : 1;
    for (int k = 0; k < 3; k++)
        here.steps[k] = walk->strides[k][here.axis];
    return here;
}

static inline void move_on(cursor *walk, place *here)
{
    if (++here->i < here->row_end) {
        here->at[0] += here->steps[0];
        here->at[1] += here->steps[1];
        here->at[2] += here->steps[2];
    } else if (here->i < here->end) {
        walk->index[here->axis] = walk->shape.sizes[here->axis] - 1;
        memcpy(walk->at, (int64_t[]){here->at[0], here->at[1], here->at[2]}, sizeof walk->at);
        advance(walk);
        here->at[0] = walk->at[0];
        here->at[1] = walk->at[1];
        here->at[2] = walk->at[2];
        here->row_end += walk->shape.sizes[here->axis];
    }
}

#define EACH_PLACE(walk) for (place here = first_place(&(walk)); here.i < here.end; move_on(&(walk), &here))

static void broadcast(cursor *walk, int which, ws_shape from)
{
    int64_t stride = 1;
    for (int back = 1; back <= from.rank; back++) {
        int64_t size = from.sizes[from.rank - back];
        walk->strides[which][walk->shape.rank - back] = size == 1 ? 0 : stride;
        stride *= size;
    }
}

static const cell *operand(const evaluation *work, ws_id id, int number)
{
    return work->values[place_of(work->cone, ws_operand(work->graph, id, number))];
}

static ws_shape operand_shape(const ws_graph *graph, ws_id id, int number)
{
    return ws_shape_of(graph, ws_operand(graph, id, number));
}

static inline cell load(const void *data, ws_dtype dtype, int64_t at)
{
    if (dtype == WS_BOOL) return (cell){.integer = ((const uint8_t *)data)[at] != 0};
    if (dtype == WS_I32) return (cell){.integer = ((const int32_t *)data)[at]};
    if (dtype == WS_F32) return (cell){.real = ((const float *)data)[at]};
    return ((const cell *)data)[at];
}

static cell on_reals(ws_op op, double a, double b)
{
    switch (op) {
    case WS_ADD: return (cell){.real = a + b};
    case WS_SUB: return (cell){.real = a - b};
    case WS_MUL: return (cell){.real = a * b};
    default:
        return (cell){.integer = op == WS_EQ ? a == b : op == WS_NE ? a != b : op == WS_LT ? a < b : a <= b};
    }
}

static inline int64_t on_integers(ws_op op, int64_t a, int64_t b)
{
    switch (op) {
    case WS_ADD:
    case WS_SUM:
    case WS_CUMSUM: return (int64_t)((uint64_t)a + (uint64_t)b);
    case WS_SUB: return (int64_t)((uint64_t)a - (uint64_t)b);
    case WS_MUL: return (int64_t)((uint64_t)a * (uint64_t)b);
    case WS_MAX: return a > b ? a : b;
    case WS_MIN: return a < b ? a : b;
    case WS_AND: return a & b;
    case WS_OR: return a | b;
    case WS_XOR: return a ^ b;
    case WS_NOT: return ~a;
    default: return op == WS_EQ ? a == b : op == WS_NE ? a != b : op == WS_LT ? a < b : a <= b;
    }
}

static cell convert(cell value, ws_dtype from, ws_dtype to)
{
    if (to == WS_BOOL) return (cell){.integer = ws_is_float(from) ? value.real != 0 : value.integer != 0};
    if (ws_is_float(to) == ws_is_float(from)) return value;
    if (!ws_is_float(to))
        return (cell){.integer = fabs(value.real) < 0x1p63 ? (int64_t)value.real : INT64_MIN};
    return (cell){.real = to == WS_F32 ? (float)value.integer : (double)value.integer};
}

static void apply_pointwise(const evaluation *work, ws_id id, cell *out)
{
    const ws_graph *graph = work->graph;
    ws_op op = ws_op_of(graph, id);
    int count = ws_operand_count(graph, id);
    cursor walk = {.shape = ws_shape_of(graph, id)};
    const cell *from[3];
    for (int k = 0; k < 3; k++) {
        from[k] = operand(work, id, k < count ? k : 0);
        if (k < count) broadcast(&walk, k, operand_shape(graph, id, k));
    }
    ws_dtype given = ws_dtype_of(graph, ws_operand(graph, id, 0)), dtype = ws_dtype_of(graph, id);
    EACH_PLACE (walk) {
        cell a = from[0][here.at[0]], b = from[1][here.at[1]];
        out[here.i] = op == WS_WHERE       ? (a.integer ? b : from[2][here.at[2]])
                      : op == WS_CAST      ? convert(a, given, dtype)
                      : ws_is_float(given) ? on_reals(op, a.real, b.real)
                                           : (cell){.integer = on_integers(op, a.integer, b.integer)};
    }
}

static void reduce(const evaluation *work, ws_id id, cell *out)
{
    const ws_graph *graph = work->graph;
    ws_op op = ws_op_of(graph, id);
    const cell *from = operand(work, id, 0);
    cursor walk = {.shape = operand_shape(graph, id, 0)};
    broadcast(&walk, 0, ws_shape_of(graph, id));
    for (int64_t i = 0, end = ws_elements(graph, id); i < end; i++)
        out[i].integer = op == WS_SUM ? 0 : op == WS_MAX ? INT64_MIN : INT64_MAX;
    EACH_PLACE (walk)
        out[here.at[0]].integer = on_integers(op, out[here.at[0]].integer, from[here.i].integer);
}

static void accumulate(const evaluation *work, ws_id id, cell *out)
{
    int64_t axis = ws_attrs(work->graph, id)[0];
    const cell *from = operand(work, id, 0);
    cursor walk = {.shape = ws_shape_of(work->graph, id)};
    broadcast(&walk, 0, walk.shape);
    for (int64_t i = 0, end = ws_shape_elements(&walk.shape); i < end; i++, advance(&walk))
        out[i].integer = on_integers(WS_ADD, walk.index[axis] ? out[i - walk.strides[0][axis]].integer : 0,
                                     from[i].integer);
}

static void join(const evaluation *work, ws_id id, cell *out)
{
    ws_shape whole = ws_shape_of(work->graph, id);
    int64_t axis = ws_attrs(work->graph, id)[0], start = 0;
    for (int k = 0; k < ws_operand_count(work->graph, id); k++) {
        const cell *from = operand(work, id, k);
        cursor walk = {.shape = operand_shape(work->graph, id, k)};
        ws_row_major(&whole, walk.strides[0]);
        EACH_PLACE (walk)
            out[start * walk.strides[0][axis] + here.at[0]] = from[here.i];
        start += walk.shape.sizes[axis];
    }
}

/* For an INPUT or a VIEW, whose attrs after the first are strides. */
static void gather(const ws_graph *graph, ws_id id, const void *data, ws_dtype stored, cell *out)
{
    cursor walk = {.shape = ws_shape_of(graph, id)};
    memcpy(walk.strides[0], ws_attrs(graph, id) + 1, (size_t)walk.shape.rank * sizeof(int64_t));
    EACH_PLACE (walk)
        out[here.i] = load(data, stored, here.at[0]);
}

/* A GATHER or a SCATTER. */
static void move_by_index(const evaluation *work, ws_id id, cell *out)
{
    const ws_graph *graph = work->graph;
    const bool gathers = ws_op_of(graph, id) == WS_GATHER;
    const ws_shape indexed = operand_shape(graph, id, 0);
    const int64_t axis = ws_attrs(graph, id)[0], last = indexed.sizes[axis] - 1;
    const cell *from = operand(work, id, gathers ? 0 : 2), *index = operand(work, id, 1);
    if (!gathers) memcpy(out, operand(work, id, 0), (size_t)ws_elements(graph, id) * sizeof *out);
    cursor walk = {.shape = gathers ? ws_shape_of(graph, id) : operand_shape(graph, id, 2)};
    broadcast(&walk, 0, indexed);
    broadcast(&walk, 1, operand_shape(graph, id, 1));
    const int64_t stride = walk.strides[0][axis];
    walk.strides[0][axis] = 0;
    EACH_PLACE (walk) {
        const int64_t at = here.at[0] + stride * ws_max(0, ws_min(index[here.at[1]].integer, last));
        out[gathers ? here.i : at] = from[gathers ? at : here.i];
    }
}

static bool holds(const evaluation *work, ws_id check)
{
    const int64_t *limits = ws_attrs(work->graph, check);
    const cell *from = operand(work, check, 0);
    for (int64_t i = ws_elements(work->graph, ws_operand(work->graph, check, 0)); i--;)
        if ((from[i].integer < limits[0] || from[i].integer >= limits[1]) && from[i].integer != limits[2])
            return false;
    return true;
}

static bool compute(const evaluation *work, ws_id id, void *const *buffers, const double *scalars, cell *out)
{
    const ws_graph *graph = work->graph;
    const int64_t *attrs = ws_attrs(graph, id);
    ws_op op = ws_op_of(graph, id);
    ws_dtype dtype = ws_dtype_of(graph, id);
    if (ws_is_elementwise(op)) {
        apply_pointwise(work, id, out);
    } else if (ws_is_reduction(op)) {
        reduce(work, id, out);
    } else if (ws_ops[op].kind == WS_KIND_MARKER) {
        memcpy(out, operand(work, id, 0), (size_t)ws_elements(graph, id) * sizeof *out);
    } else if (op == WS_INPUT) {
        gather(graph, id, buffers[attrs[0]], dtype, out);
    } else if (op == WS_VIEW) {
        gather(graph, id, operand(work, id, 0) + attrs[0], WS_I64, out);
    } else if (op == WS_CUMSUM) {
        accumulate(work, id, out);
    } else if (op == WS_CONCAT) {
        join(work, id, out);
    } else if (op == WS_GATHER || op == WS_SCATTER) {
        move_by_index(work, id, out);
    } else if (op == WS_SCALAR) {
        out->real = scalars[attrs[0]];
    } else if (op == WS_CONST) {
        out->integer = attrs[0];
    }
    for (int64_t i = 0; op == WS_IOTA && i < ws_elements(graph, id); i++)
        out[i].integer = i;
    return op != WS_CHECK || holds(work, id);
}

static void narrow(ws_dtype dtype, cell *values, int64_t count)
{
    for (int64_t i = 0; dtype != WS_I64 && dtype != WS_F64 && i < count; i++) {
        if (dtype == WS_F32)
            values[i].real = (float)values[i].real;
        else
            values[i].integer = dtype == WS_BOOL ? values[i].integer & 1 : (int32_t)values[i].integer;
    }
}

static void store(const ws_graph *graph, ws_id id, const cell *from, void *result, const int64_t *strides)
{
    ws_dtype dtype = ws_dtype_of(graph, id);
    cursor walk = {.shape = ws_shape_of(graph, id)};
    ws_row_major(&walk.shape, walk.strides[0]);
    if (strides) memcpy(walk.strides[0], strides, (size_t)walk.shape.rank * sizeof *strides);
    EACH_PLACE (walk) {
        if (dtype == WS_BOOL)
            ((uint8_t *)result)[here.at[0]] = (uint8_t)from[here.i].integer;
        else if (dtype == WS_I32)
            ((int32_t *)result)[here.at[0]] = (int32_t)from[here.i].integer;
        else if (dtype == WS_F32)
            ((float *)result)[here.at[0]] = (float)from[here.i].real;
        else
            ((cell *)result)[here.at[0]] = from[here.i];
    }
}

ws_status ws_evaluate_cone(const ws_cone *cone, const ws_graph *graph, void *const *buffers,
                           const double *scalars, void *result, const int64_t *strides)
{
    size_t total = 1;
    for (int i = 0; i < cone->count; i++)
        total += (size_t)ws_elements(graph, cone->ids[i]);
    cell *memory = calloc(total, sizeof *memory), *next = memory;
    if (!memory) return WS_NO_MEMORY;
    evaluation work = {.cone = cone, .graph = graph};
    bool passes = true;
    for (int i = 0; passes && i < cone->count; i++) {
        passes = compute(&work, cone->ids[i], buffers, scalars, work.values[i] = next);
        narrow(ws_dtype_of(graph, cone->ids[i]), next, ws_elements(graph, cone->ids[i]));
        next += ws_elements(graph, cone->ids[i]);
        if (result && i == cone->count - 1) store(graph, cone->ids[i], work.values[i], result, strides);
    }
    free(memory);
    return passes ? WS_OK : WS_NODE_FAILED;
}
