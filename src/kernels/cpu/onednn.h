/* oneDNN 3, opened at run time and never linked, so that one build works with it and without it.
 * It is opened at most once and stays for the life of the process. Thread-safe. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "support/status.h"

/* The entry points, which generated code receives by pointer. `sgemm` is dnnl_sgemm (row-major, zero on
 * success), kept to the calling thread. */
#define WS_ONEDNN_TABLE \
    struct ws_onednn { \
        int (*sgemm)(char transpose_a, char transpose_b, int64_t m, int64_t n, int64_t k, float alpha, \
                     const float *a, int64_t lda, const float *b, int64_t ldb, float beta, float *c, \
                     int64_t ldc); \
    }
typedef WS_ONEDNN_TABLE ws_onednn;

/* Fails with WS_UNSUPPORTED if `path` is not a usable oneDNN 3. After a success, later calls do nothing. */
ws_status ws_onednn_open(const char *path, ws_error *error);
/* The library takes 12 MB and few programs call it, so this only says what a `path` of NULL will open. */
bool ws_onednn_choose(const char *path); /* false if memory runs out */

/* Both are NULL until oneDNN is open. */
const ws_onednn *ws_onednn_table(void);
const char *ws_onednn_version(void);
