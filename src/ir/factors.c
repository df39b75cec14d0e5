#include "ir/factors.h"

#include <stdlib.h>
#include <string.h>

#include "support/integers.h"

enum { MOST_STEPS = 4 * WS_MAX_TERMS, MOST_SHIFTED_TERMS = 256 };

static ws_polynomial of_term(ws_term term)
{
    return (ws_polynomial){1, {term}};
}

/* Deals a's symbols out to those that b has too, and the others. Both get a coefficient of 1. */
static void split_symbols(const ws_term *a, const ws_term *b, ws_term *shared, ws_term *others)
{
    *shared = *others = (ws_term){.coefficient = 1};
    for (int i = 0, j = 0; i < a->degree; i++) {
        while (j < b->degree && b->symbols[j] < a->symbols[i])
            j++;
        bool in_both = j < b->degree && b->symbols[j] == a->symbols[i];
        ws_term *into = in_both ? shared : others;
        into->symbols[into->degree++] = a->symbols[i];
        j += in_both;
    }
}

/* The highest term of `rest` that `leader` goes into, divided by it. Its coefficient is 0 if there is none.
 */
static ws_term next_quotient(const ws_polynomial *rest, const ws_term *leader)
{
    for (int at = rest->count - 1; at >= 0; at--) {
        ws_term shared, quotient;
        split_symbols(&rest->terms[at], leader, &shared, &quotient);
        quotient.coefficient = rest->terms[at].coefficient / leader->coefficient;
        if (shared.degree == leader->degree && quotient.coefficient) return quotient;
    }
    return (ws_term){0};
}

static ws_polynomial divide(const ws_polynomial *a, const ws_polynomial *b, bool *is_exact)
{
    ws_polynomial quotient = {0}, rest = *a;
    *is_exact = false;
    for (int step = 0; step < MOST_STEPS; step++) {
        ws_polynomial part = of_term(next_quotient(&rest, &b->terms[b->count - 1])), product;
        if (!part.terms[0].coefficient) break;
        if (!ws_add_multiple(&quotient, 1, &part) || !ws_multiply_polynomials(&product, &part, b) ||
            !ws_add_multiple(&rest, -1, &product))
            return (ws_polynomial){0};
    }
    *is_exact = !rest.count;
    return quotient;
}

ws_polynomial ws_divide_polynomials(const ws_polynomial *a, const ws_polynomial *b)
{
    return divide(a, b, &(bool){false});
}

static ws_term common_to(const ws_term *a, const ws_term *b)
{
    ws_term shared, others;
    split_symbols(a, b, &shared, &others);
    shared.coefficient = ws_gcd(llabs(a->coefficient), llabs(b->coefficient));
    return shared;
}

ws_term ws_common_term(const ws_polynomial *polynomial)
{
    ws_term common = polynomial->terms[0];
    for (int i = 0; i < polynomial->count; i++)
        common = common_to(&common, &polynomial->terms[i]);
    return common;
}

ws_polynomial ws_common_polynomial(const ws_polynomial *a, const ws_polynomial *b)
{
    const ws_polynomial terms[] = {of_term(ws_common_term(a)), of_term(ws_common_term(b))};
    const ws_polynomial sums[] = {ws_divide_polynomials(a, &terms[0]), ws_divide_polynomials(b, &terms[1])};
    const ws_polynomial common = of_term(common_to(terms[0].terms, terms[1].terms));
    for (int i = 0; i < 2; i++) {
        bool divides = false;
        ws_polynomial product;
        if (sums[i].count > 1 && sums[!i].count > 1) divide(&sums[!i], &sums[i], &divides);
        if (divides && ws_multiply_polynomials(&product, &common, &sums[i])) return product;
    }
    return common;
}

/* A polynomial with room for many terms, in any order. */
typedef struct {
    int count;
    ws_term terms[MOST_SHIFTED_TERMS];
} long_sum;

static bool add_to(long_sum *sum, const ws_term *term)
{
    for (ws_term *own = sum->terms; own < sum->terms + sum->count; own++)
        if (own->degree == term->degree && !memcmp(own->symbols, term->symbols, term->degree))
            return !__builtin_add_overflow(own->coefficient, term->coefficient, &own->coefficient);
    if (sum->count == MOST_SHIFTED_TERMS) return false;
    sum->terms[sum->count++] = *term;
    return true;
}

/* With each symbol written as its lower bound plus something that is not negative, no coefficient may be
 * negative. A term multiplies out into one for each choice of the factors that give their bounds. */
bool ws_is_never_negative(const ws_polynomial *polynomial, const int64_t *lows)
{
    long_sum shifted;
    shifted.count = 0;
    for (const ws_term *term = polynomial->terms; term < polynomial->terms + polynomial->count; term++) {
        for (unsigned bounds = 0; bounds < 1U << term->degree; bounds++) {
            ws_term part = {.coefficient = term->coefficient};
            for (int i = 0; i < term->degree; i++) {
                int64_t low = lows[term->symbols[i]];
                if (low == WS_UNBOUNDED) return false;
                if (!(bounds >> i & 1))
                    part.symbols[part.degree++] = term->symbols[i];
                else if (__builtin_mul_overflow(part.coefficient, low, &part.coefficient))
                    return false;
            }
            if (!add_to(&shifted, &part)) return false;
        }
    }
    for (int i = 0; i < shifted.count; i++)
        if (shifted.terms[i].coefficient < 0) return false;
    return true;
}
