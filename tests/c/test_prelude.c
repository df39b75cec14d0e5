/* The prelude is built as generated code is, at each vector width that this processor can run. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/emit.h"
#include "kernels/cpu/tile.h"
#include "runtime/cpu/library.h"
#include "suite.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { SAMPLES = 1 << 16, MAX_ULP = 3 };

typedef void map_function(const void *x, const void *y, void *out, int64_t count);

static long double sigmoid(long double x)
{
    return x < 0 ? expl(x) / (1 + expl(x)) : 1 / (1 + expl(-x));
}

static const struct {
    const char *name;
    long double (*exact)(long double);
} functions[] = {{"exp", expl},     {"exp2", exp2l},  {"expm1", expm1l}, {"log", logl},
                 {"log1p", log1pl}, {"log2", log2l},  {"log10", log10l}, {"sin", sinl},
                 {"cos", cosl},     {"tanh", tanhl},  {"erf", erfl},     {"sigmoid", sigmoid},
                 {"floor", floorl}, {"trunc", truncl}};

static const struct {
    const char *name;
    long double (*exact)(long double, long double);
} binary_functions[] = {{"pow", powl}, {"fmod", fmodl}, {"atan2", atan2l}};

enum { FUNCTIONS = COUNT(functions) + COUNT(binary_functions) };

static ws_code name_of(size_t f, const char *type)
{
    return ws_code_of("%s_%s",
                      f < COUNT(functions) ? functions[f].name : binary_functions[f - COUNT(functions)].name,
                      type);
}

static long double exact(size_t f, double x, double y)
{
    return f < COUNT(functions) ? functions[f].exact(x) : binary_functions[f - COUNT(functions)].exact(x, y);
}

static const float specials[] = {0,
                                 1,
                                 2,
                                 3,
                                 0.5f,
                                 0x1p-149f,
                                 0x1p-127f,
                                 0x1p-126f,
                                 0x1.fffffep127f,
                                 0x1.fffffep-1f,
                                 0x1.000002p0f,
                                 1.57079637f,
                                 3.14159274f,
                                 88.7228317f,
                                 88.7228394f,
                                 103.9f,
                                 0x1p20f,
                                 0x1p24f,
                                 0x1.fffffep23f,
                                 1e30f,
                                 INFINITY,
                                 NAN};

static ws_library *libraries[3];
static size_t library_count;
static float xs[SAMPLES], ys[SAMPLES], results[SAMPLES];

static void emit_map(ws_text *text, const char *name, const char *from, const char *to, bool binary)
{
    ws_open(text, "void %s(const ws_%s *x, const ws_%s *y, ws_%s *out, int64_t n)", name, from, from, to);
    ws_line(text,
            "for (int64_t i = 0; i < n; i += WS_LANES) ws_store_%s(out + i, ws_%s(ws_load_%s(x + i)%s));", to,
            name, from, binary ? ws_code_of(", ws_load_%s(y + i)", from).text : "");
    ws_close(text);
}

static void load_library(const char *header)
{
    static const char *const casts[][2] = {{"f32", "f16"},  {"f16", "f32"}, {"f32", "bf16"},
                                           {"bf16", "f32"}, {"f32", "u8"},  {"i8", "f32"}};
    ws_text body = {0}, text = {0};
    for (int wide = 0; wide < 2; wide++) {
        const char *type = wide ? "f64" : "f32";
        for (size_t f = 0; f < FUNCTIONS; f++)
            emit_map(&body, name_of(f, type).text, type, type, f >= COUNT(functions));
    }
    for (size_t i = 0; i < COUNT(casts); i++)
        emit_map(&body, ws_code_of("%s_from_%s", casts[i][1], casts[i][0]).text, casts[i][0], casts[i][1],
                 false);
    ws_print(&text, "%s", header);
    ws_emit_prelude(&text, WS_NEEDS_NARROW | WS_NEEDS_ELEMENTARY);
    ws_print(&text, "%s", ws_text_string(&body));
    ws_error error = {""};
    if (ws_library_load(ws_text_string(&text), 1, &libraries[library_count], &error) == WS_OK)
        library_count++;
    else
        puts(error.message);
    CU_ASSERT_STRING_EQUAL(error.message, "");
    ws_text_free(&body);
    ws_text_free(&text);
}

static void builds_at_every_width(void)
{
    load_library("");
    load_library("#undef __AVX512F__\n");
    load_library("#undef __AVX512F__\n#undef __AVX2__\n#undef __FMA__\n#undef __FP_FAST_FMAF\n");
}

static void map(size_t library, const char *name, const void *x, const void *y, void *out, int64_t count)
{
    map_function *function = ws_library_symbol(libraries[library], name);
    function(x, y, out, count);
}

static uint32_t draw(void)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 32);
}

static float from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Every pair of special values with both signs, then a mix of all bit patterns and everyday ranges. */
static void fill_samples(void)
{
    static const float ranges[] = {1, 5, 110, 2e6f};
    const size_t signed_count = 2 * COUNT(specials);
    for (size_t i = 0; i < SAMPLES; i++) {
        size_t x = i % signed_count, y = i / signed_count;
        if (y < signed_count) {
            xs[i] = x % 2 ? -specials[x / 2] : specials[x / 2];
            ys[i] = y % 2 ? -specials[y / 2] : specials[y / 2];
            continue;
        }
        xs[i] = i % 5 == 4 ? from_bits(draw()) : ranges[i % 5] * (float)(int32_t)draw() * 0x1p-31f;
        ys[i] = ranges[i % 3] * (float)(int32_t)draw() * 0x1p-31f;
        if (i % 4 == 0) ys[i] = rintf(ys[i]);
    }
}

static bool same(double a, double b)
{
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

static double ulps(double result, long double exact, bool wide)
{
    const double rounded = wide ? (double)exact : (float)exact;
    if (!isfinite(rounded) || !isfinite(result) || exact == 0) return same(result, rounded) ? 0 : INFINITY;
    if (!signbit(result) != !signbit(exact)) return INFINITY;
    const int exponent =
        wide ? (int)ws_max(ilogbl(exact), -1022) - 52 : (int)ws_max(ilogbl(exact), -126) - 23;
    return (double)(fabsl(result - exact) / ldexpl(1, exponent));
}

static void check_accuracy(size_t f, const double *x, const double *y, bool wide)
{
    static double out[SAMPLES];
    static long double wanted[SAMPLES];
    const ws_code name = name_of(f, wide ? "f64" : "f32");
    const double allowed =
        strstr(name.text, "fmod") || strstr(name.text, "floor") || strstr(name.text, "trunc") ? 0 : MAX_ULP;
    for (size_t i = 0; i < SAMPLES; i++)
        wanted[i] = exact(f, x[i], y[i]);
    double worst = 0;
    for (size_t library = 0; library < library_count; library++) {
        if (wide)
            map(library, name.text, x, y, out, SAMPLES);
        else
            map(library, name.text, xs, ys, results, SAMPLES);
        for (size_t i = 0; i < SAMPLES; i++) {
            double error = ulps(wide ? out[i] : results[i], wanted[i], wide);
            if (error > allowed && error > worst)
                printf("%s(%a, %a) is off by %g ulp\n", name.text, x[i], y[i], error);
            worst = fmax(worst, error);
        }
    }
    CU_ASSERT(worst <= allowed);
}

/* Fills a double's further bits, stretches some over its whole range, and puts others near its edges. */
static double widened(float x, size_t i)
{
    static const double edges[] = {
        0x1p-1074, 0x1p-1073, 0x1p-1022, 0x1.fffffffffffffp1023, 709.782712893384,
        745.13,    1023.9999, 0x1p51,    0x1.0000000000001p52,   1.5707963267948966,
        1};
    if (i < 4 * COUNT(specials) * COUNT(specials) || x == rintf(x)) return x;
    const double full = x * (1 + draw() * 0x1p-55);
    switch (draw() % 8) {
    case 0: return ldexp(full, (int)(draw() % 2100) - 1050);
    case 1:
        return copysign(edges[draw() % COUNT(edges)], x) * (1 + ldexp(draw() % 3 - 1., -(int)(draw() % 53)));
    case 2: return rint(full) * 1.5707963267948966;
    case 3: return full * 8;
    default: return full;
    }
}

static void functions_are_within_three_ulp(void)
{
    static double x[SAMPLES], y[SAMPLES];
    fill_samples();
    for (int wide = 0; wide < 2; wide++) {
        for (size_t i = 0; i < SAMPLES; i++) {
            x[i] = wide ? widened(xs[i], i) : xs[i];
            y[i] = wide ? widened(ys[i], i) : ys[i];
        }
        for (size_t f = 0; f < FUNCTIONS; f++)
            check_accuracy(f, x, y, wide);
    }
}

/* The floor of such a logarithm counts digits. */
static void logarithms_are_exact_at_the_powers_of_their_base(void)
{
    enum { POWERS = 64, LEAST = -30 };
    static double x[POWERS], out[POWERS];
    for (int base = 2; base <= 10; base += 8) {
        for (int i = 0; i < POWERS; i++)
            xs[i] = (float)(x[i] = pow(base, LEAST + i));
        for (size_t library = 0; library < library_count; library++) {
            map(library, ws_code_of("log%d_f32", base).text, xs, NULL, results, POWERS);
            map(library, ws_code_of("log%d_f64", base).text, x, NULL, out, POWERS);
            for (int i = 0; i < POWERS; i++)
                CU_ASSERT(out[i] == LEAST + i && results[i] == out[i]);
        }
    }
}

/* The nearest number, ties to even, that has `digits` bits after the point and an exponent within `limit`. */
static double narrowed(double x, int digits, int limit)
{
    if (!isfinite(x) || x == 0) return x;
    double step = ldexp(1, (int)ws_max(ilogb(x), 1 - limit) - digits), nearest = rint(x / step) * step;
    return fabs(nearest) >= ldexp(2, limit) ? copysign(INFINITY, x) : nearest;
}

static void check_half(size_t library, const char *type, int digits, int limit, uint16_t one)
{
    static uint16_t bits[SAMPLES], again[SAMPLES];
    const ws_code widen = ws_code_of("f32_from_%s", type), narrow = ws_code_of("%s_from_f32", type);
    for (size_t i = 0; i < SAMPLES; i++)
        bits[i] = (uint16_t)i;
    map(library, widen.text, bits, NULL, results, SAMPLES);
    CU_ASSERT_EQUAL(results[one], 1);
    map(library, narrow.text, results, NULL, again, SAMPLES);
    bool right = true;
    for (size_t i = 0; i < SAMPLES; i++)
        right &= isnan(results[i]) || again[i] == bits[i];

    fill_samples();
    for (size_t i = SAMPLES / 2; i + 1 < SAMPLES; i++)
        xs[i] = results[i] / 2 + results[i + 1] / 2; /* ties */
    map(library, narrow.text, xs, NULL, bits, SAMPLES);
    map(library, widen.text, bits, NULL, results, SAMPLES);
    for (size_t i = 0; i < SAMPLES; i++)
        right &= same(results[i], narrowed(xs[i], digits, limit));
    CU_ASSERT(right);
}

static void half_floats_round_to_nearest_even(void)
{
    for (size_t library = 0; library < library_count; library++) {
        check_half(library, "f16", 10, 15, 0x3c00);
        check_half(library, "bf16", 7, 127, 0x3f80);
    }
}

static void floats_wrap_into_narrow_integers(void)
{
    const float x[16] = {-1.9f, 255.5f, 300, 127};
    for (size_t library = 0; library < library_count; library++) {
        uint8_t bytes[16];
        map(library, "u8_from_f32", x, NULL, bytes, 16);
        CU_ASSERT(bytes[0] == 255 && bytes[1] == 255 && bytes[2] == 44 && bytes[3] == 127);
        map(library, "f32_from_i8", bytes, NULL, results, 16);
        CU_ASSERT(results[0] == -1 && results[2] == 44);
    }
}

static void unloads(void)
{
    while (library_count > 0)
        ws_library_free(libraries[--library_count]);
}

WS_SUITE("prelude", WS_TEST(builds_at_every_width), WS_TEST(functions_are_within_three_ulp),
         WS_TEST(logarithms_are_exact_at_the_powers_of_their_base),
         WS_TEST(half_floats_round_to_nearest_even), WS_TEST(floats_wrap_into_narrow_integers),
         WS_TEST(unloads))
