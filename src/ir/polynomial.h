/* Polynomials with integer coefficients. Their symbols stand for sizes that change from call to call. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "support/text.h"

enum { WS_MAX_SYMBOLS = 64, WS_MAX_DEGREE = 7, WS_MAX_TERMS = 12 };

typedef struct {
    int64_t coefficient;
    uint8_t degree, symbols[WS_MAX_DEGREE]; /* its factors in rising order, then zeros */
} ws_term;

/* Its terms are in a fixed order, lowest degree first, and none is zero. So a zeroed one is 0. */
typedef struct {
    int count;
    ws_term terms[WS_MAX_TERMS];
} ws_polynomial;

ws_polynomial ws_constant_polynomial(int64_t value);
ws_polynomial ws_symbol_polynomial(int symbol);
/* These are false, with `sum` or `product` spoilt, if a coefficient overflows or a limit above is passed. */
bool ws_add_monomial(ws_polynomial *sum, const ws_term *term);
bool ws_add_multiple(ws_polynomial *sum, int64_t factor, const ws_polynomial *other);
bool ws_multiply_polynomials(ws_polynomial *product, const ws_polynomial *a, const ws_polynomial *b);
bool ws_polynomial_equal(const ws_polynomial *a, const ws_polynomial *b);
/* The symbol that the polynomial is, or -1 if it is anything more. */
int ws_lone_symbol(const ws_polynomial *polynomial);
/* False if the value overflows. */
bool ws_evaluate(const ws_polynomial *polynomial, const int64_t *symbols, int64_t *value);
/* As in `64*n0*n1 - 1`. */
void ws_print_polynomial(ws_text *out, const ws_polynomial *polynomial);
