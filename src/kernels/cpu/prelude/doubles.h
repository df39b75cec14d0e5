/* The functions of elementary.h, which it follows, in f64 and within 3 ulp. The methods are the same. They
 * work on one register at a time, which is half of a ws_vf64. */
#ifndef WS_PRELUDE_DOUBLES_H
#define WS_PRELUDE_DOUBLES_H

#ifndef WS_PRELUDE_ELEMENTARY_H
#include "elementary.h"
#endif

typedef ws_half_f64 ws_doubles;
typedef ws_half_i64 ws_bits; /* also a comparison's result */
typedef uint64_t ws_unsigned __attribute__((vector_size(WS_LANES * 4)));

#define WS_EACH_DOUBLE(i) for (int i = 0; i < WS_LANES / 2; i++)
#define WS_DOUBLES(x) ((x) - (ws_doubles){0})
#define WS_LN2_HIGH_F64 0x1.62e42fefa4p-1
#define WS_LN2_LOW_F64 (-1.7239444525614835e-13)

WS_INLINE ws_doubles ws_choose_of_vectors(ws_bits mask, ws_doubles a, ws_doubles b)
{
    return (ws_doubles)((mask & (ws_bits)a) | (~mask & (ws_bits)b));
}

WS_INLINE ws_doubles ws_fused_of_vectors(ws_doubles a, ws_doubles b, ws_doubles c)
{
#if !WS_HAS_FMA
    return a * b + c;
#elif WS_LANES == 16
    return __builtin_ia32_vfmaddpd512_mask(a, b, c, 0xff, 4);
#else
    WS_EACH_DOUBLE(i) c[i] = __builtin_fma(a[i], b[i], c[i]);
    return c;
#endif
}

/* These two take numbers too. */
#define ws_choose(mask, a, b) ws_choose_of_vectors((ws_bits)(mask), WS_DOUBLES(a), WS_DOUBLES(b))
#define ws_fused(a, b, c) ws_fused_of_vectors(WS_DOUBLES(a), WS_DOUBLES(b), WS_DOUBLES(c))

#define ws_size_of(x) ((ws_doubles)((ws_bits)(x) & INT64_MAX))
#define ws_flip_doubles(v, sign) ((ws_doubles)((ws_bits)(v) ^ ((ws_bits)(sign) & INT64_MIN)))
#define ws_nearest(x) (((x) + WS_ROUNDER_F64) - WS_ROUNDER_F64)

/* It keeps a NaN. */
WS_INLINE ws_doubles ws_within(ws_doubles x, double low, double high)
{
    return ws_choose(x < low, low, ws_choose(x > high, high, x));
}

/* c[0] + x (c[1] + x (c[2] + ...)), with the later terms as two chains in the square of x. */
WS_INLINE ws_doubles ws_series_of(ws_doubles x, const double *c, int count)
{
    ws_doubles square = x * x, chains[2];
    chains[(count - 1) % 2] = WS_DOUBLES(c[count - 1]);
    chains[count % 2] = WS_DOUBLES(c[count - 2]);
#pragma GCC unroll 16
    for (int i = count - 3; i > 0; i--)
        chains[i % 2] = ws_fused(square, chains[i % 2], c[i]);
    return ws_fused(x, ws_fused(x, chains[0], chains[1]), c[0]);
}

#define WS_SERIES(x, ...) \
    ws_series_of(x, (const double[]){__VA_ARGS__}, sizeof((const double[]){__VA_ARGS__}) / sizeof(double))

/* Exponentials. */

/* For a whole n from -1022 to 1023. */
WS_INLINE ws_doubles ws_power_of_two(ws_doubles n)
{
    return (ws_doubles)((ws_unsigned)(n + (WS_ROUNDER_F64 + 1023)) << 52);
}

/* v 2^n, for a whole n from -2046 to 2046. */
WS_INLINE ws_doubles ws_scale_doubles(ws_doubles v, ws_doubles n)
{
    const ws_unsigned both = (ws_unsigned)(n + (WS_ROUNDER_F64 + 2 * 1023)), half = both >> 1;
    return v * (ws_doubles)(half << 52) * (ws_doubles)((both - half) << 52);
}

WS_INLINE ws_doubles ws_small_expm1_doubles(ws_doubles r)
{
    return ws_fused(r * r,
                    WS_SERIES(r, 0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326084,
                              0.0013888888888883711, 0.0001984126987500228, 2.480158732567746e-05,
                              2.755725517000089e-06, 2.755727347871858e-07, 2.5105312729622103e-08,
                              2.09147553258932e-09),
                    r);
}

/* (1 + rest) 2^n */
typedef struct {
    ws_doubles rest, n;
} ws_double_parts;

/* Of exp(x + small). */
WS_INLINE ws_double_parts ws_split_exp_doubles(ws_doubles x, ws_doubles small)
{
    ws_doubles n = ws_nearest(x * 1.4426950408889634);
    ws_doubles r = ws_fused(n, -WS_LN2_HIGH_F64, x) + ws_fused(n, -WS_LN2_LOW_F64, small);
    return (ws_double_parts){ws_small_expm1_doubles(r), n};
}

WS_INLINE ws_doubles ws_exp_plus(ws_doubles x, ws_doubles small)
{
    ws_double_parts e = ws_split_exp_doubles(ws_within(x, -1418, 710), small);
    return ws_scale_doubles(e.rest + 1, e.n);
}

#define ws_exp_doubles(x) ws_exp_plus(x, (ws_doubles){0})

WS_INLINE ws_doubles ws_exp2_doubles(ws_doubles x)
{
    x = ws_within(x, -2046, 1025);
    ws_doubles n = ws_nearest(x);
    return ws_scale_doubles(ws_small_expm1_doubles((x - n) * 0.6931471805599453) + 1, n);
}

WS_INLINE ws_doubles ws_expm1_doubles(ws_doubles x)
{
    ws_double_parts e = ws_split_exp_doubles(ws_within(x, -40, 710), (ws_doubles){0});
    ws_doubles half = ws_power_of_two(e.n - 1);
    return ws_choose(ws_size_of(x) < 0x1p-54, x, ws_fused(half, e.rest, half - 0.5) * 2);
}

WS_INLINE ws_doubles ws_tanh_doubles(ws_doubles x)
{
    ws_double_parts e = ws_split_exp_doubles(2 * ws_within(ws_size_of(x), 0, 20), (ws_doubles){0});
    ws_doubles power = ws_power_of_two(e.n);
    return ws_flip_doubles(ws_fused(power, e.rest, power - 1) / ws_fused(power, e.rest, power + 1), x);
}

WS_INLINE ws_doubles ws_sigmoid_doubles(ws_doubles x)
{
    ws_doubles small = ws_exp_doubles(-ws_size_of(x));
    return ws_choose(x < 0, small, 1) / (1 + small);
}

/* Beyond 1, the polynomial is (1 - erf) exp(x^2). */
WS_INLINE ws_doubles ws_erf_doubles(ws_doubles x)
{
    ws_doubles size = ws_within(ws_size_of(x), 0, 6), z = size * size;
    ws_doubles near = WS_SERIES(z, 0.12837916709551256, -0.37612638903183543, 0.11283791670945006,
                                -0.02686617064323777, 0.0052239776071164225, -0.0008548325975389692,
                                0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
                                -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10);
    ws_doubles far = WS_SERIES(
        (size - 2.5) / (size + 2.5), 0.2108063640611436, -0.37173673394897294, 0.2517131932174488,
        -0.12503305237891782, 0.03992253907546523, -0.003993701160123029, -0.0026423659518134547,
        0.0008759152875774328, 0.0002283799633257643, -0.00012887483134837842, -3.4175718896856294e-05,
        1.8596747731144528e-05, 7.499735050763299e-06, -2.2328516517555215e-06, -1.587633893127344e-06);
    far = ws_fused(-far, ws_exp_doubles(-z), 1);
    return ws_flip_doubles(ws_choose(size < 1, ws_fused(size, near, size), far), x);
}

/* Logarithms. */

WS_INLINE ws_double_parts ws_split_doubles(ws_doubles x)
{
    const uint64_t root_of_half = 0x3fe6a09e667f3bcd, fraction = ((uint64_t)1 << 52) - 1;
    ws_unsigned bits = (ws_unsigned)ws_choose(x < 0x1p-1022, x * 0x1p52, x) - root_of_half;
    ws_unsigned exponent = ((bits >> 52) ^ 2048) | (ws_unsigned)WS_DOUBLES(0x1p52);
    return (ws_double_parts){(ws_doubles)((bits & fraction) + root_of_half) - 1,
                             (ws_doubles)exponent - ws_choose(x < 0x1p-1022, 0x1p52 + 2100, 0x1p52 + 2048)};
}

/* `result` where x is positive and finite. */
WS_INLINE ws_doubles ws_or_special_log(ws_doubles x, ws_doubles result)
{
    return ws_choose(x > 0, ws_choose(x < WS_INFINITY, result, x), ws_choose(x == 0, -WS_INFINITY, WS_NAN));
}

/* log(1 + f) - f, by the series of 2 atanh(s). */
WS_INLINE ws_doubles ws_log_excess_doubles(ws_doubles f)
{
    ws_doubles s = f / (2 + f), z = s * s;
    return s * ws_fused(z,
                        WS_SERIES(z, 0.666666666666667, 0.3999999999989931, 0.2857142862606338,
                                  0.22222211120449298, 0.1818289017031397, 0.15331686868638428,
                                  0.14616878919029822),
                        -f);
}

WS_INLINE ws_doubles ws_log_doubles_plus(ws_doubles x, ws_doubles small)
{
    ws_double_parts parts = ws_split_doubles(x);
    ws_doubles low = ws_log_excess_doubles(parts.rest) + ws_fused(parts.n, WS_LN2_LOW_F64, small);
    return ws_or_special_log(x, ws_fused(parts.n, WS_LN2_HIGH_F64, parts.rest + low));
}

#define ws_log_doubles(x) ws_log_doubles_plus(x, (ws_doubles){0})

WS_INLINE ws_doubles ws_log1p_doubles(ws_doubles x)
{
    ws_doubles u = 1 + x;
    return ws_choose(u == 1, x, ws_log_doubles_plus(u, (x - (u - 1)) / u));
}

WS_INLINE ws_doubles ws_log_doubles_to_base(ws_doubles x, double of_two, double of_two_low, double of_e)
{
    ws_double_parts parts = ws_split_doubles(x);
    ws_doubles low = ws_fused(ws_log_excess_doubles(parts.rest), of_e, parts.n * of_two_low);
    return ws_or_special_log(x, ws_fused(parts.n, of_two, ws_fused(parts.rest, of_e, low)));
}

#define ws_log2_doubles(x) ws_log_doubles_to_base(x, 1, 0, 1.4426950408889634)
#define ws_log10_doubles(x) \
    ws_log_doubles_to_base(x, 0x1.34413509f8p-2, -8.532344317057107e-14, 0.4342944819032518)

/* Angles. */

/* The first three parts of pi have exact products with a count of half turns. */
WS_INLINE ws_doubles ws_shifted_sin_doubles(ws_doubles x, int quarters)
{
    ws_doubles turns = ws_fused(x, 0.3183098861837907, 0.5 * quarters) + WS_ROUNDER_F64;
    ws_unsigned odd = (ws_unsigned)turns << 63;
    turns = (turns - WS_ROUNDER_F64) - 0.5 * quarters;
    ws_doubles r = ws_fused(turns, -0x1.0b4611a6p-33, ws_fused(turns, -0x1.921fb544p1, x));
    r = ws_fused(turns, -0x1.b839a252049c1p-103, ws_fused(turns, -0x1.3198a2ep-68, r));
    ws_doubles z = r * r;
    ws_doubles p = WS_SERIES(z, -0.16666666666666666, 0.008333333333333316, -0.00019841269841254955,
                             2.755731921915843e-06, -2.5052107616384595e-08, 1.6058977272815506e-10,
                             -7.643969031052769e-13, 2.731428986122616e-15);
    r = ws_choose(r == 0, x, ws_fused(r * z, p, r));
    return ws_choose(ws_size_of(x) < 0x1p20, ws_flip_doubles(r, odd), WS_NAN);
}

#define ws_sin_doubles(x) ws_shifted_sin_doubles(x, 0)
#define ws_cos_doubles(x) ws_shifted_sin_doubles(x, 1)

/* The angle is measured from the nearest multiple of pi/4. */
WS_INLINE ws_doubles ws_atan2_doubles(ws_doubles y, ws_doubles x)
{
    ws_bits steep = (ws_bits)(ws_size_of(y) > ws_size_of(x)), left = (ws_bits)((ws_bits)x < 0);
    ws_doubles less = ws_size_of(ws_choose(steep, x, y)), more = ws_size_of(ws_choose(steep, y, x));
    ws_bits diagonal = (ws_bits)(less * 2.414213562373095 > more);
    ws_doubles t = ws_choose(diagonal, less - more, less) / ws_choose(diagonal, less + more, more), z = t * t;
    ws_doubles p =
        WS_SERIES(z, -0.3333333333333333, 0.19999999999995505, -0.1428571428466294, 0.1111111101496664,
                  -0.09090904566354399, 0.07692182917461161, -0.06664507597561675, 0.05858115476299884,
                  -0.050852748016420944, 0.03922660551087136, -0.01917070039374299);
    ws_doubles angle = ws_fused(t * z, p, t), eighths = ws_choose(diagonal, 1, 0);
    eighths = ws_choose(steep, 2 - eighths, eighths);
    eighths = ws_choose(left, 4 - eighths, eighths);
    angle = ws_fused(eighths, 3.061616997868383e-17, ws_flip_doubles(angle, steep ^ left));
    angle = ws_flip_doubles(ws_fused(eighths, 0.7853981633974483, angle), y);
    return ws_choose((more > 0x1p-1000) & (more < 0x1p1023), angle, WS_NAN);
}

/* These two need what a product loses to rounding, which only a fused multiply-add gives. */

WS_INLINE ws_doubles ws_fmod_doubles(ws_doubles x, ws_doubles y)
{
    ws_doubles size = ws_size_of(y), quotient = ws_size_of(x) / size;
    ws_doubles rest = ws_fused(-ws_nearest(quotient), size, ws_size_of(x));
    rest = ws_flip_doubles(ws_choose(rest < 0, rest + size, rest), x);
    return ws_choose(quotient < (WS_HAS_FMA ? 0x1p51 : 0), rest, WS_NAN);
}

/* The logarithm is kept as the sum of a high and a low part, and so are its two first terms. */
WS_INLINE ws_doubles ws_pow_doubles(ws_doubles x, ws_doubles y)
{
    if (!WS_HAS_FMA) return WS_DOUBLES(WS_NAN);
    ws_doubles size = ws_size_of(x);
    ws_double_parts parts = ws_split_doubles(size);
    ws_doubles f = parts.rest, inverse = 1 / (2 + f), s = f * inverse, z = s * s, cube = z * s;
    ws_doubles s_low = ws_fused(-s, f, ws_fused(-2, s, f)) * inverse;
    ws_doubles cube_low = ws_fused(ws_fused(s, s, -z), s, ws_fused(z, s, -cube));
    ws_doubles term = cube * (2. / 3), low = ws_fused(cube, 2. / 3, -term);
    ws_doubles later =
        WS_SERIES(z, 0.4, 0.2857142857142937, 0.22222222221655138, 0.18181818335562422, 0.1538459494439715,
                  0.13334805679298412, 0.11706209953550312, 0.11723454509771844);
    low += ws_fused(cube_low, 2. / 3, ws_fused(s_low, ws_fused(2 * z, 1 + z, 2), parts.n * WS_LN2_LOW_F64));
    low = ws_fused(cube, ws_fused(z, later, 3.700743415417188e-17), low);
    ws_doubles whole = parts.n * WS_LN2_HIGH_F64, some = whole + 2 * s, most = some + term;
    low += ((whole - some) + 2 * s) + ((some - most) + term);
    ws_doubles high = most + low, exponent = y * high;
    low = ws_fused(y, (most - high) + low, ws_fused(y, high, -exponent));
    ws_doubles result = ws_exp_plus(exponent, ws_within(low, -1e-10, 1e-10)), half = y * 0.5;
    result = ws_choose(y == 2, x * x, ws_choose(size == 0, ws_choose(y > 0, 0, WS_NAN), result));
    result =
        ws_choose(ws_nearest(y) == y, ws_choose(ws_nearest(half) == half, result, ws_flip_doubles(result, x)),
                  ws_choose(x < 0, WS_NAN, result));
    return ws_choose((size < WS_INFINITY) & (ws_size_of(y) < 0x1p51), result, WS_NAN);
}

/* The functions of whole vectors. A partial one leaves unusual arguments to libm. */

#define WS_DEFINE_F64(name, mending) \
    WS_OUTLINE ws_vf64 ws_##name##_f64(ws_vf64 x) \
    { \
        ws_halves_f64 a = {x}, out; \
        out.half[0] = ws_##name##_doubles(a.half[0]); \
        out.half[1] = ws_##name##_doubles(a.half[1]); \
        mending; \
        return out.whole; \
    }
#define WS_DEFINE_TOTAL_F64(name) WS_DEFINE_F64(name, )
#define WS_DEFINE_PARTIAL_F64(name) WS_DEFINE_F64(name, WS_MEND(f64, out.whole, __builtin_##name(x[i])))

#define WS_DEFINE_PARTIAL_PAIR_F64(name) \
    WS_OUTLINE ws_vf64 ws_##name##_f64(ws_vf64 x, ws_vf64 y) \
    { \
        ws_halves_f64 a = {x}, b = {y}, out; \
        out.half[0] = ws_##name##_doubles(a.half[0], b.half[0]); \
        out.half[1] = ws_##name##_doubles(a.half[1], b.half[1]); \
        WS_MEND(f64, out.whole, __builtin_##name(x[i], y[i])); \
        return out.whole; \
    }

WS_DEFINE_TOTAL_F64(exp)
WS_DEFINE_TOTAL_F64(exp2)
WS_DEFINE_TOTAL_F64(expm1)
WS_DEFINE_TOTAL_F64(tanh)
WS_DEFINE_TOTAL_F64(sigmoid)
WS_DEFINE_TOTAL_F64(erf)
WS_DEFINE_TOTAL_F64(log)
WS_DEFINE_TOTAL_F64(log1p)
WS_DEFINE_TOTAL_F64(log2)
WS_DEFINE_TOTAL_F64(log10)
WS_DEFINE_PARTIAL_F64(sin)
WS_DEFINE_PARTIAL_F64(cos)
WS_DEFINE_PARTIAL_PAIR_F64(pow)
WS_DEFINE_PARTIAL_PAIR_F64(fmod)
WS_DEFINE_PARTIAL_PAIR_F64(atan2)

#endif
