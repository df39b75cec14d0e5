/* Arithmetic on sizes, strides and offsets, some of which may vary from run to run.
 *
 * While a thread has an algebra open (ir/algebra.h), a number that varies is a HANDLE: a huge int64_t that
 * stands for a polynomial in the symbols, or for a formula over such. Equal polynomials have equal handles,
 * so copying, `==`, and comparing with 0 or 1 work as ever: a size that varies is "more than 1", and is
 * treated in a way that is right for 1 too. A handle has the sign of its value, and `-` and llabs work on it.
 * All else goes through these functions, which do plain arithmetic on plain numbers.
 *
 * What decides a result must be proved, or assumed under a guard. Only speed may depend on ws_typical. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "support/integers.h"
#include "support/text.h"

#define WS_LEAST_HANDLE ((int64_t)1 << 61)

/* For the inline functions below. */
typedef enum {
    WS_PLUS,
    WS_TIMES,
    WS_LARGER,
    WS_SMALLER,
    WS_WHOLE_PARTS,
    WS_STAND_IN,
    WS_POLYNOMIAL,
    WS_QUOTIENT,
    WS_COMMON_FACTOR,
    WS_SURELY_BELOW,
} ws_arithmetic;

bool ws_is_handle(int64_t number);
int64_t ws_calculate(ws_arithmetic op, int64_t a, int64_t b);
int64_t ws_typical_of_handle(int64_t handle);
int64_t ws_example_of_handle(int64_t handle);

static inline bool ws_varies(int64_t number)
{
    return __builtin_expect(number >= WS_LEAST_HANDLE || number <= -WS_LEAST_HANDLE, 0) &&
           ws_is_handle(number);
}

static inline bool ws_either_varies(int64_t a, int64_t b)
{
    return ws_varies(a) || ws_varies(b);
}

/* Its value when each symbol is near its example, on a coarse grid. For a handle that is never -1, 0 or 1. */
static inline int64_t ws_typical(int64_t number)
{
    return ws_varies(number) ? ws_typical_of_handle(number) : number;
}

/* Its value at the example itself. No generated code should depend on that. */
static inline int64_t ws_at_example(int64_t number)
{
    return ws_varies(number) ? ws_example_of_handle(number) : number;
}

/* Polynomials. */

static inline int64_t ws_plus(int64_t a, int64_t b)
{
    return ws_either_varies(a, b) ? ws_calculate(WS_PLUS, a, b) : a + b;
}

static inline int64_t ws_minus(int64_t a, int64_t b)
{
    return ws_plus(a, -b);
}

static inline int64_t ws_times(int64_t a, int64_t b)
{
    return ws_either_varies(a, b) ? ws_calculate(WS_TIMES, a, b) : a * b;
}

/* From the first to the last of `size` elements that lie `stride` apart. */
static inline int64_t ws_extent(int64_t size, int64_t stride)
{
    return ws_times(ws_minus(size, 1), stride);
}

/* a == b * ws_quotient(a, b) + ws_remainder(a, b), as with `/` and `%`, for a positive b. But a remainder
 * that varies may have any size: n is 0 eights, and n over. */
static inline int64_t ws_quotient(int64_t a, int64_t b)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): no caller's divisor is zero */
    return ws_either_varies(a, b) ? ws_calculate(WS_QUOTIENT, a, b) : a / b;
}

static inline int64_t ws_remainder(int64_t a, int64_t b)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero) */
    return ws_either_varies(a, b) ? ws_minus(a, ws_times(b, ws_quotient(a, b))) : a % b;
}

/* A large factor of both sizes: for plain numbers, the greatest. */
static inline int64_t ws_common_factor(int64_t a, int64_t b)
{
    return ws_either_varies(a, b) ? ws_calculate(WS_COMMON_FACTOR, a, b) : ws_gcd(a, b);
}

/* Whether a < b at all sizes. False says nothing about a >= b. */
static inline bool ws_is_surely_below(int64_t a, int64_t b)
{
    return ws_either_varies(a, b) ? ws_calculate(WS_SURELY_BELOW, a, b) : a < b;
}

/* Whether it is a multiple of a plain `factor` at all sizes. It may be a formula. */
static inline bool ws_is_multiple(int64_t number, int64_t factor)
{
    return ws_common_factor(number, factor) == factor;
}

/* Guards. */

/* Whether number <= limit at the example. If so, the program will fit only sizes at which that holds. */
bool ws_assume_at_most(int64_t number, int64_t limit);
/* Returns the number, whose sign may be relied on from now on. */
int64_t ws_assume_sign(int64_t number);

/* Formulas. A run evaluates them, but next to nothing can be proved of
 * them, so they are for what is settled last: tiles, blocks and addresses. Sums and products take them too.
 */

static inline int64_t ws_larger(int64_t a, int64_t b)
{
    return ws_either_varies(a, b) ? ws_calculate(WS_LARGER, a, b) : ws_max(a, b);
}

static inline int64_t ws_smaller(int64_t a, int64_t b)
{
    return ws_either_varies(a, b) ? ws_calculate(WS_SMALLER, a, b) : ws_min(a, b);
}

/* a / b, rounded down, for an a that is not negative. */
static inline int64_t ws_whole_parts(int64_t a, int64_t b)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero) */
    return ws_either_varies(a, b) ? ws_calculate(WS_WHOLE_PARTS, a, b) : a / b;
}

/* a / b, rounded up. */
static inline int64_t ws_parts(int64_t a, int64_t b)
{
    return ws_whole_parts(ws_plus(a, ws_minus(b, 1)), b);
}

static inline int64_t ws_padded(int64_t total, int64_t multiple)
{
    return ws_times(ws_parts(total, multiple), multiple);
}

/* A handle with the value of `number`, of which nothing is known. So code that was made for it serves any
 * other value too, and ws_replace gives what a formula over it would be with that. */
int64_t ws_stand_in(int64_t number);
int64_t ws_replace(int64_t formula, int64_t stand_in, int64_t value);
/* If `other` varies, a stand-in for the number that has the typical value of `other`. Else the number. */
int64_t ws_like(int64_t number, int64_t other);

/* As in `64*n0 - 64`. A formula is `?`. */
void ws_print_number(ws_text *out, int64_t number);
