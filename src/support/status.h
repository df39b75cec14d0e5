/* How the core reports failure. It never prints, exits or aborts. */
#pragma once

typedef enum {
    WS_OK,
    WS_NO_MEMORY,
    WS_INVALID,     /* a malformed graph or argument */
    WS_UNSUPPORTED, /* well formed, but the caller must fall back */
    WS_NO_COMPILER, /* no working C compiler was found */
    WS_BUILD_FAILED,
    WS_NODE_FAILED, /* at run time, a check did not hold or a delegated operator raised */
} ws_status;

typedef struct {
    char message[512];
} ws_error;

/* Formats the message into `error`, which may be NULL, and returns `status`. */
ws_status ws_fail(ws_error *error, ws_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
