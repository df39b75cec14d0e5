/* Short pieces of generated code, passed by value. The C and CUDA emitters share them. */
#ifndef WS_KERNELS_CODE_H
#define WS_KERNELS_CODE_H

#include "ir/ops.h"

typedef struct {
    char text[320];
} ws_code;

ws_code ws_code_of(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* A pointwise operator's expression from the table, over operands of this dtype. */
ws_code ws_expression(ws_op op, ws_dtype dtype, const ws_code *operands);

#endif
