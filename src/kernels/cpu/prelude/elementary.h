/* Exponentials, logarithms, sin, cos, tanh, sigmoid, erf, pow, fmod and atan2 in f32. It follows vector.h.
 * Each is within 3 ulp, with or without fused multiply-add. A lane's result never depends on its neighbours.
 * The polynomials are minimax or Chebyshev fits. */
#ifndef WS_PRELUDE_ELEMENTARY_H
#define WS_PRELUDE_ELEMENTARY_H

#ifndef WS_PRELUDE_VECTOR_H
#include "vector.h"
#endif

#define WS_INFINITY __builtin_inff()
#define WS_NAN __builtin_nanf("")

/* Adding one of these rounds to a whole number, which then sits in the low bits. */
#define WS_ROUNDER_F32 0x1.8p23f
#define WS_ROUNDER_F64 0x1.8p52

/* The first part has so few bits that its product with an exponent is exact. */
#define WS_LN2_HIGH 0x1.62e4p-1f
#define WS_LN2_LOW 1.42860677e-6f

/* c0 + x (c1 + x (c2 + x c3)) */
#define WS_CUBIC(x, c0, c1, c2, c3) ws_fma_f32(x, ws_fma_f32(x, ws_fma_f32(x, c3, c2), c1), c0)

/* A function gives NaN for an argument that is beyond its method. This has lane i of those computed again. */
#define WS_MEND(T, result, exact) \
    if (ws_any(ws_ne_##T(result, result))) WS_EACH_LANE(i) \
    if ((result)[i] != (result)[i]) (result)[i] = (exact)

/* Both keep a NaN. */
WS_INLINE ws_vf32 ws_at_most(ws_vf32 x, float limit)
{
    return ws_less_or(ws_splat_f32(limit), x);
}

WS_INLINE ws_vf32 ws_at_least(ws_vf32 x, float limit)
{
    return ws_greater_or(ws_splat_f32(limit), x);
}

WS_INLINE ws_vf32 ws_flip_by_sign(ws_vf32 v, ws_vf32 sign)
{
    return (ws_vf32)((ws_vi32)v ^ ((ws_vi32)sign & INT32_MIN));
}

/* For a whole n from -126 to 127. */
WS_INLINE ws_vf32 ws_two_to(ws_vf32 n)
{
    return (ws_vf32)((ws_vu32)(n + (WS_ROUNDER_F32 + 127)) << 23);
}

/* v 2^n, for a whole n from -254 to 254. The least gives zero without a slow underflow. */
WS_INLINE ws_vf32 ws_scale(ws_vf32 v, ws_vf32 n)
{
#if WS_LANES == 16
    return __builtin_ia32_scalefps512_mask(v, n, v, 0xffff, 4);
#else
    const ws_vu32 both = (ws_vu32)(n + (WS_ROUNDER_F32 + 2 * 127)), half = both >> 1;
    return v * (ws_vf32)(half << 23) * (ws_vf32)((both - half) << 23);
#endif
}

/* exp(x) = (1 + rest) 2^n */
typedef struct {
    ws_vf32 rest, n;
} ws_exp_parts;

/* For r within half of log(2). */
WS_INLINE ws_vf32 ws_small_expm1(ws_vf32 r)
{
    ws_vf32 z = r * r, high = ws_fma_f32(z, 0.00139406533f, ws_fma_f32(r, 0.00836640317f, 0.0416664034f));
    ws_vf32 low = ws_fma_f32(r, 0.16666545f, 0.5f); /* two short chains */
    return ws_fma_f32(z, ws_fma_f32(z, high, low), r);
}

WS_INLINE ws_exp_parts ws_split_exp(ws_vf32 x)
{
    ws_vf32 n = ws_fma_f32(x, 1.44269502f, WS_ROUNDER_F32) - WS_ROUNDER_F32;
    return (ws_exp_parts){ws_small_expm1(ws_fma_f32(n, -WS_LN2_LOW, ws_fma_f32(n, -WS_LN2_HIGH, x))), n};
}

WS_INLINE ws_vf32 ws_exp2_f32(ws_vf32 x)
{
    x = ws_at_most(ws_at_least(x, -254), 129);
    ws_vf32 n = (x + WS_ROUNDER_F32) - WS_ROUNDER_F32;
    return ws_scale(ws_small_expm1((x - n) * 0.693147181f) + 1, n);
}

WS_INLINE ws_vf32 ws_exp_f32(ws_vf32 x)
{
    ws_exp_parts e = ws_split_exp(ws_at_most(ws_at_least(x, -176), 89));
    return ws_scale(e.rest + 1, e.n);
}

/* Working with halves lets the result come close to overflow. */
WS_INLINE ws_vf32 ws_expm1_f32(ws_vf32 x)
{
    ws_exp_parts e = ws_split_exp(ws_at_most(ws_at_least(x, -20), 89));
    ws_vf32 half = ws_two_to(e.n - 1);
    return ws_select_f32(ws_abs_f32(x) < 0x1p-25f, x, ws_fma_f32(half, e.rest, half - 0.5f) * 2);
}

WS_INLINE ws_vf32 ws_tanh_f32(ws_vf32 x)
{
    ws_exp_parts e = ws_split_exp(2 * ws_at_most(ws_abs_f32(x), 10));
    ws_vf32 power = ws_two_to(e.n);
    return ws_flip_by_sign(ws_fma_f32(power, e.rest, power - 1) / ws_fma_f32(power, e.rest, power + 1), x);
}

WS_INLINE ws_vf32 ws_sigmoid_f32(ws_vf32 x)
{
    ws_exp_parts e = ws_split_exp(ws_at_least(-ws_abs_f32(x), -105));
    ws_vf32 small = ws_scale(e.rest + 1, e.n);
    return ws_select_f32(x < 0, small, ws_splat_f32(1)) / (1 + small);
}

/* Beyond 1, the polynomial is the logarithm of 1 - erf. */
WS_INLINE ws_vf32 ws_erf_f32(ws_vf32 x)
{
    ws_vf32 size = ws_at_most(ws_abs_f32(x), 4), z = size * size, t = size - 1;
    ws_vf32 near = WS_CUBIC(z, -0.026855126f, 0.00519073382f, -0.000803076138f, 7.92036808e-05f);
    near = ws_fma_f32(size, WS_CUBIC(z, 0.128379166f, -0.376126289f, 0.112836182f, near), size);
    ws_vf32 far = WS_CUBIC(t, -0.0413043462f, 0.00956046768f, -0.00159273879f, 0.000129305452f);
    ws_exp_parts e = ws_split_exp(WS_CUBIC(t, -1.84960556f, -2.63896298f, -0.843166173f, far));
    return ws_flip_by_sign(ws_select_f32(size < 1, near, ws_fma_f32(-1 - e.rest, ws_two_to(e.n), 1)), x);
}

/* A positive finite x is (1 + rest) 2^n, with 1 + rest between the square roots of 1/2 and 2. */
WS_INLINE ws_exp_parts ws_split_float(ws_vf32 x)
{
    ws_vbool subnormal = x < 0x1p-126f;
    ws_vu32 bits = (ws_vu32)ws_select_f32(subnormal, x * 0x1p23f, x) - 0x3f3504f3;
    ws_vi32 n = ((ws_vi32)bits >> 23) - (subnormal & 23);
    return (ws_exp_parts){(ws_vf32)((bits & 0x7fffff) + 0x3f3504f3) - 1, ws_f32_from_i32(n)};
}

/* `result` where x is positive and finite, and else its logarithm. */
WS_INLINE ws_vf32 ws_or_special(ws_vf32 x, ws_vf32 result)
{
    ws_vf32 special = ws_select_f32(x == 0, ws_splat_f32(-WS_INFINITY), ws_splat_f32(WS_NAN));
    return ws_select_f32(x > 0, ws_select_f32(x < WS_INFINITY, result, x), special);
}

/* log(1 + f) - f + small */
WS_INLINE ws_vf32 ws_log_excess(ws_vf32 f, ws_vf32 small)
{
    ws_vf32 p = WS_CUBIC(f, 0.141808301f, -0.131285787f, 0.128840446f, -0.0786285549f);
    p = ws_fma_f32(f, ws_fma_f32(f, p, -0.166245461f), 0.20002304f);
    return ws_fma_f32(f * f, WS_CUBIC(f, -0.5f, 0.333333164f, -0.250008106f, p), small);
}

/* log(x) + small */
WS_INLINE ws_vf32 ws_log_plus(ws_vf32 x, ws_vf32 small)
{
    ws_exp_parts parts = ws_split_float(x);
    ws_vf32 low = ws_log_excess(parts.rest, ws_fma_f32(parts.n, WS_LN2_LOW, small));
    return ws_or_special(x, ws_fma_f32(parts.n, WS_LN2_HIGH, parts.rest + low));
}

/* Given the base's logarithms of 2, in two parts, and of e. It is exact at the powers of the base. */
WS_INLINE ws_vf32 ws_log_to_base(ws_vf32 x, float of_two, float of_two_low, float of_e)
{
    ws_exp_parts parts = ws_split_float(x);
    ws_vf32 low = ws_fma_f32(ws_log_excess(parts.rest, (ws_vf32){0}), of_e, parts.n * of_two_low);
    return ws_or_special(x, ws_fma_f32(parts.n, of_two, ws_fma_f32(parts.rest, of_e, low)));
}

#define ws_log2_f32(x) ws_log_to_base(x, 1, 0, 1.44269504f)
#define ws_log10_f32(x) ws_log_to_base(x, 0x1.344p-2f, 4.60503898e-06f, 0.434294482f)

WS_INLINE ws_vf32 ws_log_f32(ws_vf32 x)
{
    return ws_log_plus(x, (ws_vf32){0});
}

/* The second term restores what rounding 1 + x lost. */
WS_INLINE ws_vf32 ws_log1p_f32(ws_vf32 x)
{
    ws_vf32 u = 1 + x;
    return ws_select_f32(u == 1, x, ws_log_plus(u, (x - (u - 1)) / u));
}

/* x - turns pi */
WS_INLINE ws_vf32 ws_less_half_turns(ws_vf32 x, ws_vf32 turns)
{
#if WS_HAS_FMA
    x = ws_fma_f32(turns, 0x1.777a5cp-24f, ws_fma_f32(turns, -0x1.921fb6p1f, x));
    return ws_fma_f32(turns, 0x1.ee59dap-49f, x);
#else
    ws_vf64 wide = ws_f64_from_f32(turns);
    return ws_f32_from_f64(ws_f64_from_f32(x) - wide * 0x1.921fb544p1 - wide * 1.2154201013012384e-10);
#endif
}

/* sin(x + quarters pi/2), for 0 or 1 quarters. */
WS_OUTLINE ws_vf32 ws_shifted_sin(ws_vf32 x, int quarters)
{
    const float shift = quarters ? 0.5f : 0;
    ws_vf32 turns = ws_fma_f32(x, 0.318309886f, shift) + WS_ROUNDER_F32;
    ws_vf32 r = ws_less_half_turns(x, (turns - WS_ROUNDER_F32) - shift), z = r * r;
    ws_vf32 p = WS_CUBIC(z, 0.00833335146f, -0.000198432739f, 2.7637675e-06f, -2.56981441e-08f);
    r = ws_select_f32(r == 0, x, ws_fma_f32(r * z, ws_fma_f32(z, p, -0.166666672f), r));
    r = ws_select_f32(ws_abs_f32(x) < 0x1p17f, ws_flip_by_sign(r, (ws_vf32)((ws_vu32)turns << 31)),
                      ws_splat_f32(WS_NAN));
    WS_MEND(f32, r, quarters ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]));
    return r;
}

#define ws_sin_f32(x) ws_shifted_sin(x, 0)
#define ws_cos_f32(x) ws_shifted_sin(x, 1)

/* For x >= 0. The product of y and the logarithm needs more bits than f32 has. */
WS_INLINE ws_vf32 ws_pow_of_size(ws_vf32 x, ws_vf32 y)
{
    ws_exp_parts parts = ws_split_float(x);
    ws_vf64 n = ws_f64_from_f32(ws_or_special(x, parts.n));
    ws_vf64 f = ws_f64_from_f32(parts.rest), s = f / (2 + f), z = s * s;
    ws_vf64 series = 2 + z * (2. / 3 + z * (2. / 5 + z * (2. / 7 + z * (2. / 9 + z * (2. / 11)))));
    ws_vf64 exponent = ws_f64_from_f32(y) * (n * 0.6931471805599453 + s * series);
    ws_vf32 high = ws_at_most(ws_at_least(ws_f32_from_f64(exponent), -105), 89);
    ws_vf32 low = ws_at_most(ws_at_least(ws_f32_from_f64(exponent - ws_f64_from_f32(high)), -1e-4f), 1e-4f);
    ws_exp_parts e = ws_split_exp(high);
    return ws_scale(1 + (e.rest + ws_fma_f32(low, e.rest, low)), e.n);
}

WS_OUTLINE ws_vf32 ws_pow_f32(ws_vf32 x, ws_vf32 y)
{
    ws_vf32 size = ws_abs_f32(x), result = ws_pow_of_size(size, y);
    ws_vbool whole = ws_trunc_f32(y) == y, odd = whole & (ws_trunc_f32(y * 0.5f) != y * 0.5f);
    result = ws_select_f32(odd, ws_flip_by_sign(result, x), result);
    result = ws_select_f32((x < 0) & (size < WS_INFINITY) & ~whole, ws_splat_f32(WS_NAN), result);
    ws_vbool one = (y == 0) | (x == 1) | ((size == 1) & (ws_abs_f32(y) == WS_INFINITY));
    return ws_select_f32(one, ws_splat_f32(1), ws_select_f32(y == 2, x * x, result));
}

/* Exact, since the fused product with a whole quotient loses nothing. */
WS_OUTLINE ws_vf32 ws_fmod_f32(ws_vf32 x, ws_vf32 y)
{
    ws_vf32 size = ws_abs_f32(y), quotient = ws_abs_f32(x) / size;
    ws_vf32 rest = ws_fma_f32(WS_ROUNDER_F32 - (quotient + WS_ROUNDER_F32), size, ws_abs_f32(x));
    rest = ws_flip_by_sign(ws_select_f32(rest < 0, rest + size, rest), x);
    rest = ws_select_f32(quotient < (WS_HAS_FMA ? 0x1p22f : 0), rest, ws_splat_f32(WS_NAN));
    WS_MEND(f32, rest, __builtin_fmodf(x[i], y[i]));
    return rest;
}

/* The angle is measured from the nearest axis. */
WS_OUTLINE ws_vf32 ws_atan2_f32(ws_vf32 y, ws_vf32 x)
{
    ws_vbool steep = ws_abs_f32(y) > ws_abs_f32(x), left = (ws_vi32)x < 0;
    ws_vf32 t = ws_abs_f32(ws_select_f32(steep, x, y) / ws_select_f32(steep, y, x)), z = t * t;
    ws_vf32 p = ws_fma_f32(z, ws_fma_f32(z, -0.00238699732f, 0.0135077714f), -0.035871539f);
    p = WS_CUBIC(z, 0.110337641f, -0.0865688043f, 0.0625016944f, p);
    ws_vf32 angle = ws_fma_f32(t * z, WS_CUBIC(z, -0.333333317f, 0.199997393f, -0.142785687f, p), t);
    ws_vf32 quarters =
        ws_select_f32(steep, ws_splat_f32(1), ws_select_f32(left, ws_splat_f32(2), (ws_vf32){0}));
    angle = ws_fma_f32(quarters, -4.37113900e-08f, ws_flip_by_sign(angle, (ws_vf32)(steep ^ left)));
    angle = ws_flip_by_sign(ws_fma_f32(quarters, 1.57079637f, angle), y);
    WS_MEND(f32, angle, __builtin_atan2f(y[i], x[i]));
    return angle;
}

#endif
