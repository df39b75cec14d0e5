/* A family is the examples of one skeleton, and the polynomials that give their numbers at other sizes.
 *
 * A fit is a guess, so a family is used in one of two ways. Where every number is given, as in a recorded
 * graph, all are compared with the prediction, and a wrong guess only fails to match. Where some are not, it
 * predicts them only inside its domain (domain.h).
 *
 * Start one zeroed. */
#pragma once

#include "sizes/domain.h"
#include "sizes/fit.h"

typedef struct {
    ws_example model; /* its numbers are those of the latest prediction */
    WS_ARRAY(int64_t) examples;
    int count;      /* of those, the latest few */
    bool is_fitted; /* and so has the rest */
    ws_sizing sizing;
    ws_solutions solutions;
    WS_ARRAY(uint32_t) givens;
    WS_ARRAY(int64_t) values; /* by polynomial, at `symbols` */
    int64_t symbols[WS_MAX_SYMBOLS];
    ws_domain domain;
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

void ws_family_free(ws_family *family);
