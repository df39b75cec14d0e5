/* Turns C source into loaded code, through the on-disk cache and the system compiler. Thread-safe. */
#pragma once

#include "support/status.h"

typedef struct ws_library ws_library;

/* Fails with WS_NO_COMPILER, WS_BUILD_FAILED (the message holds the compiler's words) or WS_NO_MEMORY.
 * `pieces` is 1 unless the source can be compiled in parts, as compiler.h says. */
ws_status ws_library_load(const char *source, int pieces, ws_library **library, ws_error *error);
void *ws_library_symbol(const ws_library *library, const char *name);
void ws_library_free(ws_library *library);
