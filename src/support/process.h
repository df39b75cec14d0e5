/* Runs another program without a shell, whatever the host has done with its signals and descriptors. */
#pragma once

typedef enum {
    WS_PROCESS_SUCCEEDED,
    WS_PROCESS_FAILED,
    WS_PROCESS_KILLED,
    WS_PROCESS_UNKNOWN, /* it has ended, but the host ignores SIGCHLD or reaped it first */
} ws_process_end;

typedef struct {
    ws_process_end end;
    char output[4096]; /* the start of what it printed */
} ws_process_result;

/* Runs `program` to its end, in the C locale and with `temporary` as its TMPDIR. `arguments` starts with the
 * program's name and ends with NULL. Returns 0, or the error number that kept it from starting. */
int ws_process_run(const char *program, const char *const *arguments, const char *temporary,
                   ws_process_result *result);
