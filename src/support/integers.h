/* Arithmetic on sizes. */
#pragma once

#include <stdint.h>

static inline int64_t ws_min(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t ws_max(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline int64_t ws_ceil_div(int64_t a, int64_t b)
{
    return (a + b - 1) / b; /* NOLINT(clang-analyzer-core.DivideZero): no caller's divisor is zero */
}

static inline int64_t ws_round_up(int64_t total, int64_t multiple)
{
    return ws_ceil_div(total, multiple) * multiple;
}

static inline int64_t ws_gcd(int64_t a, int64_t b)
{
    while (b) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}
