#include "reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "reference_recurrent.h"
#include "reference_sliding.h"

/* A long double holds every value of every dtype exactly. */
typedef long double number;

typedef struct {
    const ws_graph *graph;
    const ws_bindings *bindings;
    number **values; /* by node, row-major */
} machine;

typedef struct {
    int64_t at[WS_MAX_RANK];
} position;

static number round_to_bits(number x, int mantissa_bits, int least_exponent, number largest)
{
    if (!isfinite(x) || x == 0) return x;
    int exponent = ilogbl(x) < least_exponent ? least_exponent : ilogbl(x);
    number rounded = ldexpl(nearbyintl(ldexpl(x, mantissa_bits - exponent)), exponent - mantissa_bits);
    return fabsl(rounded) > largest ? copysignl(INFINITY, x) : rounded;
}

static number converted(number x, ws_dtype dtype)
{
    switch (dtype) {
    case WS_BOOL: return x != 0;
    case WS_U8: return (uint8_t)(int64_t)x;
    case WS_I8: return (int8_t)(int64_t)x;
    case WS_I16: return (int16_t)(int64_t)x;
    case WS_I32: return (int32_t)(int64_t)x;
    case WS_I64: return (int64_t)x;
    case WS_F16: return round_to_bits((float)x, 10, -14, 65504);
    case WS_BF16: return round_to_bits((float)x, 7, -126, 0x1.FEp127L);
    case WS_F32: return (float)x;
    default: return (double)x;
    }
}

static number from_half(uint16_t bits, int mantissa_bits)
{
    int top = (1 << (15 - mantissa_bits)) - 1, exponent = bits >> mantissa_bits & top;
    int mantissa = bits & ((1 << mantissa_bits) - 1);
    number size = exponent ? ldexpl(mantissa + (1 << mantissa_bits), exponent - top / 2 - mantissa_bits)
                           : ldexpl(mantissa, 1 - top / 2 - mantissa_bits);
    if (exponent == top) size = mantissa ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

/* Positive halves are ordered as their bits are. */
static uint16_t to_half(number x, int mantissa_bits)
{
    if (isnan(x)) return 0x7FFF;
    uint16_t bits = 0;
    for (uint16_t bit = 0x4000; bit; bit >>= 1)
        if (from_half(bits | bit, mantissa_bits) <= fabsl(x)) bits |= bit;
    return signbit(x) ? bits | 0x8000 : bits;
}

static number load(const void *data, ws_dtype dtype, int64_t at)
{
    switch (dtype) {
    case WS_BOOL: return ((const uint8_t *)data)[at] != 0;
    case WS_U8: return ((const uint8_t *)data)[at];
    case WS_I8: return ((const int8_t *)data)[at];
    case WS_I16: return ((const int16_t *)data)[at];
    case WS_I32: return ((const int32_t *)data)[at];
    case WS_I64: return ((const int64_t *)data)[at];
    case WS_F16: return from_half(((const uint16_t *)data)[at], 10);
    case WS_BF16: return from_half(((const uint16_t *)data)[at], 7);
    case WS_F32: return ((const float *)data)[at];
    default: return ((const double *)data)[at];
    }
}

static void store(void *data, ws_dtype dtype, int64_t at, number x)
{
    switch (dtype) {
    case WS_BOOL:
    case WS_U8: ((uint8_t *)data)[at] = (uint8_t)x; break;
    case WS_I8: ((int8_t *)data)[at] = (int8_t)x; break;
    case WS_I16: ((int16_t *)data)[at] = (int16_t)x; break;
    case WS_I32: ((int32_t *)data)[at] = (int32_t)x; break;
    case WS_I64: ((int64_t *)data)[at] = (int64_t)x; break;
    case WS_F16: ((uint16_t *)data)[at] = to_half(x, 10); break;
    case WS_BF16: ((uint16_t *)data)[at] = to_half(x, 7); break;
    case WS_F32: ((float *)data)[at] = (float)x; break;
    default: ((double *)data)[at] = (double)x;
    }
}

double reference_read(const void *data, ws_dtype dtype, int64_t at)
{
    return (double)load(data, dtype, at);
}

void reference_write(void *data, ws_dtype dtype, int64_t at, double value)
{
    store(data, dtype, at, converted(value, dtype));
}

/* Values are held as numbers, so a NaN does not keep its payload. */
static number reinterpreted(number x, ws_dtype from, ws_dtype to)
{
    void *element = calloc(1, sizeof(int64_t));
    store(element, from, 0, x);
    number same = load(element, to, 0);
    free(element);
    return same;
}

static position position_of(const ws_graph *graph, ws_id id, int64_t flat)
{
    position result = {{0}};
    for (int axis = ws_at(graph, id)->rank - 1; axis >= 0; axis--) {
        result.at[axis] = flat % ws_sizes(graph, id)[axis];
        flat /= ws_sizes(graph, id)[axis];
    }
    return result;
}

static int64_t strided(const ws_graph *graph, ws_id id, int64_t flat, const int64_t *strides)
{
    position where = position_of(graph, id, flat);
    int64_t offset = 0;
    for (int axis = 0; axis < ws_at(graph, id)->rank; axis++)
        offset += where.at[axis] * strides[axis];
    return offset;
}

/* The element of `id` that broadcasts to a position of this rank. */
static number *element(const machine *run, ws_id id, const position *where, int rank)
{
    int own = ws_at(run->graph, id)->rank;
    int64_t flat = 0;
    for (int axis = 0; axis < own; axis++) {
        int64_t size = ws_sizes(run->graph, id)[axis];
        flat = flat * size + (size == 1 ? 0 : where->at[rank - own + axis]);
    }
    return &run->values[id][flat];
}

static number wrapped(ws_op op, number a, number b, ws_dtype dtype)
{
    uint64_t x = (uint64_t)(int64_t)a, y = (uint64_t)(int64_t)b;
    switch (op) {
    case WS_ADD: return (int64_t)(x + y);
    case WS_SUB: return (int64_t)(x - y);
    case WS_MUL: return (int64_t)(x * y);
    case WS_NEG: return (int64_t)-x;
    case WS_ABS: return (int64_t)(a < 0 ? -x : x);
    case WS_AND: return (int64_t)(x & y);
    case WS_OR: return (int64_t)(x | y);
    case WS_XOR: return (int64_t)(x ^ y);
    case WS_SHL: return y < 8 * ws_dtypes[dtype].bytes ? (int64_t)(x << y) : 0;
    case WS_SHR: return y < 8 * ws_dtypes[dtype].bytes ? floorl(ldexpl(a, -(int)y)) : -(a < 0);
    default: return dtype == WS_BOOL ? !x : (int64_t)~x;
    }
}

static double real_function(ws_op op, double a, double b)
{
    switch (op) {
    case WS_ADD: return a + b;
    case WS_SUB: return a - b;
    case WS_MUL: return a * b;
    case WS_DIV: return a / b;
    case WS_NEG: return -a;
    case WS_ABS: return fabs(a);
    case WS_RELU: return a < 0 ? 0 : a;
    case WS_FLOOR: return floor(a);
    case WS_TRUNC: return trunc(a);
    case WS_ROUND: return nearbyint(a);
    case WS_SQRT: return sqrt(a);
    case WS_RSQRT: return 1 / sqrt(a);
    case WS_RECIPROCAL: return 1 / a;
    case WS_EXP: return exp(a);
    case WS_EXPM1: return expm1(a);
    case WS_LOG: return log(a);
    case WS_LOG1P: return log1p(a);
    case WS_SIN: return sin(a);
    case WS_COS: return cos(a);
    case WS_TANH: return tanh(a);
    case WS_SIGMOID: return 1 / (1 + exp(-a));
    case WS_EXP2: return exp2(a);
    case WS_LOG2: return log2(a);
    case WS_LOG10: return log10(a);
    case WS_ERF: return erf(a);
    case WS_POW: return pow(a, b);
    case WS_FMOD: return fmod(a, b);
    case WS_ATAN2: return atan2(a, b);
    default: return NAN;
    }
}

static number apply(ws_op op, number a, number b, number c, ws_dtype dtype)
{
    switch (op) {
    case WS_SIGN: return (a > 0) - (a < 0);
    case WS_MAXIMUM: return a > b || isnan(a) ? a : b;
    case WS_MINIMUM: return a < b || isnan(a) ? a : b;
    case WS_EQ: return a == b;
    case WS_NE: return a != b;
    case WS_LT: return a < b;
    case WS_LE: return a <= b;
    case WS_ADDCMUL: return a + b * c;
    case WS_WHERE: return a != 0 ? b : c;
    default: return ws_is_float(dtype) ? real_function(op, (double)a, (double)b) : wrapped(op, a, b, dtype);
    }
}

double reference_apply(ws_op op, ws_dtype dtype, const double operands[3])
{
    return (double)converted(
        op == WS_CAST ? operands[0] : apply(op, operands[0], operands[1], operands[2], dtype), dtype);
}

static number reduce_at(const machine *run, ws_id id, position where)
{
    const ws_graph *graph = run->graph;
    ws_op op = ws_op_of(graph, id);
    ws_id source = ws_operand(graph, id, 0);
    ws_dtype dtype = ws_dtype_of(graph, source);
    ws_shape folded = ws_shape_of(graph, source);
    int64_t attr = ws_attrs(graph, id)[0], axes = op == WS_ARGMAX || op == WS_CUMSUM ? 1 << attr : attr;
    for (int axis = 0; axis < folded.rank; axis++)
        if (!(axes >> axis & 1)) folded.sizes[axis] = 1;
    int64_t count = op == WS_CUMSUM ? where.at[attr] + 1 : ws_shape_elements(&folded), best = 0;
    number total = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t rest = i;
        for (int axis = folded.rank - 1; axis >= 0; axis--) {
            if (axis < WS_MAX_RANK && axes >> axis & 1) where.at[axis] = rest % folded.sizes[axis];
            rest /= folded.sizes[axis];
        }
        number x = *element(run, source, &where, folded.rank);
        if (op == WS_SUM || op == WS_CUMSUM) {
            total = ws_is_float(dtype) ? total + x : wrapped(WS_ADD, total, x, dtype);
        } else if (!i || (!isnan(total) && (isnan(x) || (op == WS_MIN ? x < total : x > total)))) {
            total = x;
            best = i;
        }
    }
    return op == WS_ARGMAX ? best : total;
}

static number product_at(const machine *run, ws_id id, const position *where)
{
    int rank = ws_at(run->graph, id)->rank;
    ws_id a = ws_operand(run->graph, id, 0), b = ws_operand(run->graph, id, 1);
    position left = *where, right = *where;
    number total = 0;
    for (int64_t k = 0; k < ws_sizes(run->graph, a)[rank - 1]; k++) {
        left.at[rank - 1] = right.at[rank - 2] = k;
        total += *element(run, a, &left, rank) * *element(run, b, &right, rank);
    }
    return total;
}

/* The element of `indexed` that the index of node `id` picks at this position. */
static number *picked(const machine *run, ws_id id, ws_id indexed, position where)
{
    int rank = ws_at(run->graph, id)->rank;
    int64_t axis = ws_attrs(run->graph, id)[0], last = ws_sizes(run->graph, indexed)[axis] - 1;
    int64_t index = (int64_t)*element(run, ws_operand(run->graph, id, 1), &where, rank);
    where.at[axis] = index < 0 ? 0 : index > last ? last : index;
    return element(run, indexed, &where, rank);
}

static number concat_at(const machine *run, ws_id id, position where)
{
    int64_t axis = ws_attrs(run->graph, id)[0];
    for (int i = 0;; i++) {
        ws_id part = ws_operand(run->graph, id, i);
        if (where.at[axis] < ws_sizes(run->graph, part)[axis])
            return *element(run, part, &where, ws_at(run->graph, id)->rank);
        where.at[axis] -= ws_sizes(run->graph, part)[axis];
    }
}

static number value_at(const machine *run, ws_id id, int64_t flat)
{
    const ws_graph *graph = run->graph;
    const ws_node *node = ws_at(graph, id);
    const int64_t *attrs = ws_attrs(graph, id);
    ws_dtype dtype = ws_dtype_of(graph, id);
    position where = position_of(graph, id, flat);
    if (ws_ops[node->op].kind == WS_KIND_POINTWISE) {
        number x[3] = {0};
        for (int i = 0; i < (int)node->operand_count; i++)
            x[i] = *element(run, ws_operand(graph, id, i), &where, node->rank);
        return apply(ws_op_of(graph, id), x[0], x[1], x[2], dtype);
    }
    switch (ws_op_of(graph, id)) {
    case WS_INPUT: return load(run->bindings->buffers[attrs[0]], dtype, strided(graph, id, flat, attrs + 1));
    case WS_SCALAR: return run->bindings->scalars[attrs[0]];
    case WS_CONST: return ws_is_float(dtype) ? (number)ws_const_value(graph, id) : (number)attrs[0];
    case WS_IOTA: return flat;
    case WS_BITCAST: {
        ws_id source = ws_operand(graph, id, 0);
        return reinterpreted(run->values[source][flat], ws_dtype_of(graph, source), dtype);
    }
    case WS_VIEW:
        return run->values[ws_operand(graph, id, 0)][attrs[0] + strided(graph, id, flat, attrs + 1)];
    case WS_CONCAT: return concat_at(run, id, where);
    case WS_SUM:
    case WS_MAX:
    case WS_MIN:
    case WS_ARGMAX:
    case WS_CUMSUM: return reduce_at(run, id, where);
    case WS_MATMUL: return product_at(run, id, &where);
    case WS_GATHER: return *picked(run, id, ws_operand(graph, id, 0), where);
    default: return run->values[ws_operand(graph, id, 0)][flat];
    }
}

/* PLACE and the scatters start as copies of their base. */
static void overlay(const machine *run, ws_id id)
{
    const ws_graph *graph = run->graph;
    ws_op op = ws_op_of(graph, id);
    ws_dtype dtype = ws_dtype_of(graph, id);
    ws_id part = ws_operand(graph, id, op == WS_PLACE ? 1 : 2);
    const int64_t *attrs = ws_attrs(graph, id);
    for (int64_t i = 0; i < ws_elements(graph, part); i++) {
        number *target = op == WS_PLACE ? &run->values[id][attrs[0] + strided(graph, part, i, attrs + 1)]
                                        : picked(run, id, id, position_of(graph, part, i));
        number x = run->values[part][i];
        *target = op == WS_SCATTER_ADD ? converted(apply(WS_ADD, *target, x, 0, dtype), dtype) : x;
    }
}

static void slide(const machine *run, ws_id id)
{
    const ws_graph *graph = run->graph;
    const ws_sliding sliding = ws_sliding_of(graph, id);
    number *result = run->values[id];
    reference_slide(&sliding, run->values[ws_operand(graph, id, 0)], run->values[ws_operand(graph, id, 1)],
                    result);
    for (int64_t i = 0; i < ws_elements(graph, id); i++)
        result[i] = converted(result[i], sliding.dtype);
}

static void recur(const machine *run, ws_id id)
{
    const ws_graph *graph = run->graph;
    const ws_recurrence recurrence = ws_recurrence_of(graph, id);
    number *operands[WS_COUNTS_OPERAND + 1] = {0}, *result = run->values[id];
    for (int i = 0; i < ws_operand_count(graph, id); i++)
        operands[i] = run->values[ws_operand(graph, id, i)];
    reference_recur(&recurrence, operands, result);
    for (int64_t i = 0; i < ws_elements(graph, id); i++)
        result[i] = converted(result[i], recurrence.dtype);
}

static bool check_holds(const machine *run, ws_id id)
{
    ws_id checked = ws_operand(run->graph, id, 0);
    const int64_t *attrs = ws_attrs(run->graph, id);
    for (int64_t i = 0; i < ws_elements(run->graph, checked); i++) {
        number x = run->values[checked][i];
        if ((x < attrs[0] || x >= attrs[1]) && x != attrs[2]) return false;
    }
    return true;
}

static number *allocate(const ws_graph *graph, ws_id id)
{
    return calloc((size_t)ws_elements(graph, id) + 1, sizeof(number));
}

static bool delegate(const machine *run, ws_id id)
{
    const ws_graph *graph = run->graph;
    int operands = (int)ws_at(graph, id)->operand_count, results = (int)ws_attrs(graph, id)[1];
    ws_buffer *buffers = calloc((size_t)(operands + results) + 1, sizeof *buffers);
    for (int i = 0; i < operands + results; i++) {
        ws_id value = i < operands ? ws_operand(graph, id, i) : id + 1 + i - operands;
        buffers[i] = (ws_buffer){.data = allocate(graph, value),
                                 .dtype = ws_dtype_of(graph, value),
                                 .shape = ws_shape_of(graph, value)};
        ws_row_major(&buffers[i].shape, buffers[i].strides);
        for (int64_t at = 0; i < operands && at < ws_elements(graph, value); at++)
            store(buffers[i].data, buffers[i].dtype, at, run->values[value][at]);
    }
    bool succeeded = run->bindings->delegate(run->bindings->host, ws_attrs(graph, id)[0], buffers, operands,
                                             buffers + operands, results);
    for (int i = 0; i < operands + results; i++) {
        ws_id value = id + 1 + i - operands;
        for (int64_t at = 0; i >= operands && at < ws_elements(graph, value); at++)
            /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): results are allocated with their node */
            run->values[value][at] = load(buffers[i].data, buffers[i].dtype, at);
        free(buffers[i].data);
    }
    free(buffers);
    return succeeded;
}

static bool evaluate(const machine *run, ws_id id)
{
    ws_op op = ws_op_of(run->graph, id);
    if (op == WS_CHECK) return check_holds(run, id);
    if (op == WS_DELEGATE) return delegate(run, id);
    if (ws_is_sliding(op)) slide(run, id);
    if (ws_is_recurrent(op)) recur(run, id);
    if (op == WS_RESULT || ws_is_sliding(op) || ws_is_recurrent(op)) return true;
    for (int64_t i = 0; i < ws_elements(run->graph, id); i++)
        run->values[id][i] = converted(value_at(run, id, i), ws_dtype_of(run->graph, id));
    if (op == WS_PLACE || op == WS_SCATTER || op == WS_SCATTER_ADD) overlay(run, id);
    return true;
}

ws_status reference_run(const ws_graph *graph, const ws_bindings *bindings)
{
    ws_id count = ws_count(graph);
    machine run = {graph, bindings, (number **)calloc((size_t)count + 1, sizeof *run.values)};
    for (ws_id id = 0; id < count; id++)
        run.values[id] = allocate(graph, id);
    bool succeeded = true;
    for (ws_id id = 0; id < count && succeeded; id++)
        succeeded = evaluate(&run, id);
    for (ws_id id = 0; id < count; id++) {
        const int64_t *attrs = ws_attrs(graph, id);
        for (int64_t i = 0; succeeded && ws_op_of(graph, id) == WS_OUTPUT && i < ws_elements(graph, id); i++)
            store(bindings->buffers[attrs[0]], ws_dtype_of(graph, id), strided(graph, id, i, attrs + 2),
                  run.values[id][i]);
        free(run.values[id]);
    }
    free((void *)run.values);
    return succeeded ? WS_OK : WS_NODE_FAILED;
}
