/* Calls PyTorch for a DELEGATE, from within a running program. */
#pragma once

#include "capture/session/session.h"

typedef struct {
    const ws_fallible_node *delegates;
} ws_delegation;

/* A ws_delegate for the CPU, whose host is a ws_delegation. It takes the GIL, and leaves no exception. */
bool ws_call_delegate(void *host, int64_t slot, const ws_buffer *operands, int operand_count,
                      const ws_buffer *results, int result_count);

/* A list of what backends/running.py calls Memory. */
PyObject *ws_describe_buffers(const ws_buffer *buffers, int count, int device);
