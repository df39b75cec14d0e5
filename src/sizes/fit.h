/* Guesses how the numbers of some examples follow from a few symbols.
 *
 * A number that varies is a product of up to three earlier ones, or a sum of up to three with integer
 * coefficients, or else a symbol. Sizes are taken first, and the smallest of them first. A sum must hold for
 * two more values than it has coefficients. This is still a guess: family.h says when it may be used. */
#pragma once

#include "ir/sizing.h"

enum { WS_MOST_EXAMPLES = 12 };

/* `examples` has `count` rows of `length` numbers, with these roles. Symbols are numbered as they first
 * appear, and their example is the last row's. False if there are too many, or memory runs out. */
bool ws_fit(const int64_t *examples, int count, size_t length, const uint8_t *roles, ws_sizing *sizing);

/* How many values the number at this place takes. */
int ws_count_values(const int64_t *examples, int count, size_t length, size_t at);

/* The polynomial of the number at this place, or NULL if it does not vary. */
const ws_polynomial *ws_polynomial_at(const ws_sizing *sizing, size_t at);
void ws_sizing_free(ws_sizing *sizing);
