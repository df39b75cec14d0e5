/* Emits the operators of ir/sliding.h, specialised on sizes and strides. Each runs in one or two phases,
 *
 *     static void sliding_N_P(const T *a, const T *b, T *result, void *shared, void *scratch,
 *                             int64_t first, int64_t last);
 *
 * which compute the units from `first` up to `last`. Threads may divide a phase's units in any way, which
 * does not change the result, and must all finish before the next phase starts. `shared` lasts through the
 * phases and `scratch` belongs to the call; both are aligned to 64 bytes. The code needs the prelude.
 *
 * Any strides are correct. Images are fastest with channels last, and weights in row-major order. */
#ifndef WS_KERNELS_CPU_SLIDING_SLIDING_H
#define WS_KERNELS_CPU_SLIDING_SLIDING_H

#include "ir/sliding.h"
#include "kernels/cpu/product.h"

typedef struct {
    ws_sliding sliding;
    int64_t strides[3][4]; /* of a, b and the result */
    bool same_operands;    /* a and b are one tensor */
} ws_sliding_kernel;

typedef struct {
    int64_t units;
    double cycles; /* an estimate, for all units */
} ws_sliding_phase;

typedef struct {
    int phase_count;
    ws_sliding_phase phases[2];
    size_t shared_bytes, scratch_bytes; /* multiples of 64 */
} ws_sliding_functions;

/* Appends the functions at file scope. `set` is the file's. Failure shows in `text->failed`. */
ws_sliding_functions ws_emit_sliding(ws_text *text, ws_product_set *set, const ws_sliding_kernel *kernel,
                                     int number);

#endif
