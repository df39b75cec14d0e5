/* Decides how a product is computed, from an estimate of each way's cycles. gemm.c prints the result. */
#pragma once

#include "kernels/cpu/tile.h"

/* c[m, n] = a[m, k] b[k, n]. Sizes may be zero. a and b may have any strides, zero and negative included;
 * c's must not make it overlap itself, and one of them should be 1 for speed. Sizes and strides may
 * vary, as in ir/numbers.h, and blocks then do too; a size that varies is not zero. */
typedef struct {
    ws_dtype dtype; /* f32 or f64 */
    int64_t m, n, k;
    ws_matrix_strides a, b, c;
    bool accumulate; /* add to c; otherwise c is never read */
    int64_t calls;   /* a hint: how often a run calls it, if more than once */
    bool in_order;   /* add each element's terms one by one, whatever the other sizes and the strides */
} ws_gemm;

typedef enum {
    WS_BY_OUTER_PRODUCTS, /* vectors run along n: needs dense rows of b and c */
    WS_BY_DOT_PRODUCTS,   /* vectors run along k: needs dense rows of a and dense columns of b */
} ws_gemm_method;

typedef struct {
    ws_gemm_method method;
    bool swapped; /* computes c's transpose, with a and b exchanged */
    ws_gemm gemm; /* after any exchange */
    int64_t tile_rows, tile_columns;
    int64_t k_block, n_block;    /* the part of b that stays in cache; outer products only */
    bool pack_a, pack_b, pack_c; /* go through a dense copy in scratch memory */
    int64_t m_block;             /* the rows of a that are packed, or fetched, at once */
    bool fetch_a, fetch_b;       /* the operand may be far, so its next block is asked for early */
    bool streams_b;              /* a few long rows of b are read side by side, where they lie */
    bool unrolled;               /* long enough to pay for building a longer routine */
    double cycles;
} ws_gemm_blocking;

/* No size may be zero. */
ws_gemm_blocking ws_choose_gemm_blocking(const ws_gemm *gemm, ws_vector_unit unit);
