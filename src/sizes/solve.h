/* Works out a fit's symbols from the numbers that are given. */
#pragma once

#include "ir/sizing.h"
#include "sizes/example.h"

/* A symbol follows from a given number whose polynomial is linear in it. Or, like the length of a strided
 * convolution, it is a quotient: one of a call's sizes plus a shift, divided by one of that call's integers
 * and rounded down. The examples narrow the shift, and a quotient is known only where the doubt makes no
 * difference. */
typedef struct {
    int symbol;
    ws_variable from;
    int64_t divisor, least_shift, most_shift; /* of a quotient; the divisor is otherwise 0 */
    uint32_t at;                              /* where a quotient itself is */
} ws_solution;

typedef struct {
    int count;
    ws_solution items[WS_MAX_SYMBOLS]; /* in the order in which they are solved */
} ws_solutions;

/* The fit's examples, which have the model's roles and length. */
typedef struct {
    const ws_example *model;
    const int64_t *rows;
    int count;
} ws_fitted_rows;

/* False if some symbol has none. */
bool ws_find_solutions(const ws_sizing *sizing, const ws_fitted_rows *examples, ws_solutions *solutions);
/* Sets the symbols that follow from the given numbers before `end`, and says which as a bit each. With NULL
 * for the numbers it sets only quotients, from the other symbols. */
uint64_t ws_solve_symbols(const ws_sizing *sizing, const ws_solutions *solutions, const int64_t *numbers,
                          size_t end, int64_t *symbols);
/* A size that a call makes must follow from that call's own sizes, though it may have always equalled
 * another. So this lists each quotient that one could be, with its polynomial's number for a symbol. All must
 * hold. False if there are too many, or a size has some other origin. */
bool ws_find_quotients(const ws_sizing *sizing, const ws_fitted_rows *examples, ws_solutions *quotients);
/* `values` are by polynomial. */
bool ws_do_quotients_hold(const ws_solutions *quotients, const int64_t *values);
/* Narrows each quotient's shift by one more example. False if one cannot have it. */
bool ws_narrow_shifts(ws_solutions *solutions, const int64_t *numbers);
/* The symbols that a polynomial has, as a bit each. */
uint64_t ws_symbols_in(const ws_polynomial *polynomial);
