/* exp, expm1, log, log1p, sin, cos, tanh, sigmoid, erf, pow, fmod and atan2. It follows vector.h.
 * The last two, and f64, call libm for each lane. The rest is within 3 ulp, with or without fused
 * multiply-add. A lane's result never depends on its neighbours. The polynomials are minimax fits. */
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

WS_INLINE ws_exp_parts ws_split_exp(ws_vf32 x)
{
    ws_vf32 n = ws_fma_f32(x, 1.44269502f, WS_ROUNDER_F32) - WS_ROUNDER_F32;
    ws_vf32 r = ws_fma_f32(n, -WS_LN2_LOW, ws_fma_f32(n, -WS_LN2_HIGH, x)), z = r * r;
    ws_vf32 high = ws_fma_f32(z, 0.00139406533f, ws_fma_f32(r, 0.00836640317f, 0.0416664034f));
    ws_vf32 low = ws_fma_f32(r, 0.16666545f, 0.5f); /* two short chains */
    return (ws_exp_parts){ws_fma_f32(z, ws_fma_f32(z, high, low), r), n};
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

WS_INLINE ws_vf32 ws_log_of_special(ws_vf32 x)
{
    return ws_select_f32(x == 0, ws_splat_f32(-WS_INFINITY), ws_select_f32(x < 0, ws_splat_f32(WS_NAN), x));
}

/* log(x) + small */
WS_INLINE ws_vf32 ws_log_plus(ws_vf32 x, ws_vf32 small)
{
    ws_exp_parts parts = ws_split_float(x);
    ws_vf32 f = parts.rest;
    ws_vf32 p = WS_CUBIC(f, 0.141808301f, -0.131285787f, 0.128840446f, -0.0786285549f);
    p = ws_fma_f32(f, ws_fma_f32(f, p, -0.166245461f), 0.20002304f);
    p = WS_CUBIC(f, -0.5f, 0.333333164f, -0.250008106f, p);
    ws_vf32 low = ws_fma_f32(f * f, p, ws_fma_f32(parts.n, WS_LN2_LOW, small));
    ws_vf32 result = ws_fma_f32(parts.n, WS_LN2_HIGH, f + low);
    return ws_select_f32((x > 0) & (x < WS_INFINITY), result, ws_log_of_special(x));
}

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

/* sin(x + quarters pi/2), for 0 or 1 quarters. Half turns are taken off in f64, and by libm from 2^20 on. */
WS_OUTLINE ws_vf32 ws_shifted_sin(ws_vf32 x, int quarters)
{
    ws_vf64 wide = ws_f64_from_f32(x);
    ws_vf64 turns = (wide * 0.3183098861837907 + 0.5 * quarters) + WS_ROUNDER_F64;
    ws_vu32 odd = __builtin_convertvector((ws_vi64)turns, ws_vu32) << 31;
    turns = (turns - WS_ROUNDER_F64) - 0.5 * quarters;
    ws_vf32 r = ws_f32_from_f64(wide - turns * 0x1.921fb544p1 - turns * 1.2154201013012384e-10), z = r * r;
    ws_vf32 p = WS_CUBIC(z, 0.00833335146f, -0.000198432739f, 2.7637675e-06f, -2.56981441e-08f);
    ws_vf32 result = ws_select_f32(r == 0, r, ws_fma_f32(r * z, ws_fma_f32(z, p, -0.166666672f), r));
    result = (ws_vf32)((ws_vu32)result ^ odd);
    ws_vbool huge = ws_abs_f32(x) >= 0x1p20f;
    if (ws_any(huge)) WS_EACH_LANE(i)
    if (huge[i]) result[i] = quarters ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
    return result;
}

#define ws_sin_f32(x) ws_shifted_sin(x, 0)
#define ws_cos_f32(x) ws_shifted_sin(x, 1)

/* For x >= 0. The product of y and the logarithm needs more bits than f32 has. */
WS_INLINE ws_vf32 ws_pow_of_size(ws_vf32 x, ws_vf32 y)
{
    ws_exp_parts parts = ws_split_float(x);
    ws_vbool ordinary = (x > 0) & (x < WS_INFINITY);
    ws_vf64 n = ws_f64_from_f32(ws_select_f32(ordinary, parts.n, ws_log_of_special(x)));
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

/* A lane that repeats the bits of the one before reuses its result. */
#define WS_REPEATS(v, i) (((ws_vi64)(v))[i] == ((ws_vi64)(v))[(i) - 1])

WS_OUTLINE ws_vf64 ws_each_lane_f64(double (*function)(double), ws_vf64 x)
{
    ws_vf64 result = x;
    WS_EACH_LANE(i) result[i] = i > 0 && WS_REPEATS(x, i) ? result[i - 1] : function(x[i]);
    return result;
}

WS_OUTLINE ws_vf64 ws_each_pair_f64(double (*function)(double, double), ws_vf64 x, ws_vf64 y)
{
    ws_vf64 result = x;
    WS_EACH_LANE(i)
    result[i] = i > 0 && WS_REPEATS(x, i) && WS_REPEATS(y, i) ? result[i - 1] : function(x[i], y[i]);
    return result;
}

/* math.h would take longer to parse than this whole file. */
double exp(double), expm1(double), log(double), log1p(double), sin(double), cos(double), tanh(double),
    erf(double), pow(double, double), fmod(double, double), atan2(double, double);

#define ws_exp_f64(x) ws_each_lane_f64(exp, x)
#define ws_expm1_f64(x) ws_each_lane_f64(expm1, x)
#define ws_log_f64(x) ws_each_lane_f64(log, x)
#define ws_log1p_f64(x) ws_each_lane_f64(log1p, x)
#define ws_sin_f64(x) ws_each_lane_f64(sin, x)
#define ws_cos_f64(x) ws_each_lane_f64(cos, x)
#define ws_tanh_f64(x) ws_each_lane_f64(tanh, x)
#define ws_erf_f64(x) ws_each_lane_f64(erf, x)
#define ws_pow_f64(x, y) ws_each_pair_f64(pow, x, y)
#define ws_fmod_f64(x, y) ws_each_pair_f64(fmod, x, y)
#define ws_atan2_f64(x, y) ws_each_pair_f64(atan2, x, y)
#define ws_fmod_f32(x, y) ws_f32_from_f64(ws_fmod_f64(ws_f64_from_f32(x), ws_f64_from_f32(y)))
#define ws_atan2_f32(x, y) ws_f32_from_f64(ws_atan2_f64(ws_f64_from_f32(x), ws_f64_from_f32(y)))

WS_INLINE ws_vf64 ws_sigmoid_f64(ws_vf64 x)
{
    ws_vf64 small = ws_exp_f64(-ws_abs_f64(x));
    return ws_select_f64(ws_lt_f64(x, (ws_vf64){0}), small, ws_splat_f64(1)) / (1 + small);
}

#endif
