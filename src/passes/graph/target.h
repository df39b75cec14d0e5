/* What the passes optimise for: a machine, and the fusions that they may make. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "ir/ops.h"
#include "support/status.h"

enum { WS_COST_LANES = 16 }; /* in the vector that costs are counted for */

/* clang-format off */
#define WS_FUSIONS(X) /* id, name */ \
    X(LOOPS, "loops")                   /* pointwise work and reductions share a loop */ \
    X(RECOMPUTE, "recompute")           /* a cheap value is computed by each reader and never stored */ \
    X(REBUILD, "rebuild")               /* a large value is made again, from small ones, for its late readers */ \
    X(IN_PLACE, "in_place")             /* a result takes the memory of an operand that dies */ \
    X(SMALL_STEPS, "small_steps")       /* neighbours too small to cut share a kernel of one tile */ \
    X(WINOGRAD, "winograd")             /* a wide 3 x 3 convolution shares products among neighbouring pixels */ \
    X(ROWS, "rows")                     /* dependent loops run tile by tile */ \
    X(EPILOGUE, "epilogue")             /* a loop follows a product tile by tile */ \
    X(CHAIN, "chain")                   /* a product follows other nests tile by tile */ \
    X(RUNNING_SUM, "running_sum")       /* a sum across tiles is taken as they are produced */ \
    X(PANEL_UPDATE, "panel_update")     /* an input is updated behind the product that gives its gradient */ \
    X(ACCUMULATE, "accumulate")         /* a library's product is added straight to the tensor that it updates */ \
    X(SHARED_SWEEP, "shared_sweep")     /* an update follows another product that has read the same panel */ \
    X(EMBEDDING_ROWS, "embedding_rows") /* an input is updated behind the scatter that gives its gradient */

typedef enum {
#define WS_ID(id, name) WS_FUSE_##id,
    WS_FUSIONS(WS_ID)
#undef WS_ID
    WS_FUSION_COUNT
} ws_fusion;
/* clang-format on */

extern const char *const ws_fusion_names[WS_FUSION_COUNT];

/* [m, k] by [k, n]. Sizes may vary, as in ir/numbers.h. */
typedef struct {
    ws_dtype dtype; /* of the operands */
    int64_t m, n, k;
    bool feeds_update;
} ws_offered_product;

/* A library of products: oneDNN or cuBLAS. */
typedef struct {
    bool (*takes)(const ws_offered_product *product);
    int64_t (*least_side)(
        ws_dtype dtype); /* of a tile that it is fast on; NULL if its products are not cut */
    bool takes_beta;     /* a factor for the old result, given at each run */
    bool takes_bias;
    bool takes_batches; /* in one call, so their matrices must lie evenly */
} ws_engine;

typedef struct {
    int threads;             /* how many tiles can run at once */
    int64_t cache_bytes;     /* what a tile may touch and still find in cache; 0 not to tile for it */
    double barrier_cost;     /* for threads to wait for each other, in the cycles of cost.h */
    unsigned disabled;       /* a bit for each ws_fusion */
    const ws_engine *engine; /* NULL to generate every product */
} ws_target;

/* The bits of the fusions named in a comma-separated list, which may be NULL. "all" names every one. */
ws_status ws_parse_fusions(const char *names, unsigned *fusions, ws_error *error);

static inline bool ws_enabled(const ws_target *target, ws_fusion fusion)
{
    return !(target->disabled >> fusion & 1);
}
