#include "sizes/solve.h"

#include "support/integers.h"

enum { LARGEST_DIVISOR = 1 << 20 };
static const int64_t LARGEST_DIVIDEND = 1LL << 40;

uint64_t ws_symbols_in(const ws_polynomial *polynomial)
{
    uint64_t symbols = 0;
    for (const ws_term *term = polynomial->terms; term < polynomial->terms + polynomial->count; term++)
        for (int i = 0; i < term->degree; i++)
            symbols |= 1ULL << term->symbols[i];
    return symbols;
}

/* The one symbol that is not among `known`, if the polynomial is linear in it. Otherwise WS_NONE. */
static int unknown_in(const ws_polynomial *polynomial, uint64_t known)
{
    uint64_t unknown = ws_symbols_in(polynomial) & ~known;
    if (__builtin_popcountll(unknown) != 1) return WS_NONE;
    for (const ws_term *term = polynomial->terms; term < polynomial->terms + polynomial->count; term++)
        for (int i = 1; i < term->degree; i++)
            if (unknown >> term->symbols[i] & 1 && term->symbols[i - 1] == term->symbols[i]) return WS_NONE;
    return __builtin_ctzll(unknown);
}

/* From the earliest number that gives one. */
static bool find_linear(const ws_sizing *sizing, const uint8_t *roles, uint64_t known, ws_solution *found)
{
    WS_EACH (from, sizing->variables) {
        if ((roles[from->at] & (WS_GIVEN | WS_DOUBLE)) != WS_GIVEN) continue;
        *found = (ws_solution){.symbol = unknown_in(&sizing->polynomials.items[from->polynomial], known),
                               .from = *from};
        if (found->symbol != WS_NONE) return true;
    }
    return false;
}

/* Quotients */

static bool is_small(int64_t number)
{
    return number > -LARGEST_DIVIDEND && number < LARGEST_DIVIDEND;
}

static bool narrow(ws_solution *quotient, const int64_t *numbers)
{
    if (!is_small(numbers[quotient->at]) || !is_small(numbers[quotient->from.at])) return false;
    int64_t shift = numbers[quotient->at] * quotient->divisor - numbers[quotient->from.at];
    quotient->least_shift = ws_max(quotient->least_shift, shift);
    quotient->most_shift = ws_min(quotient->most_shift, shift + quotient->divisor - 1);
    return quotient->least_shift <= quotient->most_shift;
}

bool ws_narrow_shifts(ws_solutions *solutions, const int64_t *numbers)
{
    for (int i = 0; i < solutions->count; i++)
        if (solutions->items[i].divisor && !narrow(&solutions->items[i], numbers)) return false;
    return true;
}

static bool holds_for(ws_solution *quotient, const ws_fitted_rows *examples)
{
    quotient->least_shift = INT64_MIN;
    quotient->most_shift = INT64_MAX;
    for (int i = 0; i < examples->count; i++)
        if (!narrow(quotient, examples->rows + (size_t)i * examples->model->numbers.count)) return false;
    return true;
}

/* Where the numbers of a place's call begin. */
static size_t start_of_call(const uint8_t *roles, size_t at)
{
    while (at && !(roles[at] & WS_OPENS))
        at--;
    return at;
}

/* Appends those that `target` could be, of its call's sizes that have only `known` symbols. */
static bool add_quotients(const ws_sizing *sizing, const ws_fitted_rows *examples, uint64_t known,
                          const ws_variable *target, ws_solutions *found)
{
    const uint8_t *roles = examples->model->roles.items;
    size_t first = start_of_call(roles, target->at);
    for (const ws_variable *from = target; from > sizing->variables.items && (--from)->at > first;) {
        if (!(roles[from->at] & WS_COMPARED) ||
            ws_symbols_in(&sizing->polynomials.items[from->polynomial]) & ~known)
            continue;
        for (size_t at = first; at < target->at; at++) {
            ws_solution tried = {(int)target->polynomial, *from, examples->rows[at], 0, 0, target->at};
            bool is_new = (roles[at] & (WS_DIVISOR | WS_VARIES)) == WS_DIVISOR && tried.divisor > 1 &&
                          tried.divisor <= LARGEST_DIVISOR && holds_for(&tried, examples);
            for (const ws_solution *old = found->items; is_new && old < found->items + found->count; old++)
                is_new = old->symbol != tried.symbol || old->from.polynomial != from->polynomial ||
                         old->divisor != tried.divisor;
            if (is_new && found->count == WS_MAX_SYMBOLS) return false;
            if (is_new) found->items[found->count++] = tried;
        }
    }
    return true;
}

/* Only the call in which a symbol first appears can have made it. */
static bool find_quotient(const ws_sizing *sizing, const ws_fitted_rows *examples, uint64_t known,
                          ws_solution *found)
{
    uint64_t tried = known;
    WS_EACH (target, sizing->variables) {
        int symbol = ws_lone_symbol(&sizing->polynomials.items[target->polynomial]);
        if (symbol == WS_NONE || tried >> symbol & 1 || !(examples->model->roles.items[target->at] & WS_SIZE))
            continue;
        tried |= 1ULL << symbol;
        ws_solutions candidates = {0};
        if (!add_quotients(sizing, examples, known, target, &candidates) || candidates.count != 1) continue;
        *found = candidates.items[0];
        found->symbol = symbol;
        return true;
    }
    return false;
}

static bool has_quotient(const ws_solutions *quotients, const ws_variable *target, uint64_t known,
                         const ws_sizing *sizing)
{
    for (const ws_solution *one = quotients->items; one < quotients->items + quotients->count; one++)
        if (one->symbol == (int)target->polynomial &&
            !(ws_symbols_in(&sizing->polynomials.items[one->from.polynomial]) & ~known))
            return true;
    return false;
}

/* For the variables of one call, in which its own sizes come first. */
static bool explain_call(const ws_sizing *sizing, const ws_fitted_rows *examples, const ws_variable *first,
                         const ws_variable *end, ws_solutions *quotients)
{
    const uint8_t *roles = examples->model->roles.items;
    uint64_t own = 0, explained = 0, made = 0;
    for (const ws_variable *next = first; next < end; next++) {
        const ws_polynomial *polynomial = &sizing->polynomials.items[next->polynomial];
        const ws_variable *same = first;
        while (same->polynomial != next->polynomial || !(same == next || roles[same->at] & WS_SIZE))
            same++;
        if (same != next || !(roles[next->at] & WS_SIZE)) continue;
        if (roles[next->at] & WS_COMPARED) {
            own |= ws_symbols_in(polynomial);
            continue;
        }
        if (!add_quotients(sizing, examples, own, next, quotients)) return false;
        *(has_quotient(quotients, next, own, sizing) ? &explained : &made) |= ws_symbols_in(polynomial);
    }
    return !(made & ~(own | explained));
}

bool ws_find_quotients(const ws_sizing *sizing, const ws_fitted_rows *examples, ws_solutions *quotients)
{
    const ws_example *model = examples->model;
    const ws_variable *next = sizing->variables.items, *last = next + sizing->variables.count;
    quotients->count = 0;
    for (size_t first = 0, end = 1; first < model->roles.count; first = end++) {
        bool is_call = false;
        for (; end < model->roles.count && !(model->roles.items[end] & WS_OPENS); end++)
            is_call |= model->roles.items[end] & WS_COMPARED;
        const ws_variable *own = next;
        while (next < last && next->at < end)
            next++;
        if (is_call && !explain_call(sizing, examples, own, next, quotients)) return false;
    }
    return true;
}

static bool is_quotient(const ws_solution *quotient, int64_t size, int64_t *value)
{
    if (!is_small(size) || size + quotient->least_shift < 0) return false;
    *value = (size + quotient->least_shift) / quotient->divisor;
    return *value == (size + quotient->most_shift) / quotient->divisor;
}

bool ws_do_quotients_hold(const ws_solutions *quotients, const int64_t *values)
{
    int64_t value = 0;
    for (const ws_solution *one = quotients->items; one < quotients->items + quotients->count; one++)
        if (!is_quotient(one, values[one->from.polynomial], &value) || value != values[one->symbol])
            return false;
    return true;
}

bool ws_find_solutions(const ws_sizing *sizing, const ws_fitted_rows *examples, ws_solutions *solutions)
{
    uint64_t known = 0;
    for (solutions->count = 0; solutions->count < sizing->symbol_count; solutions->count++) {
        ws_solution *next = &solutions->items[solutions->count];
        if (!find_linear(sizing, examples->model->roles.items, known, next) &&
            !find_quotient(sizing, examples, known, next))
            return false;
        known |= 1ULL << next->symbol;
    }
    return true;
}

/* Solving */

static bool solve_linear(const ws_polynomial *polynomial, int64_t value, int64_t *symbols, int symbol)
{
    int64_t base = 0, slope = 0;
    symbols[symbol] = 0;
    if (!ws_evaluate(polynomial, symbols, &base)) return false;
    symbols[symbol] = 1;
    if (!ws_evaluate(polynomial, symbols, &slope) || __builtin_sub_overflow(slope, base, &slope) || !slope ||
        __builtin_sub_overflow(value, base, &value) || value == INT64_MIN)
        return false;
    symbols[symbol] = value / slope;
    return true;
}

static bool solve_quotient(const ws_polynomial *polynomial, const ws_solution *quotient, int64_t *symbols)
{
    int64_t size = 0;
    return ws_evaluate(polynomial, symbols, &size) && is_quotient(quotient, size, &symbols[quotient->symbol]);
}

uint64_t ws_solve_symbols(const ws_sizing *sizing, const ws_solutions *solutions, const int64_t *numbers,
                          size_t end, int64_t *symbols)
{
    uint64_t known = 0;
    for (const ws_solution *next = solutions->items; next < solutions->items + solutions->count; next++) {
        const ws_polynomial *polynomial = &sizing->polynomials.items[next->from.polynomial];
        bool is_solved =
            next->divisor
                ? solve_quotient(polynomial, next, symbols)
                : !numbers || (next->from.at < end &&
                               solve_linear(polynomial, numbers[next->from.at], symbols, next->symbol));
        if (!is_solved) break;
        known |= 1ULL << next->symbol;
    }
    return known;
}
