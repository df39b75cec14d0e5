#include "sizes/fit.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "sizes/example.h"
#include "support/integers.h"

enum { MOST_COLUMNS = 4096, MOST_FACTORS = 96, MOST_PARTS = 3, CONFIRMATIONS = 2 };

/* The values that one number has in the examples, and its polynomial once that is known. */
typedef struct {
    int64_t values[WS_MOST_EXAMPLES];
    ws_polynomial polynomial;
} column;

typedef struct {
    uint32_t column;
    bool is_size;
    double magnitude;
} turn;

typedef struct {
    int count;                /* of examples */
    WS_ARRAY(column) columns; /* in order of appearance */
    WS_ARRAY(turn) turns;
    column factors[MOST_FACTORS]; /* of those that are known, with no common divisor in their coefficients */
    int factor_count;
    uint32_t symbols[WS_MAX_SYMBOLS]; /* their columns */
    int symbol_count;
} fitting;

int ws_count_values(const int64_t *examples, int count, size_t length, size_t at)
{
    int distinct = 0;
    for (int i = 0; i < count; i++) {
        int first = 0;
        while (examples[(size_t)first * length + at] != examples[(size_t)i * length + at])
            first++;
        distinct += first == i;
    }
    return distinct;
}

/* Products */

static bool is_multiple(const fitting *work, const int64_t *values, const column *of, ws_polynomial *found)
{
    int first = 0;
    while (!of->values[first])
        first++;
    int64_t factor = values[first] / of->values[first], product = 0;
    for (int i = 0; i < work->count; i++)
        if (__builtin_mul_overflow(factor, of->values[i], &product) || product != values[i]) return false;
    *found = (ws_polynomial){0};
    return ws_add_multiple(found, factor, &of->polynomial);
}

static bool divide(const fitting *work, const int64_t *values, const column *by, int64_t *quotients)
{
    for (int i = 0; i < work->count; i++) {
        if (!by->values[i] || values[i] % by->values[i]) return false;
        quotients[i] = values[i] / by->values[i];
    }
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as there are parts */
static bool is_product(const fitting *work, const int64_t *values, int parts, int first, ws_polynomial *found)
{
    for (int i = first; i < work->factor_count; i++) {
        const column *factor = &work->factors[i];
        int64_t rest[WS_MOST_EXAMPLES];
        if (parts == 1 ? is_multiple(work, values, factor, found)
                       : divide(work, values, factor, rest) && is_product(work, rest, parts - 1, i, found) &&
                             ws_multiply_polynomials(found, found, &factor->polynomial))
            return true;
    }
    return false;
}

/* Sums */

/* Gauss-Jordan elimination. The result is only a candidate, so rounding does no harm. */
static bool solve(const fitting *work, const int64_t *values, const column *const *parts, int count,
                  int64_t *coefficients)
{
    double rows[WS_MOST_EXAMPLES][MOST_PARTS + 1];
    int pivots[MOST_PARTS];
    for (int i = 0; i < work->count; i++)
        for (int k = 0; k <= count; k++)
            rows[i][k] = (double)(k < count ? parts[k]->values[i] : values[i]);
    unsigned used = 0;
    for (int k = 0; k < count; k++) {
        int best = WS_NONE;
        for (int i = 0; i < work->count; i++)
            if (!(used >> i & 1) && (best == WS_NONE || fabs(rows[i][k]) > fabs(rows[best][k]))) best = i;
        if (best == WS_NONE || fabs(rows[best][k]) < 1e-9) return false;
        used |= 1U << (pivots[k] = best);
        for (int i = 0; i < work->count; i++)
            for (int j = count; i != best && j >= k; j--)
                rows[i][j] -= rows[i][k] / rows[best][k] * rows[best][j];
    }
    for (int k = 0; k < count; k++) {
        double coefficient = rows[pivots[k]][count] / rows[pivots[k]][k];
        if (!(fabs(coefficient) < 0x1p53)) return false;
        coefficients[k] = llround(coefficient);
    }
    return true;
}

static bool is_sum_of(const fitting *work, const int64_t *values, const column *const *parts, int count,
                      ws_polynomial *found)
{
    int64_t coefficients[MOST_PARTS];
    if (!solve(work, values, parts, count, coefficients)) return false;
    for (int i = 0; i < work->count; i++) {
        int64_t rest = values[i], part = 0;
        for (int k = 0; k < count; k++)
            if (__builtin_mul_overflow(coefficients[k], parts[k]->values[i], &part) ||
                __builtin_sub_overflow(rest, part, &rest))
                return false;
        if (rest) return false;
    }
    *found = (ws_polynomial){0};
    for (int k = 0; k < count; k++)
        if (!ws_add_multiple(found, coefficients[k], &parts[k]->polynomial)) return false;
    return true;
}

/* Whether it is a sum of `first` and the constant or a factor, or with three parts of `first` and two. */
static bool is_sum_with(const fitting *work, const int64_t *values, const column *first, int parts,
                        ws_polynomial *found)
{
    column one = {.polynomial = ws_constant_polynomial(1)};
    for (int i = 0; i < work->count; i++)
        one.values[i] = 1;
    for (int i = WS_NONE; i < work->factor_count; i++) {
        const column *chosen[] = {first, i == WS_NONE ? &one : &work->factors[i], NULL};
        if (parts == 2 && is_sum_of(work, values, chosen, 2, found)) return true;
        for (int j = i + 1; parts == 3 && j < work->factor_count; j++) {
            chosen[2] = &work->factors[j];
            bool is_linear = i == WS_NONE || chosen[2]->polynomial.terms[0].degree == 1;
            if (is_linear && is_sum_of(work, values, chosen, 3, found)) return true;
        }
    }
    return false;
}

static bool multiply(const fitting *work, const column *a, const column *b, column *product)
{
    for (int i = 0; i < work->count; i++)
        if (__builtin_mul_overflow(a->values[i], b->values[i], &product->values[i])) return false;
    return ws_multiply_polynomials(&product->polynomial, &a->polynomial, &b->polynomial);
}

static bool is_sum(const fitting *work, const int64_t *values, ws_polynomial *found)
{
    int most_parts = ws_count_values(values, work->count, 1, 0) - CONFIRMATIONS;
    for (int parts = 2; parts <= most_parts && parts <= MOST_PARTS; parts++) {
        for (int i = 0; i < work->factor_count; i++)
            if (is_sum_with(work, values, &work->factors[i], parts, found)) return true;
        for (int i = 0; parts == 2 && i < work->factor_count * work->symbol_count; i++) {
            column product;
            if (multiply(work, &work->factors[i / work->symbol_count],
                         &work->columns.items[work->symbols[i % work->symbol_count]], &product) &&
                is_sum_with(work, values, &product, parts, found))
                return true;
        }
    }
    return false;
}

/* Columns */

static void add_factor(fitting *work, column known)
{
    int64_t divisor = 0;
    for (int i = 0; i < known.polynomial.count; i++)
        divisor = ws_gcd(llabs(known.polynomial.terms[i].coefficient), divisor);
    for (int i = 0; i < known.polynomial.count; i++)
        known.polynomial.terms[i].coefficient /= divisor;
    for (int i = 0; divisor && i < work->count; i++)
        known.values[i] /= divisor;
    for (int i = 0; i < work->factor_count; i++)
        if (ws_polynomial_equal(&work->factors[i].polynomial, &known.polynomial)) return;
    if (work->factor_count < MOST_FACTORS) work->factors[work->factor_count++] = known;
}

static bool explain(fitting *work, const turn *next)
{
    column *one = &work->columns.items[next->column];
    bool is_known = false;
    for (int parts = 1; !is_known && parts <= MOST_PARTS; parts++)
        is_known = is_product(work, one->values, parts, 0, &one->polynomial);
    if (!is_known && !is_sum(work, one->values, &one->polynomial)) {
        if (work->symbol_count == WS_MAX_SYMBOLS) return false;
        one->polynomial = ws_symbol_polynomial(work->symbol_count);
        work->symbols[work->symbol_count++] = next->column;
    } else if (!next->is_size && one->polynomial.count > 1) {
        return true; /* an offset, of which there may be very many */
    }
    add_factor(work, *one);
    return true;
}

static int by_turn(const void *first, const void *second)
{
    const turn *a = first, *b = second;
    if (a->is_size != b->is_size) return b->is_size - a->is_size;
    if (a->magnitude != b->magnitude) return a->magnitude < b->magnitude ? -1 : 1;
    return a->column < b->column ? -1 : 1;
}

static bool add_variable(fitting *work, const column *fresh, size_t at, int role, ws_sizing *sizing)
{
    uint32_t number = 0;
    while (number < work->columns.count &&
           memcmp(work->columns.items[number].values, fresh->values, sizeof fresh->values) != 0)
        number++;
    if (number == work->columns.count) {
        turn next = {number, false, 0};
        for (int i = 0; i < work->count; i++)
            next.magnitude += fabs((double)fresh->values[i]);
        if (number == MOST_COLUMNS || next.magnitude >= 0x1p62 || !WS_PUSH(work->columns, *fresh) ||
            !WS_PUSH(work->turns, next))
            return false;
    }
    work->turns.items[number].is_size |= role & WS_SIZE;
    return WS_PUSH(sizing->variables, (ws_variable){(uint32_t)at, number});
}

/* Numbers the symbols as they appear, which does not depend on the examples' values. */
static bool conclude(const fitting *work, ws_sizing *sizing)
{
    ws_polynomial renamed[WS_MAX_SYMBOLS];
    for (int i = 0; i < work->symbol_count; i++) {
        int number = 0;
        for (int j = 0; j < work->symbol_count; j++)
            number += work->symbols[j] < work->symbols[i];
        renamed[i] = ws_symbol_polynomial(number);
        sizing->example[number] = work->columns.items[work->symbols[i]].values[work->count - 1];
    }
    sizing->symbol_count = work->symbol_count;
    WS_EACH (one, work->columns) {
        ws_polynomial sum = {0};
        for (int i = 0; i < one->polynomial.count; i++) {
            const ws_term *term = &one->polynomial.terms[i];
            ws_polynomial product = ws_constant_polynomial(1);
            for (int k = 0; k < term->degree; k++)
                (void)ws_multiply_polynomials(&product, &product, &renamed[term->symbols[k]]);
            (void)ws_add_multiple(&sum, term->coefficient, &product);
        }
        if (!WS_PUSH(sizing->polynomials, sum)) return false;
    }
    return true;
}

bool ws_fit(const int64_t *examples, int count, size_t length, const uint8_t *roles, ws_sizing *sizing)
{
    sizing->symbol_count = 0;
    sizing->polynomials.count = sizing->variables.count = 0;
    fitting *work = calloc(1, sizeof *work);
    if (!work) return false;
    work->count = count;
    bool fits = true;
    for (size_t at = 0; fits && at < length; at++) {
        bool varies = false;
        for (int i = 1; i < count; i++)
            varies |= examples[(size_t)i * length + at] != examples[at];
        if (!varies) continue;
        column fresh = {.values = {0}};
        for (int i = 0; i < count; i++)
            fresh.values[i] = examples[(size_t)i * length + at];
        fits = add_variable(work, &fresh, at, roles[at], sizing);
    }
    if (fits && work->turns.count) qsort(work->turns.items, work->turns.count, sizeof(turn), by_turn);
    for (size_t i = 0; fits && i < work->turns.count; i++)
        fits = explain(work, &work->turns.items[i]);
    fits = fits && conclude(work, sizing);
    free(work->columns.items);
    free(work->turns.items);
    free(work);
    return fits;
}

static int by_place(const void *at, const void *variable)
{
    size_t wanted = *(const size_t *)at, found = ((const ws_variable *)variable)->at;
    return (wanted > found) - (wanted < found);
}

const ws_polynomial *ws_polynomial_at(const ws_sizing *sizing, size_t at)
{
    const ws_variable *found =
        sizing->variables.count
            ? bsearch(&at, sizing->variables.items, sizing->variables.count, sizeof *found, by_place)
            : NULL;
    return found ? &sizing->polynomials.items[found->polynomial] : NULL;
}

void ws_sizing_free(ws_sizing *sizing)
{
    free(sizing->polynomials.items);
    free(sizing->variables.items);
    *sizing = (ws_sizing){0};
}
