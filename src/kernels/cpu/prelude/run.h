/* What the caller gives a generated program:
 *
 *     int wholestep_run(const ws_run *run);    zero if no check or delegate failed
 *
 * The program keeps no state, so runs with arenas of their own may overlap. */
#ifndef WS_PRELUDE_RUN_H
#define WS_PRELUDE_RUN_H

#include <stdint.h>

/* Where a row of the tables names no slot. */
enum { WS_ARENA = -1, WS_SCRATCH = -2, WS_SCALARS = -3 };

enum { WS_TOGETHER = 2 }; /* as a kernel's `parallel`: every thread enters its one tile */

/* For a library: c[m, n] = a[m, k] b[k, n], column-major as in BLAS, times alpha if it `scales`. */
typedef struct {
    int64_t dtype; /* of a and b, as a ws_dtype. c is float32 */
    int64_t m, n, k, transposes_a, lda, transposes_b, ldb, ldc, scales, accumulates;
} ws_product;

typedef struct {
    void *const *buffers;
    const double *scalars;
    const int64_t *numbers; /* if sizes vary: the values of those that the emitter listed */
    char *arena;            /* aligned to 64: WS_ARENA_BYTES, then WS_SCRATCH_BYTES for each thread */
    int threads;
    void (*multiply)(const ws_product *product, const void *a, const void *b, float *c, const float *alpha);
    int (*delegate)(void *host, int number); /* runs the nest of this number; nonzero for success */
    void *host;
    double (*clock)(void); /* NULL unless profiling */
    double *seconds;       /* added to: the first thread's time in each nest, then each kernel's whole time */
    void (*enter_kernel)(void *listener, int kernel); /* NULL, or told by the calling thread as each begins */
    void *listener;
} ws_run;

#endif
