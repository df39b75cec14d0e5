#include "ir/ops.h"

#include <string.h>

enum { COMMUTES = 1, ROUNDS = 2 };

/* clang-format off */
#define POINTWISE_ROW(id, name, operands, accepts, gives, traits, cost, needs, expression, derivative) \
    {name, WS_KIND_POINTWISE, operands, derivative, cost, WS_ACCEPTS_##accepts, WS_GIVES_##gives, \
     (traits) & COMMUTES, (traits) & ROUNDS, WS_NEEDS_##needs, expression},
/* clang-format on */
#define MARKER_ROW(id, name, operands, derivative) {name, WS_KIND_MARKER, operands, derivative, .cost = 0},
/* Where one of these is a line of a loop, it is a move, a conversion or an addition. */
#define STRUCTURED_ROW(id, name, operands, derivative) \
    {name, WS_KIND_STRUCTURED, operands, derivative, .cost = 0.5},
#define DTYPE_ROW(id, name, bytes, needs) {name, bytes, WS_NEEDS_##needs},

const ws_op_info ws_ops[WS_OP_COUNT] = {WS_POINTWISE(POINTWISE_ROW) WS_MARKERS(MARKER_ROW)
                                            WS_STRUCTURED(STRUCTURED_ROW)};
const ws_dtype_info ws_dtypes[WS_DTYPE_COUNT] = {WS_DTYPES(DTYPE_ROW)};

static bool is_named(const char *known, const char *name, size_t length)
{
    return strlen(known) == length && !memcmp(known, name, length);
}

ws_op ws_op_named(const char *name, size_t length)
{
    int op = 0;
    while (op < WS_OP_COUNT && !is_named(ws_ops[op].name, name, length))
        op++;
    return (ws_op)op;
}

ws_dtype ws_dtype_named(const char *name, size_t length)
{
    int dtype = 0;
    while (dtype < WS_DTYPE_COUNT && !is_named(ws_dtypes[dtype].name, name, length))
        dtype++;
    return (ws_dtype)dtype;
}

bool ws_is_accepted(ws_accepts accepts, ws_dtype dtype)
{
    if (ws_is_half(dtype)) return false;
    switch (accepts) {
    case WS_ACCEPTS_NUMBER: return dtype != WS_BOOL;
    case WS_ACCEPTS_FLOAT: return ws_is_float(dtype);
    case WS_ACCEPTS_INTEGER: return !ws_is_float(dtype) && dtype != WS_BOOL;
    case WS_ACCEPTS_BITS: return !ws_is_float(dtype);
    default: return true;
    }
}
