/* A list of numbers, some of which vary, in a form that outlives their algebra and is quick to evaluate. */
#pragma once

#include "ir/algebra.h"

typedef struct {
    ws_arithmetic op;
    int32_t to, a, b; /* places in `values`; a polynomial's `a` is its place in `polynomials` */
} ws_formula_step;

/* Start it zeroed. */
typedef struct {
    WS_ARRAY(int64_t) values; /* the list, with its plain numbers filled in, and then room to work in */
    WS_ARRAY(ws_formula_step) steps;
    WS_ARRAY(ws_polynomial) polynomials;
} ws_formulas;

/* The algebra is open. False if memory runs out. */
bool ws_make_formulas(ws_formulas *formulas, const ws_algebra *algebra, const int64_t *numbers, size_t count);
/* Fills as many `values` as the formulas have. False if one overflows. */
bool ws_evaluate_formulas(const ws_formulas *formulas, const int64_t *symbols, int64_t *values);
void ws_formulas_free(ws_formulas *formulas);
