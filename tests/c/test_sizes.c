#include <string.h>

#include "sizes/family.h"
#include "suite.h"
#include "support/integers.h"

/* Appends the numbers of one call with the sizes n and m. */
typedef void (*describer)(ws_example *example, int64_t n, int64_t m);

static ws_example example_of(describer describe, int64_t n, int64_t m)
{
    ws_example example = {0};
    ws_add_number(&example, 0, WS_OPENS);
    ws_add_size(&example, n, WS_GIVEN | WS_COMPARED);
    ws_add_size(&example, m, WS_GIVEN | WS_COMPARED);
    describe(&example, n, m);
    return example;
}

static int64_t draw(uint32_t *state, int64_t low, int64_t high)
{
    *state = *state * 1664525U + 1013904223U;
    return low + (int64_t)(*state >> 8) % (high - low + 1);
}

/* Shows a family random sizes, as a step would. Any that it predicts must be right. Returns their count. */
static int count_predictions(describer describe, uint32_t seed, int64_t low, int64_t high)
{
    ws_family family = {.count = 0};
    int predicted = 0;
    for (int call = 0; call < 200; call++) {
        int64_t n = draw(&seed, low, high), m = draw(&seed, low, high);
        ws_example example = example_of(describe, n, m);
        if (ws_predict(&family, example.numbers.items) && ws_is_in_domain(&family)) {
            size_t bytes = example.numbers.count * sizeof(int64_t);
            CU_ASSERT_FALSE(memcmp(example.numbers.items, family.model.numbers.items, bytes));
            predicted++;
        } else if (family.is_fitted) {
            (void)ws_confirm(&family, &example);
        } else if (ws_add_to_family(&family, &example)) {
            (void)ws_fit_domain(&family);
        }
        ws_example_free(&example);
    }
    ws_family_free(&family);
    return predicted;
}

static void add_all(ws_example *example, const int64_t *numbers, int count)
{
    for (int i = 0; i < count; i++)
        ws_add_size(example, numbers[i], 0);
}

static void products_and_sums(ws_example *example, int64_t n, int64_t m)
{
    add_all(example, (int64_t[]){n - 1, 64 * n, 4 * n * m, n * n * m, n + m, 96 * (n - 1) * m, 7}, 7);
}

static void strided(ws_example *example, int64_t n, int64_t m)
{
    ws_add_size(example, 5, WS_GIVEN | WS_COMPARED | WS_DIVISOR);
    ws_add_size(example, 3, WS_GIVEN | WS_COMPARED | WS_DIVISOR);
    add_all(example, (int64_t[]){(n - 5) / 3 + 1, ((n - 5) / 3 + 1) * m}, 2);
}

static void polynomials_and_quotients_are_predicted(void)
{
    for (uint32_t seed = 0; seed < 20; seed++) {
        CU_ASSERT(count_predictions(products_and_sums, seed, 10, 500) > 140);
        CU_ASSERT(count_predictions(strided, seed, 20, 500) > 40);
    }
}

static void clamped(ws_example *example, int64_t n, int64_t m)
{
    add_all(example, (int64_t[]){ws_min(n, 36), ws_min(m, 99)}, 2);
}

static void shorter(ws_example *example, int64_t n, int64_t m)
{
    add_all(example, (int64_t[]){ws_min(n, m + 9)}, 1);
}

static void scaled(ws_example *example, int64_t n, int64_t m)
{
    add_all(example, (int64_t[]){n * 7 / 10, m / 32 + 2}, 2);
}

/* The first call halves n. The second takes m, which has so far been that half. */
static ws_example halved(int64_t n, int64_t m)
{
    ws_example example = {0};
    ws_add_size(&example, n, WS_GIVEN);
    ws_add_size(&example, m, WS_GIVEN);
    ws_add_number(&example, 0, WS_OPENS);
    ws_add_size(&example, n, WS_COMPARED);
    ws_add_size(&example, 2, WS_COMPARED | WS_DIVISOR);
    ws_add_size(&example, n / 2, 0);
    ws_add_number(&example, 0, WS_OPENS);
    ws_add_size(&example, m, WS_COMPARED);
    return example;
}

static bool is_served(ws_family *family, int64_t n, int64_t m)
{
    ws_example example = halved(n, m);
    bool serves = ws_predict(family, example.numbers.items) && ws_is_in_domain(family);
    ws_example_free(&example);
    return serves;
}

static void a_size_follows_from_its_own_call_and_not_from_an_equal_one(void)
{
    ws_family family = {.count = 0};
    for (int64_t n = 20; n < 100; n += n / 4) {
        ws_example example = halved(n, n / 2);
        CU_ASSERT(ws_add_to_family(&family, &example));
        ws_example_free(&example);
    }
    CU_ASSERT(ws_fit_domain(&family));
    CU_ASSERT(is_served(&family, 51, 25));
    CU_ASSERT_FALSE(is_served(&family, 51, 26));
    ws_family_free(&family);
}

static void other_functions_are_never_predicted_wrongly(void)
{
    const describer functions[] = {clamped, shorter, scaled, strided};
    int predicted = 0;
    for (uint32_t seed = 0; seed < 200; seed++)
        predicted += count_predictions(functions[seed % 4], seed, 14, 20 + seed % 31);
    CU_ASSERT(predicted > 5000);
}

WS_SUITE("sizes", WS_TEST(polynomials_and_quotients_are_predicted),
         WS_TEST(a_size_follows_from_its_own_call_and_not_from_an_equal_one),
         WS_TEST(other_functions_are_never_predicted_wrongly))
