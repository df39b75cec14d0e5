/* The operator table. The enum, verifier, derivatives, passes, emitters and Python all read these rows.
 *
 * Values are immutable tensors with a dtype and a shape but no layout: only INPUT and OUTPUT have strides
 * in memory, and the back end lays out the rest as it likes.
 *
 * A derivative column holds one formula per operand, separated by ";". A formula is a tree of pointwise
 * operator names over the operands (a, b, c), the result (y), the incoming gradient (g) and numbers.
 * `sum` and `mean` reduce over the node's axes. An empty formula gives no gradient. The formulas follow
 * eager PyTorch's choices at ties, kinks and NaN. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* clang-format off */

/* f16 and bf16 are storage types: they may be moved, cast, delegated and given to MATMUL. */
#define WS_DTYPES(X) /* id, name, bytes, needs (as for an operator) */ \
    X(BOOL, "bool", 1, VECTOR) X(U8, "u8", 1, NARROW) X(I8, "i8", 1, NARROW) X(I16, "i16", 2, NARROW) \
    X(I32, "i32", 4, VECTOR) X(I64, "i64", 8, VECTOR) \
    X(F16, "f16", 2, NARROW) X(BF16, "bf16", 2, NARROW) X(F32, "f32", 4, VECTOR) X(F64, "f64", 8, VECTOR)

/* Operands broadcast to the node's shape by NumPy's rule, and share one dtype (but for WHERE's condition).
 * A shift takes a negative count as a huge one.
 * Accepts: FLOAT f32 and f64; INTEGER, which wrap; NUMBER both; BITS integers and bool; ANY all three.
 * Gives: the operands' SAME dtype, or BOOL.
 * Traits: COMMUTES if equal nodes may be found by swapping its two operands. ROUNDS if checking/rounding.py
 *   allows its result a small relative error; with one operand, it is then also its ATen operator's rule.
 * Cost: rough cycles for one vector, as in passes/schedule/cost.h.
 * Needs: the file of kernels/cpu/prelude that has what its expression calls.
 * In an expression, $0 to $2 are operands and $T is their dtype. Its name is that of its torch function. */
#define WS_POINTWISE(X) /* id, name, operands, accepts, gives, traits, cost, needs, expression, derivative */ \
    X(ADD, "add", 2, NUMBER, SAME, COMMUTES, 0.5, VECTOR, "$0 + $1", "g; g") \
    X(SUB, "sub", 2, NUMBER, SAME, 0, 0.5, VECTOR, "$0 - $1", "g; neg(g)") \
    X(MUL, "mul", 2, NUMBER, SAME, COMMUTES | ROUNDS, 0.5, VECTOR, "$0 * $1", "mul(g, b); mul(g, a)") \
    X(ADDCMUL, "addcmul", 3, FLOAT, SAME, 0, 0.5, VECTOR, "ws_fma_$T($1, $2, $0)", \
      "g; mul(g, c); mul(g, b)") /* the only product that may go unrounded */ \
    X(DIV, "div", 2, FLOAT, SAME, ROUNDS, 4, VECTOR, "$0 / $1", "div(g, b); mul(neg(g), div(div(a, b), b))") \
    X(NEG, "neg", 1, NUMBER, SAME, 0, 0.5, VECTOR, "-$0", "neg(g)") \
    X(ABS, "abs", 1, NUMBER, SAME, 0, 0.5, VECTOR, "ws_abs_$T($0)", "mul(g, sign(a))") \
    X(SIGN, "sign", 1, NUMBER, SAME, 0, 0.5, VECTOR, "ws_sign_$T($0)", "0") /* NaN gives 0 */ \
    X(MAXIMUM, "maximum", 2, NUMBER, SAME, 0, 0.5, VECTOR, "ws_maximum_$T($0, $1)", /* NaN wins */ \
      "where(lt(a, b), 0, where(eq(a, b), mul(g, 0.5), g)); where(lt(b, a), 0, where(eq(a, b), mul(g, 0.5), g))") \
    X(MINIMUM, "minimum", 2, NUMBER, SAME, 0, 0.5, VECTOR, "ws_minimum_$T($0, $1)", \
      "where(lt(b, a), 0, where(eq(a, b), mul(g, 0.5), g)); where(lt(a, b), 0, where(eq(a, b), mul(g, 0.5), g))") \
    X(RELU, "relu", 1, FLOAT, SAME, 0, 0.5, VECTOR, "ws_relu_$T($0)", "where(le(y, 0), 0, g)") /* NaN passes through */ \
    X(FLOOR, "floor", 1, FLOAT, SAME, 0, 0.5, VECTOR, "ws_floor_$T($0)", "0") \
    X(TRUNC, "trunc", 1, FLOAT, SAME, 0, 0.5, VECTOR, "ws_trunc_$T($0)", "0") \
    X(ROUND, "round", 1, FLOAT, SAME, 0, 0.5, VECTOR, "ws_round_$T($0)", "0") /* half to even */ \
    X(SQRT, "sqrt", 1, FLOAT, SAME, ROUNDS, 4, VECTOR, "ws_sqrt_$T($0)", "div(g, mul(2, y))") \
    X(RSQRT, "rsqrt", 1, FLOAT, SAME, ROUNDS, 8, VECTOR, "1 / ws_sqrt_$T($0)", "mul(mul(-0.5, g), mul(y, mul(y, y)))") \
    X(RECIPROCAL, "reciprocal", 1, FLOAT, SAME, ROUNDS, 4, VECTOR, "1 / $0", "mul(neg(g), mul(y, y))") \
    X(EXP, "exp", 1, FLOAT, SAME, ROUNDS, 8, ELEMENTARY, "ws_exp_$T($0)", "mul(g, y)") \
    X(EXP2, "exp2", 1, FLOAT, SAME, ROUNDS, 8, ELEMENTARY, "ws_exp2_$T($0)", "mul(mul(g, y), 0.6931471805599453)") \
    X(EXPM1, "expm1", 1, FLOAT, SAME, ROUNDS, 12, ELEMENTARY, "ws_expm1_$T($0)", "mul(g, add(y, 1))") \
    X(LOG, "log", 1, FLOAT, SAME, ROUNDS, 12, ELEMENTARY, "ws_log_$T($0)", "div(g, a)") \
    X(LOG1P, "log1p", 1, FLOAT, SAME, ROUNDS, 12, ELEMENTARY, "ws_log1p_$T($0)", "div(g, add(a, 1))") \
    X(LOG2, "log2", 1, FLOAT, SAME, ROUNDS, 12, ELEMENTARY, "ws_log2_$T($0)", "div(g, mul(a, 0.6931471805599453))") \
    X(LOG10, "log10", 1, FLOAT, SAME, ROUNDS, 12, ELEMENTARY, "ws_log10_$T($0)", "div(g, mul(a, 2.302585092994046))") \
    X(SIN, "sin", 1, FLOAT, SAME, ROUNDS, 24, ELEMENTARY, "ws_sin_$T($0)", "mul(g, cos(a))") \
    X(COS, "cos", 1, FLOAT, SAME, ROUNDS, 24, ELEMENTARY, "ws_cos_$T($0)", "mul(g, neg(sin(a)))") \
    X(TANH, "tanh", 1, FLOAT, SAME, ROUNDS, 12, ELEMENTARY, "ws_tanh_$T($0)", "mul(g, sub(1, mul(y, y)))") \
    X(SIGMOID, "sigmoid", 1, FLOAT, SAME, ROUNDS, 12, ELEMENTARY, "ws_sigmoid_$T($0)", "mul(mul(g, sub(1, y)), y)") \
    X(ERF, "erf", 1, FLOAT, SAME, ROUNDS, 12, ELEMENTARY, "ws_erf_$T($0)", \
      "mul(mul(1.1283791670955126, exp(neg(mul(a, a)))), g)") \
    X(POW, "pow", 2, FLOAT, SAME, ROUNDS, 60, ELEMENTARY, "ws_pow_$T($0, $1)", \
      "where(eq(b, 0), 0, mul(g, mul(b, pow(a, sub(b, 1)))));" \
      "mul(g, where(bitwise_and(eq(a, 0), le(0, b)), 0, mul(y, log(a))))") \
    X(FMOD, "fmod", 2, FLOAT, SAME, 0, 12, ELEMENTARY, "ws_fmod_$T($0, $1)", "g; mul(neg(g), trunc(div(a, b)))") \
    X(ATAN2, "atan2", 2, FLOAT, SAME, ROUNDS, 24, ELEMENTARY, "ws_atan2_$T($0, $1)", \
      "div(mul(g, b), add(mul(a, a), mul(b, b))); div(mul(neg(g), a), add(mul(a, a), mul(b, b)))") \
    X(EQ, "eq", 2, ANY, BOOL, COMMUTES, 0.5, VECTOR, "$0 == $1", "") \
    X(NE, "ne", 2, ANY, BOOL, COMMUTES, 0.5, VECTOR, "$0 != $1", "") \
    X(LT, "lt", 2, NUMBER, BOOL, 0, 0.5, VECTOR, "$0 < $1", "") \
    X(LE, "le", 2, NUMBER, BOOL, 0, 0.5, VECTOR, "$0 <= $1", "") \
    X(AND, "bitwise_and", 2, BITS, SAME, COMMUTES, 0.5, VECTOR, "$0 & $1", "") \
    X(OR, "bitwise_or", 2, BITS, SAME, COMMUTES, 0.5, VECTOR, "$0 | $1", "") \
    X(XOR, "bitwise_xor", 2, BITS, SAME, 0, 0.5, VECTOR, "$0 ^ $1", "") \
    X(NOT, "bitwise_not", 1, BITS, SAME, 0, 0.5, VECTOR, "~$0", "") \
    X(SHL, "bitwise_left_shift", 2, INTEGER, SAME, 0, 0.5, VECTOR, "ws_shift_left_$T($0, $1)", "") \
    X(SHR, "bitwise_right_shift", 2, INTEGER, SAME, 0, 0.5, VECTOR, "ws_shift_right_$T($0, $1)", "") \
    X(WHERE, "where", 3, ANY, SAME, 0, 0.5, VECTOR, "ws_select_$T($0, $1, $2)", "; where(a, g, 0); where(a, 0, g)")

/* A marker's value is its first operand, which says nothing about its derivative: that comes from the row.
 * Markers give composite operators eager's derivative, or a cheaper one. The other operands broadcast to the
 * node's shape, or it to theirs. attrs: [axes], a bit mask. The back end drops them. */
#define WS_MARKERS(X) /* id, name, operands, derivative */ \
    X(DETACH, "detach", 1, "") \
    X(WITH_SLOPE, "with_slope", 3, "; mul(g, c)") /* a pointwise function of b whose slope is c */ \
    X(WITH_GATE, "with_gate", 3, "; where(c, g, 0)") /* follows b where the bool c holds, else is flat */ \
    X(AS_SOFTMAX, "as_softmax", 2, "; mul(y, sub(g, sum(mul(g, y))))") \
    X(AS_LOG_SOFTMAX, "as_log_softmax", 3, "; sub(g, mul(c, sum(g)))") /* c is the softmax */ \
    X(AS_NORMALIZED, "as_normalized", 3, /* (b - mean(b)) * c, where c is rsqrt(variance(b) + eps) */ \
      "; mul(c, sub(sub(g, mean(g)), mul(y, mean(mul(g, y)))))")

/* Operands of -1 means any number. `axes` is a bit mask; `axis` is a number. Reductions keep the rank.
 * An index is i64, has the rank of the tensor it indexes, and broadcasts along the other axes. The back end
 * clamps it, so that a bad one touches no foreign memory; a CHECK reports it. */
#define WS_STRUCTURED(X) /* id, name, operands, derivative */ \
    X(INPUT, "input", 0, "")   /* attrs: [slot, strides...]. Memory that the caller binds to the slot */ \
    X(SCALAR, "scalar", 0, "") /* attrs: [slot]. A 0-d f64 that the caller gives for each run */ \
    X(CONST, "const", 0, "")   /* attrs: [bits of a double for a float dtype, else the integer]. 0-d */ \
    X(IOTA, "iota", 0, "")     /* 1-d i64: 0, 1, 2... */ \
    X(CAST, "cast", 1, "g")    /* to the node's dtype, as PyTorch converts */ \
    X(BITCAST, "bitcast", 1, "") /* the same bits in another dtype of that size, neither being bool */ \
    X(VIEW, "view", 1, "")     /* attrs: [offset, strides...] into the operand's row-major order; any sign */ \
    X(PLACE, "place", 2, "")   /* attrs as VIEW's, one-to-one: operand 0 with that view set to operand 1 */ \
    X(CONCAT, "concat", -1, "") /* attrs: [axis] */ \
    X(SUM, "sum", 1, "g")      /* attrs: [axes] */ \
    X(MAX, "max", 1, "mul(div(g, sum(where(eq(a, y), 1, 0))), where(eq(a, y), 1, 0))") /* NaN wins */ \
    X(MIN, "min", 1, "mul(div(g, sum(where(eq(a, y), 1, 0))), where(eq(a, y), 1, 0))") \
    X(ARGMAX, "argmax", 1, "") /* attrs: [axis]. i64: the first NaN, or else the first greatest */ \
    X(CUMSUM, "cumsum", 1, "") /* attrs: [axis] */ \
    X(CUMPROD, "cumprod", 1, "") /* attrs: [axis]. It has no derivative */ \
    X(ORDER, "order", 1, "") /* attrs: [method]. i64: along the last axis of i64 keys, the places of the least. \
                                0 sorts stably; 1 selects as topk does, in order; 2 likewise, unsorted; \
                                3 sorts as eager does unless asked to be stable */ \
    X(MATMUL, "matmul", 2, "") /* [..., m, k] by [..., k, n], with equal leading sizes. Half types give f32 */ \
    X(CONV, "conv", 2, "") /* (x, w) gives y. sliding.h has the shapes and attrs of these five */ \
    X(CONV_TO_INPUT, "conv_to_input", 2, "")   /* (y, w) gives x: CONV's gradient, or its transpose */ \
    X(CONV_TO_WEIGHT, "conv_to_weight", 2, "") /* (x, y) gives w: CONV's other gradient */ \
    X(MAX_POOL, "max_pool", 2, "") /* (x, v): v where each window of x has its last NaN, or first greatest */ \
    X(MAX_UNPOOL, "max_unpool", 2, "") /* (x, y): zeros like x, with y added at those places */ \
    X(RECUR, "recur", -1, "") /* a recurrent layer's loop over time. recurrent.h describes these two */ \
    X(RECUR_BACK, "recur_back", -1, "") /* RECUR's backward pass */ \
    X(ATTEND, "attend", -1, "") /* attention over a long sequence. attention.h describes these two */ \
    X(ATTEND_BACK, "attend_back", -1, "") /* ATTEND's backward pass */ \
    X(GATHER, "gather", 2, "") /* attrs: [axis]. (source, index): the source's shape, the index's on axis */ \
    X(SCATTER, "scatter", 3, "") /* attrs: [axis]. (base, index, source), shaped as GATHER; the last wins */ \
    X(SCATTER_ADD, "scatter_add", 3, "") /* likewise, adding in order */ \
    X(SCATTER_MAX, "scatter_max", 3, "") /* likewise, keeping the greatest; NaN wins. It has no derivative */ \
    X(CHECK, "check", 1, "") /* attrs: [low, high, ignored]. No value. The run fails unless each element of \
                                the i64 or bool operand is in [low, high) or equals `ignored` */ \
    X(DELEGATE, "delegate", -1, "") /* attrs: [slot, results]. No value. The host runs it, and it may fail */ \
    X(RESULT, "result", 1, "") /* attrs: [number]. All of a DELEGATE's results follow it at once, in order */ \
    X(OUTPUT, "output", 1, "") /* attrs: [slot, overwrites, strides...]. Stores its operand: see graph.h */

typedef enum {
#define WS_ID(id, ...) WS_##id,
    WS_DTYPES(WS_ID)
    WS_DTYPE_COUNT
} ws_dtype;

typedef enum {
    WS_POINTWISE(WS_ID) WS_MARKERS(WS_ID) WS_STRUCTURED(WS_ID)
#undef WS_ID
    WS_OP_COUNT
} ws_op;

/* clang-format on */

typedef enum { WS_KIND_POINTWISE, WS_KIND_MARKER, WS_KIND_STRUCTURED } ws_op_kind;
typedef enum {
    WS_ACCEPTS_ANY,
    WS_ACCEPTS_NUMBER,
    WS_ACCEPTS_FLOAT,
    WS_ACCEPTS_INTEGER,
    WS_ACCEPTS_BITS
} ws_accepts;
typedef enum { WS_GIVES_SAME, WS_GIVES_BOOL } ws_gives;
enum { WS_NEEDS_VECTOR = 0, WS_NEEDS_NARROW = 1, WS_NEEDS_ELEMENTARY = 2 }; /* bits */

typedef struct {
    const char *name;
    ws_op_kind kind;
    int operands;
    const char *derivative;
    double cost;
    /* The rest is for pointwise operators only. */
    ws_accepts accepts;
    ws_gives gives;
    bool commutes, rounds;
    unsigned needs;
    const char *expression;
} ws_op_info;

typedef struct {
    const char *name;
    size_t bytes;
    unsigned needs;
} ws_dtype_info;

extern const ws_op_info ws_ops[WS_OP_COUNT];
extern const ws_dtype_info ws_dtypes[WS_DTYPE_COUNT];

/* WS_OP_COUNT if no operator has this name. */
ws_op ws_op_named(const char *name, size_t length);
ws_dtype ws_dtype_named(const char *name, size_t length); /* or WS_DTYPE_COUNT */
bool ws_is_accepted(ws_accepts accepts, ws_dtype dtype);

static inline bool ws_is_half(ws_dtype dtype)
{
    return dtype == WS_F16 || dtype == WS_BF16;
}

static inline bool ws_is_float(ws_dtype dtype)
{
    return dtype == WS_F32 || dtype == WS_F64 || ws_is_half(dtype);
}

static inline int64_t ws_dtype_bytes(ws_dtype dtype)
{
    return (int64_t)ws_dtypes[dtype].bytes;
}

static inline bool ws_is_elementwise(ws_op op)
{
    return ws_ops[op].kind == WS_KIND_POINTWISE || op == WS_CAST || op == WS_BITCAST;
}

/* The back end computes these by calling a routine on dense operands. */
static inline bool ws_is_routine(ws_op op)
{
    return op == WS_ATTEND || op == WS_ATTEND_BACK || op == WS_ORDER;
}

static inline bool ws_is_scatter(ws_op op)
{
    return op == WS_SCATTER || op == WS_SCATTER_ADD || op == WS_SCATTER_MAX;
}

static inline bool ws_is_reduction(ws_op op)
{
    return op == WS_SUM || op == WS_MAX || op == WS_MIN;
}
