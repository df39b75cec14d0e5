/* Emits matrix products: single-threaded functions, specialised on one block's sizes and strides,
 *
 *     static void product_N(const T *a, const T *b, T *c, void *scratch, const ws_onednn *onednn);
 *
 * The caller divides a product among threads, batches and epilogues by emitting one function for each
 * distinct block size and offsetting the pointers. `scratch` is aligned to 64 bytes and belongs to the call;
 * `onednn` is ws_onednn_table(), and may be NULL. c overlaps neither a nor b. The code needs the prelude. */
#ifndef WS_KERNELS_CPU_GEMM_GEMM_H
#define WS_KERNELS_CPU_GEMM_GEMM_H

#include <stdint.h>

#include "ir/sliding.h"
#include "kernels/code.h"

/* In elements, from one row to the next and from one column to the next. */
typedef struct {
    int64_t row, column;
} ws_matrix_strides;

/* c[m, n] = a[m, k] b[k, n]. Sizes may be zero. a and b may have any strides, zero and negative included;
 * c's must not make it overlap itself, and one of them should be 1 for speed. */
typedef struct {
    ws_dtype dtype; /* f32 or f64 */
    int64_t m, n, k;
    ws_matrix_strides a, b, c;
    bool accumulate; /* add to c; otherwise c is never read */
    int64_t calls;   /* a hint: how often a run calls it, if more than once */
    bool in_order;   /* add each element's terms one by one, whatever the other sizes and the strides */
} ws_product;

typedef struct {
    int number;           /* the N of product_N */
    size_t scratch_bytes; /* a multiple of 64 */
} ws_product_function;

typedef struct {
    ws_product product;
    ws_product_function function;
} ws_emitted_product;

typedef struct {
    ws_sliding_kernel kernel;
    ws_product_function function;
} ws_emitted_sliding;

/* What one C file holds so far, so that its products and convolutions share code. Start it zeroed. */
typedef struct {
    int vector_bytes; /* 16, 32 or 64; zero means this processor's. Any of them is correct anywhere */
    WS_ARRAY(ws_emitted_product) products;
    WS_ARRAY(ws_emitted_sliding) slidings;
    ws_function_set routines; /* for register tiles and packing, by name */
    bool has_tiles, has_winograd, calls_onednn;
} ws_product_set;

/* Appends the function at file scope, unless the set has it already. Failure shows in `text->failed`. */
ws_product_function ws_emit_product(ws_text *text, ws_product_set *set, const ws_product *product);
void ws_product_set_free(ws_product_set *set);

#endif
