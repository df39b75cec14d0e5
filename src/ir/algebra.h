/* What the handles of ir/numbers.h stand for, while one graph is compiled. An algebra is open on one thread,
 * so that the passes need not hand it to every sum and product. No handle means anything once it is closed.
 */
#pragma once

#include "ir/numbers.h"
#include "ir/sizing.h"
#include "support/status.h"
#include "support/table.h"

enum { WS_GRID = 4, WS_REMEMBERED_RESULTS = 1024 };

typedef struct {
    ws_arithmetic op;    /* up to WS_POLYNOMIAL */
    int64_t operands[2]; /* earlier numbers; or the polynomial's place in `polynomials` */
    int64_t example, typical;
    int64_t factor; /* a plain number that always divides it */
    bool is_guarded;
} ws_definition;

typedef struct {
    const ws_sizing *sizing;
    int64_t typicals[WS_MAX_SYMBOLS];
    int64_t lows[WS_MAX_SYMBOLS]; /* guarded lower bounds, or WS_UNBOUNDED */
    uint64_t lengths;             /* a bit for each symbol on which some size depends */
    WS_ARRAY(ws_definition) definitions;
    WS_ARRAY(ws_polynomial) polynomials;
    WS_ARRAY(int64_t) guards; /* numbers that must not be negative */
    ws_table table;
    struct ws_result {
        int64_t op, a, b, result;
    } remembered[WS_REMEMBERED_RESULTS];
    bool failed;     /* memory ran out */
    bool overflowed; /* a polynomial passed the limits of polynomial.h */
} ws_algebra;

/* NULL if memory runs out. The sizing must outlive it, and the thread must have no other open. The symbols'
 * typical values are the powers of WS_GRID nearest to `near`. */
ws_algebra *ws_open_algebra(const ws_sizing *sizing, const int64_t *near);
void ws_close_algebra(ws_algebra *algebra); /* which may be NULL */

/* Whether all arithmetic in the thread's algebra has succeeded, if it has one open. */
ws_status ws_algebra_status(ws_error *error);

/* Each is for the thread's open algebra. */

int64_t ws_number_for(const ws_polynomial *polynomial);
/* Guards that a polynomial is at least `low`, as it is at the example, and lets proofs draw on that. */
void ws_assume_at_least(int64_t number, int64_t low);
/* Notes that a polynomial is a size, and assumes that it is at least 1. */
void ws_assume_size(int64_t number);

/* Whether it has the form of a handle, so that it cannot be used as a plain number. */
bool ws_looks_like_handle(int64_t number);
/* The place of a handle's definition. A negative handle stands for the negative of that. */
size_t ws_definition_of(int64_t handle);
/* One of the operations up to WS_STAND_IN, on plain numbers. False if it overflows or divides by zero. */
static inline bool ws_apply_arithmetic(ws_arithmetic op, int64_t a, int64_t b, int64_t *result)
{
    switch (op) {
    case WS_PLUS: return !__builtin_add_overflow(a, b, result);
    case WS_TIMES: return !__builtin_mul_overflow(a, b, result);
    case WS_LARGER: *result = ws_max(a, b); return true;
    case WS_SMALLER: *result = ws_min(a, b); return true;
    case WS_WHOLE_PARTS: *result = b > 0 ? a / b : 0; return b > 0;
    default: *result = a; return true;
    }
}
