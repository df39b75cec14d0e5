/* Emits matrix products: single-threaded functions, specialised on one block's sizes and strides,
 *
 *     static void gemm_N(const T *a, const T *b, T *c, void *scratch);
 *
 * The caller divides a product among threads, batches and epilogues by emitting one function for each
 * distinct block size and offsetting the pointers. `scratch` is aligned to 64 bytes and belongs to the call.
 * c overlaps neither a nor b. The code needs the prelude.
 *
 * If any size or stride varies, the function has a last parameter `const int64_t *sizes`. */
#pragma once

#include "ir/sliding.h"
#include "kernels/cpu/gemm/blocking.h"

typedef struct {
    int number;                    /* the N of gemm_N */
    int64_t scratch_bytes;         /* a multiple of 64, which may vary */
    size_t first_size, size_count; /* in the set's `sizes`: what it is to be given as its own */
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
    ws_function_set helpers;  /* for register tiles and packing, by name */
    ws_function_set products; /* by body */
    ws_size_list sizes;
    bool has_tiles, has_winograd, has_attention, has_order;
    unsigned recurrent_dtypes; /* a bit for each that has prelude/recurrent.h */
} ws_routine_set;

/* Appends the function at file scope, unless the set has it already. Failure shows in `text->failed`. */
ws_routine ws_emit_gemm(ws_text *text, ws_routine_set *set, const ws_gemm *gemm);
/* Moves a function's list into the set. */
ws_routine ws_routine_of(ws_routine_set *set, int number, int64_t scratch_bytes, ws_size_list *list);
/* Adds a function's sizes to its caller's. Returns the argument that passes them, with its comma, or nothing.
 */
ws_code ws_pass_sizes(ws_size_list *caller, const ws_routine_set *set, const ws_routine *function);
/* Pastes prelude/tile.h, unless the set's file has it. */
void ws_require_tiles(ws_text *text, ws_routine_set *set);
void ws_routine_set_free(ws_routine_set *set);
