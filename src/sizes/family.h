/* A family is the examples of one skeleton, and the polynomials that give their numbers at other sizes.
 *
 * A fit is a guess, so a family is used in one of two ways. Where every number is given, as in a recorded
 * graph, all are compared with the prediction, and a wrong guess only fails to match. Where some are not,
 * the family predicts them only inside its *domain*, between examples that it has been shown:
 *
 *   - Each polynomial stays between values that it has had. A slice that clamps, a division that rounds and an
 *     index that falls outside all change monotonically, so if they agree with a polynomial at both ends, they
 *     agree in between.
 *   - So does the difference of any two sizes of one call. And two are equal only if they have been before.
 *   - A symbol keeps any remainder that it has always had, such as being even.
 *
 * Start one zeroed. */
#pragma once

#include "sizes/example.h"
#include "sizes/fit.h"

enum { WS_ENOUGH_EXAMPLES = 4 };

/* A symbol, and the given number that it is worked out from. */
typedef struct {
    int symbol;
    ws_variable from;
} ws_solution;

/* Bounds on a polynomial, less another or a constant. */
typedef struct {
    int first, second; /* the second may be WS_NONE */
    int64_t constant, low, high;
    bool may_be_zero;
} ws_range;

typedef struct {
    ws_example model; /* its numbers are those of the latest prediction */
    WS_ARRAY(int64_t) examples;
    int count;      /* of those, the latest few */
    bool is_fitted; /* and so has the rest */
    ws_sizing sizing;
    WS_ARRAY(ws_solution) solutions; /* in the order in which they are solved */
    WS_ARRAY(uint32_t) givens;
    WS_ARRAY(int64_t) values; /* by polynomial, at `symbols` */
    int64_t symbols[WS_MAX_SYMBOLS];
    WS_ARRAY(ws_range) ranges;
    int64_t steps[WS_MAX_SYMBOLS]; /* each symbol has differed from the sizing's example by multiples of this */
} ws_family;

/* Keeps an example, which has the family's skeleton unless it is the first. False if it is not new. */
bool ws_add_to_family(ws_family *family, const ws_example *example);
/* Fits the examples, for numbers that are all given. */
bool ws_fit_family(ws_family *family);
/* A fitted copy of such a family, whose sizing stands at its largest example. `copy` starts zeroed. */
bool ws_copy_family(ws_family *copy, const ws_family *family);
/* Fits the latest examples if they are enough to predict numbers that are not given, and sets the domain. */
bool ws_fit_domain(ws_family *family);

/* Works out the symbols that follow from the given numbers before `end`, and says which as a bit each. */
uint64_t ws_solve_before(ws_family *family, const int64_t *numbers, size_t end);
/* Works out all of them, and sets the model's numbers. False if that fails. Only given numbers are read. */
bool ws_solve(ws_family *family, const int64_t *numbers);
/* The same, and false unless all the given numbers are then the model's. */
bool ws_predict(ws_family *family, const int64_t *numbers);
/* Whether the latest prediction is in the domain. */
bool ws_is_in_domain(const ws_family *family);
/* Whether the family predicts this example of its skeleton. If so, its domain takes that in. */
bool ws_confirm(ws_family *family, const ws_example *example);
/* Moves each symbol that is outside the domain further out, and instantiates. False if none is. */
bool ws_look_further(ws_family *family);

/* The polynomial of the number at this place, or NULL if it does not vary. */
const ws_polynomial *ws_polynomial_at(const ws_family *family, size_t at);
void ws_family_free(ws_family *family);
