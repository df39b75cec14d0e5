/* Emits matrix products: single-threaded functions, specialised on one block's sizes and strides,
 *
 *     static void gemm_N(const T *a, const T *b, T *c, void *scratch, const ws_onednn *onednn);
 *
 * The caller divides a product among threads, batches and epilogues by emitting one function for each
 * distinct block size and offsetting the pointers. `scratch` is aligned to 64 bytes and belongs to the call;
 * `onednn` is ws_onednn_table(), and may be NULL. c overlaps neither a nor b. The code needs the prelude. */
#pragma once

#include "ir/sliding.h"
#include "kernels/cpu/gemm/blocking.h"

typedef struct {
    int number;           /* the N of gemm_N */
    size_t scratch_bytes; /* a multiple of 64 */
} ws_routine;

typedef struct {
    ws_gemm gemm;
    ws_routine function;
} ws_emitted_gemm;

typedef struct {
    ws_sliding_kernel kernel;
    ws_routine function;
} ws_emitted_sliding;

/* What one C file holds so far, so that its products and convolutions share code. Start it zeroed. */
typedef struct {
    int vector_bytes; /* 16, 32 or 64; zero means this processor's. Any of them is correct anywhere */
    WS_ARRAY(ws_emitted_gemm) gemms;
    WS_ARRAY(ws_emitted_sliding) slidings;
    ws_function_set helpers; /* for register tiles and packing, by name */
    bool has_tiles, has_winograd, calls_onednn;
    unsigned recurrent_dtypes; /* a bit for each that has prelude/recurrent.h */
} ws_routine_set;

/* Appends the function at file scope, unless the set has it already. Failure shows in `text->failed`. */
ws_routine ws_emit_gemm(ws_text *text, ws_routine_set *set, const ws_gemm *gemm);
/* Pastes prelude/tile.h, unless the set's file has it. */
void ws_require_tiles(ws_text *text, ws_routine_set *set);
void ws_routine_set_free(ws_routine_set *set);
