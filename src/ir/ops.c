#include "ir/ops.h"

#include <string.h>

#define POINTWISE_ROW(id, name, operands, accepts, gives, expression, derivative) \
    {name, WS_KIND_POINTWISE, operands, WS_ACCEPTS_##accepts, WS_GIVES_##gives, expression, derivative},
#define MARKER_ROW(id, name, operands, derivative) \
    {name, WS_KIND_MARKER, operands, WS_ACCEPTS_ANY, WS_GIVES_SAME, NULL, derivative},
#define STRUCTURED_ROW(id, name, operands, derivative) \
    {name, WS_KIND_STRUCTURED, operands, WS_ACCEPTS_ANY, WS_GIVES_SAME, NULL, derivative},
#define DTYPE_ROW(id, name, bytes) {name, bytes},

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
