/* Which numbers of a graph change with a step's sizes, and how. With it, one graph stands for many. */
#pragma once

#include "ir/polynomial.h"
#include "support/array.h"

/* One of a graph's `numbers`: a size, an offset or stride, a CHECK's bound, or a CONST. A float CONST holds
 * the polynomial's value as a double. */
typedef struct {
    uint32_t at, polynomial;
} ws_variable;

typedef struct ws_sizing {
    int symbol_count;
    int64_t example[WS_MAX_SYMBOLS];     /* the symbols' values in the graph as it stands */
    WS_ARRAY(ws_polynomial) polynomials; /* no two are equal, and none is constant */
    WS_ARRAY(ws_variable) variables;     /* in rising order of `at` */
} ws_sizing;
