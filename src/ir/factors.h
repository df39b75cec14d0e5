/* Dividing polynomials, and proving their signs. */
#pragma once

#include "ir/polynomial.h"

#define WS_UNBOUNDED INT64_MIN

/* Long division, in which coefficients are divided as C divides. It is exact if b divides a, and otherwise
 * leaves some remainder. b is not zero. */
ws_polynomial ws_divide_polynomials(const ws_polynomial *a, const ws_polynomial *b);

/* The greatest term that divides each of its terms, with a positive coefficient. It is not zero. */
ws_term ws_common_term(const ws_polynomial *polynomial);
/* A common factor of two that are not zero. It is the greatest unless both have several factors that are
 * sums. */
ws_polynomial ws_common_polynomial(const ws_polynomial *a, const ws_polynomial *b);

/* True only if it is never negative while each symbol is at least its entry in `lows`, or WS_UNBOUNDED. */
bool ws_is_never_negative(const ws_polynomial *polynomial, const int64_t *lows);
