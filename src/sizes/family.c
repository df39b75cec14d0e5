#include "sizes/family.h"

#include <stdlib.h>
#include <string.h>

#include "support/integers.h"

static size_t length_of(const ws_family *family)
{
    return family->model.numbers.count;
}

static const int64_t *row(const ws_family *family, int number)
{
    return family->examples.items + (size_t)number * length_of(family);
}

bool ws_add_to_family(ws_family *family, const ws_example *example)
{
    if (!family->count) {
        ws_example_clear(&family->model);
        ws_add_example(&family->model, example);
    }
    size_t length = length_of(family), bytes = length * sizeof(int64_t);
    if (family->model.failed || !length || !WS_RESERVE(family->examples, length)) return false;
    for (int i = 0; i < family->count; i++)
        if (!memcmp(row(family, i), example->numbers.items, bytes)) return false;
    if (family->count == WS_MOST_EXAMPLES)
        memmove(family->examples.items, row(family, 1), (size_t)--family->count * bytes);
    memcpy(family->examples.items + (size_t)family->count * length, example->numbers.items, bytes);
    family->examples.count = (size_t)++family->count * length;
    return true;
}

/* Solving */

/* The one symbol that is not among `known`, if the polynomial is linear in it. Otherwise WS_NONE. */
static int unknown_in(const ws_polynomial *polynomial, uint64_t known)
{
    int unknown = WS_NONE;
    for (const ws_term *term = polynomial->terms; term < polynomial->terms + polynomial->count; term++)
        for (int i = 0; i < term->degree; i++) {
            int symbol = term->symbols[i];
            if (known >> symbol & 1) continue;
            if ((unknown != WS_NONE && unknown != symbol) || (i && term->symbols[i - 1] == symbol))
                return WS_NONE;
            unknown = symbol;
        }
    return unknown;
}

/* Each symbol comes from the earliest number that can give it. */
static bool find_solutions(ws_family *family)
{
    const ws_sizing *sizing = &family->sizing;
    uint64_t known = 0;
    family->solutions.count = 0;
    for (size_t i = 0; i < sizing->variables.count && (int)family->solutions.count < sizing->symbol_count;) {
        ws_variable from = sizing->variables.items[i++];
        int role = family->model.roles.items[from.at];
        int symbol = (role & (WS_GIVEN | WS_DOUBLE)) == WS_GIVEN
                         ? unknown_in(&sizing->polynomials.items[from.polynomial], known)
                         : WS_NONE;
        if (symbol == WS_NONE) continue;
        if (!WS_PUSH(family->solutions, (ws_solution){symbol, from})) return false;
        known |= 1ULL << symbol;
        i = 0;
    }
    return (int)family->solutions.count == sizing->symbol_count;
}

uint64_t ws_solve_before(ws_family *family, const int64_t *numbers, size_t end)
{
    uint64_t known = 0;
    WS_EACH (solution, family->solutions) {
        if (solution->from.at >= end) break;
        const ws_polynomial *polynomial = &family->sizing.polynomials.items[solution->from.polynomial];
        int64_t *symbol = &family->symbols[solution->symbol], base = 0, slope = 0, rest = 0;
        *symbol = 0;
        bool is_solved = ws_evaluate(polynomial, family->symbols, &base);
        *symbol = 1;
        is_solved = is_solved && ws_evaluate(polynomial, family->symbols, &slope) &&
                    !__builtin_sub_overflow(slope, base, &slope) && slope &&
                    !__builtin_sub_overflow(numbers[solution->from.at], base, &rest) && rest != INT64_MIN;
        if (!is_solved) break;
        *symbol = rest / slope;
        known |= 1ULL << solution->symbol;
    }
    return known;
}

static bool instantiate(ws_family *family)
{
    const ws_sizing *sizing = &family->sizing;
    for (size_t i = 0; i < sizing->polynomials.count; i++)
        if (!ws_evaluate(&sizing->polynomials.items[i], family->symbols, &family->values.items[i])) return false;
    WS_EACH (variable, sizing->variables)
        family->model.numbers.items[variable->at] = family->values.items[variable->polynomial];
    return true;
}

bool ws_solve(ws_family *family, const int64_t *numbers)
{
    return family->is_fitted &&
           __builtin_popcountll(ws_solve_before(family, numbers, SIZE_MAX)) == family->sizing.symbol_count &&
           instantiate(family);
}

bool ws_predict(ws_family *family, const int64_t *numbers)
{
    if (!ws_solve(family, numbers)) return false;
    WS_EACH (at, family->givens)
        if (numbers[*at] != family->model.numbers.items[*at]) return false;
    return true;
}

/* Fitting */

static bool fit_latest(ws_family *family, int count)
{
    size_t length = length_of(family);
    uint8_t *roles = family->model.roles.items;
    family->is_fitted = false;
    family->givens.count = family->values.count = 0;
    if (!ws_fit(row(family, family->count - count), count, length, roles, &family->sizing) ||
        !find_solutions(family) || !WS_RESERVE(family->values, family->sizing.polynomials.count))
        return false;
    memcpy(family->model.numbers.items, row(family, family->count - 1), length * sizeof(int64_t));
    for (size_t at = 0; at < length; at++) {
        roles[at] &= (uint8_t)~WS_VARIES;
        if (roles[at] & WS_GIVEN && !WS_PUSH(family->givens, (uint32_t)at)) return false;
    }
    WS_EACH (variable, family->sizing.variables)
        roles[variable->at] |= WS_VARIES;
    return family->is_fitted = true;
}

bool ws_fit_family(ws_family *family)
{
    return family->count > 1 && fit_latest(family, family->count);
}

static double total_of(const ws_family *family, int number)
{
    double total = 0;
    for (size_t at = 0; at < length_of(family); at++)
        total += (double)row(family, number)[at];
    return total;
}

bool ws_copy_family(ws_family *copy, const ws_family *family)
{
    int largest = 0;
    for (int i = 1; i < family->count; i++)
        if (total_of(family, i) > total_of(family, largest)) largest = i;
    ws_example example = family->model;
    for (int i = 1; i <= family->count; i++) {
        example.numbers.items = (int64_t *)row(family, (largest + i) % family->count);
        if (!ws_add_to_family(copy, &example)) return false;
    }
    return ws_fit_family(copy);
}

static int by_place(const void *at, const void *variable)
{
    size_t wanted = *(const size_t *)at, found = ((const ws_variable *)variable)->at;
    return (wanted > found) - (wanted < found);
}

static int polynomial_number(const ws_family *family, size_t at)
{
    if (!(family->model.roles.items[at] & WS_VARIES)) return WS_NONE;
    const ws_variable *found = bsearch(&at, family->sizing.variables.items, family->sizing.variables.count,
                                       sizeof *found, by_place);
    return (int)found->polynomial;
}

const ws_polynomial *ws_polynomial_at(const ws_family *family, size_t at)
{
    int number = polynomial_number(family, at);
    return number == WS_NONE ? NULL : &family->sizing.polynomials.items[number];
}

/* The domain */

static bool add_range(ws_family *family, int first, int second, int64_t constant)
{
    WS_EACH (range, family->ranges)
        if (range->first == first && range->second == second && range->constant == constant) return true;
    return WS_PUSH(family->ranges, (ws_range){first, second, constant, INT64_MAX, INT64_MIN, false});
}

/* For the sizes of one call, which are all those from `first` up to `end`. */
static bool add_differences(ws_family *family, size_t first, size_t end)
{
    const uint8_t *roles = family->model.roles.items;
    for (size_t at = first; at < end; at++) {
        int own = roles[at] & WS_COMPARED ? polynomial_number(family, at) : WS_NONE;
        for (size_t other = first; own != WS_NONE && other < end; other++) {
            int second = roles[other] & WS_COMPARED ? polynomial_number(family, other) : own;
            if (second < own &&
                !add_range(family, own, second, second == WS_NONE ? family->model.numbers.items[other] : 0))
                return false;
        }
    }
    return true;
}

static bool add_ranges(ws_family *family)
{
    const uint8_t *roles = family->model.roles.items;
    family->ranges.count = 0;
    for (size_t i = 0; i < family->sizing.polynomials.count; i++)
        if (!WS_PUSH(family->ranges, (ws_range){(int)i, WS_NONE, 0, INT64_MAX, INT64_MIN, false})) return false;
    for (size_t at = 1, first = 0; at <= length_of(family); at++) {
        if (at < length_of(family) && !(roles[at] & WS_OPENS)) continue;
        if (!add_differences(family, first, at)) return false;
        first = at;
    }
    return true;
}

static int64_t value_of(const ws_family *family, const ws_range *range)
{
    const int64_t *values = family->values.items;
    return (int64_t)((uint64_t)values[range->first] -
                     (uint64_t)(range->second == WS_NONE ? range->constant : values[range->second]));
}

static void widen(ws_family *family)
{
    WS_EACH (range, family->ranges) {
        int64_t value = value_of(family, range);
        range->low = ws_min(range->low, value);
        range->high = ws_max(range->high, value);
        range->may_be_zero |= !value;
    }
    for (int i = 0; i < family->sizing.symbol_count; i++)
        family->steps[i] = ws_gcd(llabs(family->symbols[i] - family->sizing.example[i]), family->steps[i]);
}

static bool predicts(ws_family *family, const int64_t *numbers)
{
    return ws_predict(family, numbers) &&
           !memcmp(numbers, family->model.numbers.items, length_of(family) * sizeof *numbers);
}

static bool has_enough_values(const ws_family *family, int count)
{
    WS_EACH (variable, family->sizing.variables)
        if (ws_count_values(row(family, family->count - count), count, length_of(family), variable->at) <
            WS_ENOUGH_EXAMPLES)
            return false;
    return true;
}

/* Examples from both sides of a threshold have no fit, so the older ones are given up in turn. */
bool ws_fit_domain(ws_family *family)
{
    for (int count = family->count; count >= WS_ENOUGH_EXAMPLES; count--) {
        if (!fit_latest(family, count) || !has_enough_values(family, count) || !add_ranges(family)) continue;
        memset(family->steps, 0, sizeof family->steps);
        bool holds = true;
        for (int i = family->count - count; holds && i < family->count; i++)
            if ((holds = predicts(family, row(family, i)))) widen(family);
        if (holds) return true;
    }
    return family->is_fitted = false;
}

bool ws_is_in_domain(const ws_family *family)
{
    WS_EACH (range, family->ranges) {
        int64_t value = value_of(family, range);
        if (value < range->low || value > range->high || (!value && !range->may_be_zero)) return false;
    }
    for (int i = 0; i < family->sizing.symbol_count; i++)
        if (family->steps[i] > 1 && (family->symbols[i] - family->sizing.example[i]) % family->steps[i])
            return false;
    return true;
}

bool ws_confirm(ws_family *family, const ws_example *example)
{
    if (!predicts(family, example->numbers.items)) return false;
    widen(family);
    return true;
}

bool ws_look_further(ws_family *family)
{
    bool has_moved = false;
    for (size_t i = 0; i < family->sizing.polynomials.count; i++) {
        const ws_polynomial *polynomial = &family->sizing.polynomials.items[i];
        const ws_term *term = polynomial->terms;
        if (polynomial->count != 1 || term->degree != 1 || term->coefficient != 1) continue;
        int64_t *symbol = &family->symbols[term->symbols[0]], step = family->steps[term->symbols[0]];
        const ws_range *range = &family->ranges.items[i];
        int64_t distance = *symbol > range->high  ? *symbol / 2
                           : *symbol < range->low ? -(*symbol - 2) / 2
                                                  : 0;
        *symbol += distance / step * step;
        has_moved |= distance / step != 0;
    }
    return has_moved && instantiate(family);
}

void ws_family_free(ws_family *family)
{
    ws_example_free(&family->model);
    ws_sizing_free(&family->sizing);
    free(family->examples.items);
    free(family->solutions.items);
    free(family->givens.items);
    free(family->values.items);
    free(family->ranges.items);
    *family = (ws_family){0};
}
