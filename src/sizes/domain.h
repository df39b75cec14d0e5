/* Where a fit may predict numbers that nothing checks: between examples that it has been shown.
 *
 *   - Each polynomial stays between values that it has had. A slice that clamps, a division that rounds and
 * an index that falls outside all change monotonically, so if they agree with a polynomial at both ends, they
 *     agree in between.
 *   - So does the difference of any two sizes of one call. And two are equal only if they have been before.
 *   - A slice's bound stays on one side of each size, if both vary. Either could do the clamping, and give
 * the same result for examples that do not surround what lies between them.
 *   - A symbol keeps any remainder that it has always had, such as being even, and two polynomials keep a
 * product.
 *   - Every quotient that a call's result could be gives the predicted size (solve.h).
 *
 * That settles a number that follows from one symbol. With several, the examples must also rule out that it
 * follows the wrong one by chance. Start a domain zeroed. */
#pragma once

#include "sizes/solve.h"

enum { WS_ENOUGH_EXAMPLES = 4 };

/* Bounds on a polynomial, less another or a constant. */
typedef struct {
    int first, second; /* the second may be WS_NONE */
    int64_t constant, low, high;
    bool may_be_zero, is_one_sided;
} ws_range;

/* Of two polynomials. */
typedef struct {
    int first, second;
    uint64_t value;
} ws_product;

typedef struct {
    WS_ARRAY(ws_product) products; /* that have never changed */
    WS_ARRAY(ws_range) ranges;     /* each polynomial's own comes first, in order */
    WS_ARRAY(uint32_t) places;     /* by polynomial, where it first appears */
    ws_solutions quotients;
    int64_t
        steps[WS_MAX_SYMBOLS]; /* each symbol has differed from the sizing's example by multiples of this */
} ws_domain;

/* Makes it empty, for this fit. False if the examples are not enough. */
bool ws_begin_domain(ws_domain *domain, const ws_sizing *sizing, const ws_fitted_rows *examples);
/* `values` are by polynomial. False, with no change, if they belong in another domain. */
bool ws_widen_domain(ws_domain *domain, const ws_sizing *sizing, const int64_t *symbols,
                     const int64_t *values);
bool ws_domain_has(const ws_domain *domain, const ws_sizing *sizing, const int64_t *symbols,
                   const int64_t *values);
/* Whether examples that the fit left out are another case: each differs in a given number that does not vary,
 * or else all lie past one bound, as past a slice's end. */
bool ws_lie_apart_from(const ws_domain *domain, const ws_fitted_rows *others);
void ws_domain_free(ws_domain *domain);
