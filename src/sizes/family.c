#include "sizes/family.h"

#include <stdlib.h>
#include <string.h>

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

uint64_t ws_solve_before(ws_family *family, const int64_t *numbers, size_t end)
{
    return ws_solve_symbols(&family->sizing, &family->solutions, numbers, end, family->symbols);
}

static bool instantiate(ws_family *family)
{
    const ws_sizing *sizing = &family->sizing;
    for (size_t i = 0; i < sizing->polynomials.count; i++)
        if (!ws_evaluate(&sizing->polynomials.items[i], family->symbols, &family->values.items[i]))
            return false;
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
        !WS_RESERVE(family->values, family->sizing.polynomials.count))
        return false;
    memcpy(family->model.numbers.items, row(family, family->count - 1), length * sizeof(int64_t));
    for (size_t at = 0; at < length; at++) {
        roles[at] &= (uint8_t)~WS_VARIES;
        if (roles[at] & WS_GIVEN && !WS_PUSH(family->givens, (uint32_t)at)) return false;
    }
    WS_EACH (variable, family->sizing.variables)
        roles[variable->at] |= WS_VARIES;
    ws_fitted_rows rows = {&family->model, row(family, family->count - count), count};
    return family->is_fitted = ws_find_solutions(&family->sizing, &rows, &family->solutions);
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

/* The domain */

static bool predicts(ws_family *family, const int64_t *numbers)
{
    return ws_predict(family, numbers) &&
           !memcmp(numbers, family->model.numbers.items, length_of(family) * sizeof *numbers);
}

static bool widen(ws_family *family)
{
    return ws_widen_domain(&family->domain, &family->sizing, family->symbols, family->values.items);
}

/* Examples from both sides of a threshold have no fit, so the older ones are given up in turn. */
bool ws_fit_domain(ws_family *family)
{
    for (int count = family->count; count >= WS_ENOUGH_EXAMPLES; count--) {
        ws_fitted_rows kept = {&family->model, row(family, family->count - count), count};
        bool holds = fit_latest(family, count) && ws_begin_domain(&family->domain, &family->sizing, &kept);
        for (int i = family->count - count; holds && i < family->count; i++)
            holds = predicts(family, row(family, i)) && widen(family);
        if (holds && ws_lie_apart_from(&family->domain, &(ws_fitted_rows){&family->model, row(family, 0),
                                                                          family->count - count}))
            return true;
    }
    return family->is_fitted = false;
}

bool ws_is_in_domain(const ws_family *family)
{
    return ws_domain_has(&family->domain, &family->sizing, family->symbols, family->values.items);
}

bool ws_confirm(ws_family *family, const ws_example *example)
{
    const int64_t *numbers = example->numbers.items;
    ws_solutions solutions = family->solutions, quotients = family->domain.quotients;
    if (ws_narrow_shifts(&family->solutions, numbers) && ws_narrow_shifts(&quotients, numbers) &&
        predicts(family, numbers) && widen(family)) {
        family->domain.quotients = quotients;
        return true;
    }
    family->solutions = solutions;
    return false;
}

bool ws_look_further(ws_family *family)
{
    bool has_moved = false;
    for (size_t i = 0; i < family->sizing.polynomials.count; i++) {
        int number = ws_lone_symbol(&family->sizing.polynomials.items[i]);
        if (number == WS_NONE) continue;
        int64_t *symbol = &family->symbols[number], step = family->domain.steps[number];
        const ws_range *range = &family->domain.ranges.items[i];
        int64_t distance = *symbol > range->high  ? *symbol / 2
                           : *symbol < range->low ? -(*symbol - 2) / 2
                                                  : 0;
        *symbol += distance / step * step;
        has_moved |= distance / step != 0;
    }
    return has_moved && ws_solve(family, NULL);
}

void ws_family_free(ws_family *family)
{
    ws_example_free(&family->model);
    ws_sizing_free(&family->sizing);
    free(family->examples.items);
    free(family->givens.items);
    free(family->values.items);
    ws_domain_free(&family->domain);
    *family = (ws_family){0};
}
