#include "ir/polynomial.h"

#include <inttypes.h>
#include <string.h>

static int compare_factors(const ws_term *a, const ws_term *b)
{
    return a->degree != b->degree ? a->degree - b->degree : memcmp(a->symbols, b->symbols, a->degree);
}

ws_polynomial ws_constant_polynomial(int64_t value)
{
    return (ws_polynomial){value != 0, {{.coefficient = value}}};
}

ws_polynomial ws_symbol_polynomial(int symbol)
{
    return (ws_polynomial){1, {{1, 1, {(uint8_t)symbol}}}};
}

bool ws_add_monomial(ws_polynomial *sum, const ws_term *term)
{
    ws_term *at = sum->terms, *end = at + sum->count;
    while (at < end && compare_factors(at, term) < 0)
        at++;
    if (at < end && !compare_factors(at, term)) {
        if (__builtin_add_overflow(at->coefficient, term->coefficient, &at->coefficient)) return false;
        if (at->coefficient) return true;
        memmove(at, at + 1, (size_t)(end - at - 1) * sizeof *at);
        sum->count--;
    } else if (term->coefficient) {
        if (sum->count == WS_MAX_TERMS) return false;
        memmove(at + 1, at, (size_t)(end - at) * sizeof *at);
        *at = *term;
        sum->count++;
    }
    return true;
}

bool ws_add_multiple(ws_polynomial *sum, int64_t factor, const ws_polynomial *other)
{
    for (int i = 0; i < other->count; i++) {
        ws_term term = other->terms[i];
        if (__builtin_mul_overflow(term.coefficient, factor, &term.coefficient) ||
            !ws_add_monomial(sum, &term))
            return false;
    }
    return true;
}

static bool multiply_terms(ws_term *product, const ws_term *a, const ws_term *b)
{
    *product = (ws_term){0};
    if (a->degree + b->degree > WS_MAX_DEGREE) return false;
    for (int i = 0, j = 0; i < a->degree || j < b->degree;) {
        bool takes_first = j == b->degree || (i < a->degree && a->symbols[i] < b->symbols[j]);
        product->symbols[product->degree++] = takes_first ? a->symbols[i++] : b->symbols[j++];
    }
    return !__builtin_mul_overflow(a->coefficient, b->coefficient, &product->coefficient);
}

bool ws_multiply_polynomials(ws_polynomial *product, const ws_polynomial *a, const ws_polynomial *b)
{
    ws_polynomial sum = {0};
    for (int i = 0; i < a->count; i++)
        for (int j = 0; j < b->count; j++) {
            ws_term term;
            if (!multiply_terms(&term, &a->terms[i], &b->terms[j]) || !ws_add_monomial(&sum, &term))
                return false;
        }
    *product = sum;
    return true;
}

bool ws_polynomial_equal(const ws_polynomial *a, const ws_polynomial *b)
{
    return a->count == b->count && !memcmp(a->terms, b->terms, (size_t)a->count * sizeof *a->terms);
}

int ws_lone_symbol(const ws_polynomial *polynomial)
{
    const ws_term *term = polynomial->terms;
    return polynomial->count == 1 && term->degree == 1 && term->coefficient == 1 ? term->symbols[0] : -1;
}

bool ws_evaluate(const ws_polynomial *polynomial, const int64_t *symbols, int64_t *value)
{
    bool overflows = false;
    *value = 0;
    for (const ws_term *term = polynomial->terms; term < polynomial->terms + polynomial->count; term++) {
        int64_t product = term->coefficient;
        for (int i = 0; i < term->degree; i++)
            overflows |= __builtin_mul_overflow(product, symbols[term->symbols[i]], &product);
        overflows |= __builtin_add_overflow(*value, product, value);
    }
    return !overflows;
}

void ws_print_polynomial(ws_text *out, const ws_polynomial *polynomial)
{
    if (!polynomial->count) ws_print(out, "0");
    for (int at = polynomial->count - 1; at >= 0; at--) {
        const ws_term *term = &polynomial->terms[at];
        bool is_negative = term->coefficient < 0;
        uint64_t magnitude = is_negative ? -(uint64_t)term->coefficient : (uint64_t)term->coefficient;
        if (at < polynomial->count - 1)
            ws_print(out, is_negative ? " - " : " + ");
        else if (is_negative)
            ws_print(out, "-");
        if (magnitude != 1 || !term->degree)
            ws_print(out, "%" PRIu64 "%s", magnitude, term->degree ? "*" : "");
        for (int i = 0; i < term->degree; i++)
            ws_print(out, "%sn%d", i ? "*" : "", term->symbols[i]);
    }
}
