/* The vectors that generated code computes with. Every dtype T has a type ws_vT of WS_LANES lanes, so one
 * loop serves operands of mixed dtypes. A ws_vbool lane is 0 or -1, and in memory a byte that is 0 or 1.
 * This file has bool, i32, i64, f32 and f64; narrow.h has the others, and elementary.h and doubles.h exp
 * and its kin.
 *
 *   ws_T                            the element in memory: ws_f32 is float; ws_f16 and ws_bf16 are bits
 *   ws_splat_T(x)
 *   ws_load_T(p)                    ws_store_T(p, v)                    at any alignment
 *   ws_load_first_T(p, n)           ws_store_first_T(p, v, n)           0 <= n <= WS_LANES
 *   ws_load_strided_T(p, stride, n) ws_store_strided_T(p, stride, v, n) in elements, of any sign
 *   ws_first_lanes(n)               the ws_vbool that holds in the first n lanes
 *   ws_iota_i64(start)              start, start + 1...
 *   ws_eq_T, ws_ne_T, ws_lt_T, ws_le_T   comparisons, much faster than C's for i64 and f64
 *   ws_select_T(mask, a, b)         ws_any(mask)
 *   ws_T_from_S(v)                  the cast from S, for every two dtypes
 *   ws_reduce_sum_T(v), ws_reduce_max_T(v), ws_reduce_min_T(v)   a ws_T; NaN wins
 *   ws_fma_T(a, b, c)               a * b + c, rounded once if the processor can; f32's takes numbers too
 *   ws_OP_T(...)                    each function that the operator table names
 *
 * Partial loads and stores touch only their n elements; the other lanes load as zero. */
#ifndef WS_PRELUDE_VECTOR_H
#define WS_PRELUDE_VECTOR_H

#include <stdint.h>

#if defined(__AVX512F__)
#define WS_LANES 16
#elif defined(__AVX2__)
#define WS_LANES 8
#else
#define WS_LANES 4
#endif

#define WS_INLINE static inline __attribute__((always_inline, unused))
#define WS_OUTLINE static __attribute__((noinline, unused))
#define WS_EACH_LANE(i) for (int i = 0; i < WS_LANES; i++)

/* ws_uT is ws_vT at any address. */
#define WS_DEFINE_TYPES(T, element) \
    typedef element ws_##T; \
    typedef element ws_v##T __attribute__((vector_size(WS_LANES * sizeof(element)))); \
    typedef element ws_u##T __attribute__((vector_size(WS_LANES * sizeof(element)), aligned(1), may_alias));

WS_DEFINE_TYPES(u8, uint8_t)
WS_DEFINE_TYPES(i32, int32_t)
WS_DEFINE_TYPES(u32, uint32_t)
WS_DEFINE_TYPES(i64, int64_t)
WS_DEFINE_TYPES(f32, float)
WS_DEFINE_TYPES(f64, double)
typedef uint8_t ws_bool;
typedef ws_vi32 ws_vbool;

/* 64-bit lanes fill two registers. GCC compares and selects such vectors lane by lane, so we split them. */
typedef int64_t ws_half_i64 __attribute__((vector_size(WS_LANES * 4)));
typedef double ws_half_f64 __attribute__((vector_size(WS_LANES * 4)));
/* clang-format off */
typedef union { ws_vi64 whole; ws_half_i64 half[2]; } ws_halves_i64;
typedef union { ws_vf64 whole; ws_half_f64 half[2]; } ws_halves_f64;

#if WS_LANES == 16
#define WS_SEQUENCE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), \
                       f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif WS_LANES == 8
#define WS_SEQUENCE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define WS_SEQUENCE(f) f(0), f(1), f(2), f(3)
#endif
/* clang-format on */
#define WS_LANE(i) (i)
#define WS_EVEN_LANE(i) (2 * (i))
#define WS_OTHER_LANE(i) (2 * (i) + (2 * (i) >= WS_LANES)) /* of two vectors that overlap by one lane */
#define WS_REVERSED_LANE(i) (WS_LANES - 1 - (i))
#define WS_LOW_LANE_TWICE(i) ((i) / 2)
#define WS_HIGH_LANE_TWICE(i) (((i) + WS_LANES) / 2)
#define WS_LANE_XOR_1(i) ((i) ^ 1)
#define WS_LANE_XOR_2(i) ((i) ^ 2)
#define WS_LANE_XOR_4(i) (((i) ^ 4) % WS_LANES)
#define WS_LANE_XOR_8(i) (((i) ^ 8) % WS_LANES)

#ifdef __clang__
#define WS_SHUFFLE(a, b, lane) __builtin_shufflevector(a, b, WS_SEQUENCE(lane))
#else
#define WS_SHUFFLE(a, b, lane) __builtin_shuffle(a, b, (ws_vi32){WS_SEQUENCE(lane)})
#endif

WS_INLINE ws_vbool ws_first_lanes(int64_t n)
{
    return (ws_vi32){WS_SEQUENCE(WS_LANE)} < (int32_t)n;
}

WS_INLINE ws_vi64 ws_iota_i64(int64_t start)
{
    return (ws_vi64){WS_SEQUENCE(WS_LANE)} + start;
}

WS_INLINE int ws_any(ws_vbool mask)
{
#if WS_LANES == 16
    return __builtin_ia32_cmpd512_mask(mask, (ws_vi32){0}, 4, 0xffff) != 0;
#elif WS_LANES == 8
    return __builtin_ia32_movmskps256((ws_vf32)mask) != 0;
#else
    int32_t any = 0;
    WS_EACH_LANE(i) any |= mask[i];
    return any != 0;
#endif
}

/* Memory. Subtracting zero, unlike adding it, keeps the sign of -0.0. */

#define WS_DEFINE_WHOLE_ACCESS(T) \
    WS_INLINE ws_v##T ws_splat_##T(ws_##T x) \
    { \
        return x - (ws_v##T){0}; \
    } \
    WS_INLINE ws_v##T ws_load_##T(const ws_##T *p) \
    { \
        return *(const ws_u##T *)p; \
    } \
    WS_INLINE void ws_store_##T(ws_##T *p, ws_v##T v) \
    { \
        *(ws_u##T *)p = v; \
    }

#define WS_DEFINE_STRIDED_ACCESS(T) \
    WS_INLINE ws_v##T ws_load_strided_##T(const ws_##T *p, int64_t stride, int64_t n) \
    { \
        return (ws_v##T){WS_SEQUENCE(WS_STRIDED_ELEMENT)}; \
    } \
    WS_INLINE void ws_store_strided_##T(ws_##T *p, int64_t stride, ws_v##T v, int64_t n) \
    { \
        for (int i = 0; i < n; i++) \
            p[i * stride] = v[i]; \
    }
#define WS_STRIDED_ELEMENT(i) ((i) < n ? p[(i) * stride] : 0)

#define WS_DEFINE_PARTIAL_ACCESS(T) \
    WS_INLINE ws_v##T ws_load_first_##T(const ws_##T *p, int64_t n) \
    { \
        return n == WS_LANES ? ws_load_##T(p) : ws_load_strided_##T(p, 1, n); \
    } \
    WS_INLINE void ws_store_first_##T(ws_##T *p, ws_v##T v, int64_t n) \
    { \
        if (n == WS_LANES) \
            ws_store_##T(p, v); \
        else \
            ws_store_strided_##T(p, 1, v, n); \
    }

#define WS_DEFINE_ACCESS(T) WS_DEFINE_WHOLE_ACCESS(T) WS_DEFINE_STRIDED_ACCESS(T) WS_DEFINE_PARTIAL_ACCESS(T)

WS_DEFINE_ACCESS(u8)
WS_DEFINE_ACCESS(i32)
WS_DEFINE_ACCESS(i64)
WS_DEFINE_ACCESS(f64)
WS_DEFINE_WHOLE_ACCESS(f32)

/* Steps of 2, as between the parts of complex numbers, and of -1 are shuffles. */
WS_INLINE ws_vf32 ws_load_strided_f32(const ws_f32 *p, int64_t stride, int64_t n)
{
    const int whole = __builtin_constant_p(stride) && __builtin_constant_p(n) && n == WS_LANES;
    if (whole && stride == 2) return WS_SHUFFLE(ws_load_f32(p), ws_load_f32(p + WS_LANES - 1), WS_OTHER_LANE);
    if (whole && stride == -1) {
        const ws_vf32 forward = ws_load_f32(p - (WS_LANES - 1));
        return WS_SHUFFLE(forward, forward, WS_REVERSED_LANE);
    }
    return (ws_vf32){WS_SEQUENCE(WS_STRIDED_ELEMENT)};
}

WS_INLINE void ws_store_strided_f32(ws_f32 *p, int64_t stride, ws_vf32 v, int64_t n)
{
#if WS_LANES == 16
    if (__builtin_constant_p(stride) && __builtin_constant_p(n) && stride == 2 && n == WS_LANES) {
        __builtin_ia32_storeups512_mask(p, WS_SHUFFLE(v, v, WS_LOW_LANE_TWICE), 0x5555);
        __builtin_ia32_storeups512_mask(p + WS_LANES - 1, WS_SHUFFLE(v, v, WS_HIGH_LANE_TWICE), 0xaaaa);
        return;
    }
#endif
    for (int i = 0; i < n; i++)
        p[i * stride] = v[i];
}

WS_INLINE ws_vf32 ws_load_first_f32(const ws_f32 *p, int64_t n)
{
    if (n == WS_LANES) return ws_load_f32(p);
#if WS_LANES == 16
    return __builtin_ia32_loadups512_mask(p, (ws_vf32){0}, (uint16_t)((1U << n) - 1));
#elif WS_LANES == 8
    return __builtin_ia32_maskloadps256((const ws_vf32 *)p, ws_first_lanes(n));
#else
    return ws_load_strided_f32(p, 1, n);
#endif
}

/* Plain stores of 8, 4, 2 and 1 lanes, since AMD's masked store takes dozens of cycles. */
WS_INLINE void ws_store_first_f32(ws_f32 *p, ws_vf32 v, int64_t n)
{
    const ws_f32 *lanes = (const ws_f32 *)&v;
    if (n == WS_LANES) {
        ws_store_f32(p, v);
        return;
    }
    if (WS_LANES > 8 && (n & 8)) __builtin_memcpy(p, lanes, 8 * sizeof *p);
    if (WS_LANES > 4 && (n & 4)) __builtin_memcpy(p + (n & ~7), lanes + (n & ~7), 4 * sizeof *p);
    if (n & 2) __builtin_memcpy(p + (n & ~3), lanes + (n & ~3), 2 * sizeof *p);
    if (n & 1) p[n - 1] = lanes[n - 1];
}

/* Comparison and selection. */

#define WS_COMPARISONS(define, T) define(T, eq, ==) define(T, ne, !=) define(T, lt, <) define(T, le, <=)

#define WS_DEFINE_COMPARISON(T, name, relation) \
    WS_INLINE ws_vbool ws_##name##_##T(ws_v##T a, ws_v##T b) \
    { \
        return __builtin_convertvector(a relation b, ws_vbool); \
    }

#define WS_DEFINE_WIDE_COMPARISON(T, name, relation) \
    WS_INLINE ws_vbool ws_##name##_##T(ws_v##T a, ws_v##T b) \
    { \
        ws_halves_##T x = {a}, y = {b}; \
        ws_vi32 low = (ws_vi32)(x.half[0] relation y.half[0]), \
                high = (ws_vi32)(x.half[1] relation y.half[1]); \
        return WS_SHUFFLE(low, high, WS_EVEN_LANE); \
    }

WS_COMPARISONS(WS_DEFINE_COMPARISON, bool)
WS_COMPARISONS(WS_DEFINE_COMPARISON, i32)
WS_COMPARISONS(WS_DEFINE_COMPARISON, f32)
WS_COMPARISONS(WS_DEFINE_WIDE_COMPARISON, i64)
WS_COMPARISONS(WS_DEFINE_WIDE_COMPARISON, f64)

#define WS_DEFINE_SELECT(T, bits) \
    WS_INLINE ws_v##T ws_select_##T(ws_vbool mask, ws_v##T a, ws_v##T b) \
    { \
        ws_v##bits keep = __builtin_convertvector(mask, ws_v##bits); \
        return (ws_v##T)((keep & (ws_v##bits)a) | (~keep & (ws_v##bits)b)); \
    }

WS_DEFINE_SELECT(bool, i32)
WS_DEFINE_SELECT(i32, i32)
WS_DEFINE_SELECT(i64, i64)
WS_DEFINE_SELECT(f64, i64)

#if WS_LANES == 8
#define WS_IS_ZERO(v) (__builtin_constant_p(((ws_vi32)(v))[0]) && ((ws_vi32)(v))[0] == 0)

/* One instruction, where GCC would use three unless one side is zero. */
WS_INLINE ws_vf32 ws_select_f32(ws_vbool mask, ws_vf32 a, ws_vf32 b)
{
    if (WS_IS_ZERO(a) || WS_IS_ZERO(b)) return (ws_vf32)ws_select_i32(mask, (ws_vi32)a, (ws_vi32)b);
    return __builtin_ia32_blendvps256(b, a, (ws_vf32)mask);
}
#else
WS_DEFINE_SELECT(f32, i32)
#endif

/* These two give b if the operands are equal, or if either is NaN. */
#if WS_LANES == 16 && !defined(__clang__)
#define ws_greater_or(a, b) __builtin_ia32_maxps512_mask(a, b, b, 0xffff, 4)
#define ws_less_or(a, b) __builtin_ia32_minps512_mask(a, b, b, 0xffff, 4)
#elif WS_LANES == 8
#define ws_greater_or __builtin_ia32_maxps256
#define ws_less_or __builtin_ia32_minps256
#else
#define ws_greater_or(a, b) ws_select_f32((a) > (b), a, b)
#define ws_less_or(a, b) ws_select_f32((a) < (b), a, b)
#endif

/* Booleans in memory. Any byte but zero reads as true. */

WS_INLINE ws_vbool ws_bool_from_u8(ws_vu8 v)
{
#define WS_ELEMENT(i) v[i]
    return (ws_vi32){WS_SEQUENCE(WS_ELEMENT)} != 0; /* GCC finds the one widening move only in this form */
}

WS_INLINE ws_vu8 ws_u8_from_bool(ws_vbool v)
{
    typedef int16_t shorts __attribute__((vector_size(WS_LANES * 2)));
    return __builtin_convertvector(__builtin_convertvector(-v, shorts), ws_vu8); /* one step is scalarised */
}

#define ws_splat_bool(x) ws_splat_i32(-((x) != 0))
#define ws_load_bool(p) ws_bool_from_u8(ws_load_u8(p))
#define ws_load_first_bool(p, n) ws_bool_from_u8(ws_load_first_u8(p, n))
#define ws_load_strided_bool(p, stride, n) ws_bool_from_u8(ws_load_strided_u8(p, stride, n))
#define ws_store_bool(p, v) ws_store_u8(p, ws_u8_from_bool(v))
#define ws_store_first_bool(p, v, n) ws_store_first_u8(p, ws_u8_from_bool(v), n)
#define ws_store_strided_bool(p, stride, v, n) ws_store_strided_u8(p, stride, ws_u8_from_bool(v), n)

/* Casts. A float beyond an integer's range gives what the processor gives, as in PyTorch. */

#define WS_DEFINE_CAST_AS(T, S, expression) \
    WS_INLINE ws_v##T ws_##T##_from_##S(ws_v##S v) \
    { \
        return expression; \
    }
#define WS_DEFINE_CAST(T, S) WS_DEFINE_CAST_AS(T, S, __builtin_convertvector(v, ws_v##T))
#define WS_DEFINE_BOOL_CASTS(T) \
    WS_DEFINE_CAST_AS(T, bool, __builtin_convertvector(-v, ws_v##T)) \
    WS_DEFINE_CAST_AS(bool, T, ws_ne_##T(v, (ws_v##T){0}))
#define WS_DEFINE_CASTS_FROM(S) \
    WS_DEFINE_CAST(i32, S) WS_DEFINE_CAST(i64, S) WS_DEFINE_CAST(f32, S) WS_DEFINE_CAST(f64, S)

/* Arithmetic. Only a NaN differs from itself. */

#define WS_DEFINE_ORDER(T) \
    WS_INLINE ws_v##T ws_maximum_##T(ws_v##T a, ws_v##T b) \
    { \
        return ws_select_##T(ws_lt_##T(b, a) | ws_ne_##T(a, a), a, b); \
    } \
    WS_INLINE ws_v##T ws_minimum_##T(ws_v##T a, ws_v##T b) \
    { \
        return ws_select_##T(ws_lt_##T(a, b) | ws_ne_##T(a, a), a, b); \
    }

#define WS_DEFINE_SIGN(T) \
    WS_INLINE ws_v##T ws_sign_##T(ws_v##T v) \
    { \
        const ws_v##T zero = {0}; \
        return __builtin_convertvector(ws_lt_##T(v, zero) - ws_lt_##T(zero, v), ws_v##T); \
    }

#define WS_ADD(a, b) ((a) + (b))
#define WS_MAXIMUM(a, b) ((b) < (a) || (a) != (a) ? (a) : (b))
#define WS_MINIMUM(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))

#define WS_DEFINE_REDUCTION(T, name, combine) \
    WS_INLINE ws_##T ws_reduce_##name##_##T(ws_v##T v) \
    { \
        ws_##T result = v[0]; \
        for (int i = 1; i < WS_LANES; i++) \
            result = (ws_##T)combine(result, v[i]); \
        return result; \
    }

#define WS_DEFINE_REDUCTIONS(T) \
    WS_DEFINE_REDUCTION(T, sum, WS_ADD) \
    WS_DEFINE_REDUCTION(T, max, WS_MAXIMUM) \
    WS_DEFINE_REDUCTION(T, min, WS_MINIMUM)

#define WS_DEFINE_BUTTERFLY(name, combine) \
    WS_INLINE ws_f32 ws_reduce_##name##_f32(ws_vf32 v) \
    { \
        if (WS_LANES > 8) v = combine(v, WS_SHUFFLE(v, v, WS_LANE_XOR_8)); \
        if (WS_LANES > 4) v = combine(v, WS_SHUFFLE(v, v, WS_LANE_XOR_4)); \
        v = combine(v, WS_SHUFFLE(v, v, WS_LANE_XOR_2)); \
        return combine(v, WS_SHUFFLE(v, v, WS_LANE_XOR_1))[0]; \
    }

/* A count that is negative, or not below the width, shifts every bit out. */
#define WS_DEFINE_SHIFTS(T) \
    WS_INLINE ws_v##T ws_shift_left_##T(ws_v##T v, ws_v##T count) \
    { \
        const ws_v##T fitting = count & (ws_##T)(8 * sizeof(ws_##T) - 1); \
        return ws_select_##T(ws_eq_##T(fitting, count), v << fitting, (ws_v##T){0}); \
    } \
    WS_INLINE ws_v##T ws_shift_right_##T(ws_v##T v, ws_v##T count) \
    { \
        const ws_##T last = 8 * sizeof(ws_##T) - 1; \
        return ws_select_##T(ws_eq_##T(count & last, count), v >> (count & last), v >> last >> 1); \
    }

#define WS_DEFINE_INTEGER(T) \
    WS_DEFINE_SHIFTS(T) \
    WS_DEFINE_ORDER(T) \
    WS_DEFINE_SIGN(T) \
    WS_DEFINE_REDUCTIONS(T) \
    WS_DEFINE_CASTS_FROM(T) \
    WS_INLINE ws_v##T ws_abs_##T(ws_v##T v) \
    { \
        return ws_select_##T(ws_lt_##T(v, (ws_v##T){0}), -v, v); \
    }

#define WS_DEFINE_FLOAT(T, bits, magnitude) \
    WS_DEFINE_SIGN(T) \
    WS_DEFINE_CASTS_FROM(T) \
    WS_INLINE ws_v##T ws_abs_##T(ws_v##T v) \
    { \
        return (ws_v##T)((ws_v##bits)v & (magnitude)); \
    }

WS_DEFINE_ORDER(f64)

/* A running maximum in `a` waits for only two quick instructions. A lane with every bit set is a NaN. */
WS_INLINE ws_vf32 ws_maximum_f32(ws_vf32 a, ws_vf32 b)
{
    return (ws_vf32)((ws_vi32)ws_greater_or(b, a) | ws_ne_f32(b, b));
}

WS_INLINE ws_vf32 ws_minimum_f32(ws_vf32 a, ws_vf32 b)
{
    return (ws_vf32)((ws_vi32)ws_less_or(b, a) | ws_ne_f32(b, b));
}

WS_INLINE ws_vf32 ws_relu_f32(ws_vf32 v)
{
    return ws_greater_or(ws_splat_f32(0), v);
}

WS_INLINE ws_vf64 ws_relu_f64(ws_vf64 v)
{
    return ws_select_f64(ws_lt_f64(v, ws_splat_f64(0)), ws_splat_f64(0), v);
}

WS_DEFINE_INTEGER(i32)
WS_DEFINE_INTEGER(i64)
WS_DEFINE_FLOAT(f32, i32, INT32_MAX)
WS_DEFINE_FLOAT(f64, i64, INT64_MAX)
WS_DEFINE_BOOL_CASTS(i32)
WS_DEFINE_BOOL_CASTS(i64)
WS_DEFINE_BOOL_CASTS(f32)
WS_DEFINE_BOOL_CASTS(f64)
WS_DEFINE_REDUCTIONS(f64)
WS_DEFINE_BUTTERFLY(sum, WS_ADD)
WS_DEFINE_BUTTERFLY(max, ws_maximum_f32)
WS_DEFINE_BUTTERFLY(min, ws_minimum_f32)

/* The place of the first NaN, or else of the first greatest, of at least WS_LANES elements. */
WS_OUTLINE int64_t ws_argmax_f32(const ws_f32 *p, int64_t n)
{
    ws_vf32 most = ws_load_f32(p + n - WS_LANES);
    for (int64_t i = 0; i < n - WS_LANES; i += WS_LANES)
        most = ws_maximum_f32(most, ws_load_f32(p + i));
    const ws_f32 best = ws_reduce_max_f32(most);
    int64_t at = 0;
    for (; at < n - WS_LANES; at += WS_LANES) {
        const ws_vf32 v = ws_load_f32(p + at);
        if (ws_any((v == best) | ws_ne_f32(v, v))) break;
    }
    while (at < n - 1 && p[at] != best && p[at] == p[at])
        at++;
    return at;
}

/* Generated code is built with -ffp-contract=off, so only what asks is fused. */
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMAF)
#define WS_HAS_FMA 1
#else
#define WS_HAS_FMA 0
#endif

WS_INLINE ws_vf32 ws_fma_of_vectors(ws_vf32 a, ws_vf32 b, ws_vf32 c)
{
#if !WS_HAS_FMA
    return a * b + c;
#elif defined(__clang__)
#pragma clang fp contract(on)
    return a * b + c;
#elif WS_LANES == 16
    return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xffff, 4);
#elif WS_LANES == 8
    return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(__aarch64__)
    return __builtin_aarch64_fmav4sf(a, b, c);
#else
    WS_EACH_LANE(i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#endif
}

#define ws_fma_f32(a, b, c) ws_fma_of_vectors((a) - (ws_vf32){0}, (b) - (ws_vf32){0}, (c) - (ws_vf32){0})

WS_INLINE ws_vf64 ws_fma_f64(ws_vf64 a, ws_vf64 b, ws_vf64 c)
{
    WS_EACH_LANE(i) c[i] = WS_HAS_FMA ? __builtin_fma(a[i], b[i], c[i]) : a[i] * b[i] + c[i];
    return c;
}

/* The compiler vectorises these loops where the processor has the instruction. */
#define WS_DEFINE_LANEWISE(T, name, function) \
    WS_INLINE ws_v##T ws_##name##_##T(ws_v##T v) \
    { \
        ws_v##T result; \
        WS_EACH_LANE(i) result[i] = function(v[i]); \
        return result; \
    }

#if WS_LANES == 8 && !defined(__clang__)
#define ws_round_f32(v) __builtin_ia32_roundps256(v, 8)
#define ws_sqrt_f32 __builtin_ia32_sqrtps256
#else
WS_DEFINE_LANEWISE(f32, round, __builtin_rintf)
WS_DEFINE_LANEWISE(f32, sqrt, __builtin_sqrtf)
#endif
WS_DEFINE_LANEWISE(f64, round, __builtin_rint)
WS_DEFINE_LANEWISE(f64, sqrt, __builtin_sqrt)

/* GCC vectorises neither floor nor trunc while they might trap. */
#define WS_DEFINE_ROUNDING_DOWN(T, bits) \
    WS_INLINE ws_v##T ws_floor_##T(ws_v##T v) \
    { \
        ws_v##T nearest = ws_round_##T(v); \
        return ws_select_##T(ws_lt_##T(v, nearest), nearest - 1, nearest); \
    } \
    WS_INLINE ws_v##T ws_trunc_##T(ws_v##T v) \
    { \
        ws_v##T size = ws_abs_##T(v); \
        return (ws_v##T)((ws_v##bits)ws_floor_##T(size) | ((ws_v##bits)v ^ (ws_v##bits)size)); \
    }

WS_DEFINE_ROUNDING_DOWN(f32, i32)
WS_DEFINE_ROUNDING_DOWN(f64, i64)

#endif
