/* Products through oneDNN's matmul primitives: which it takes, and running them inside our tiles. */
#pragma once

#include "kernels/cpu/prelude/run.h"
#include "passes/graph/target.h"

/* It opens the chosen library when it is first offered a product worth taking, and takes none without it. */
extern const ws_engine ws_onednn_engine;

/* As ws_run's `multiply`, on the calling thread alone. It cannot fail: should oneDNN refuse a product or run
 * out of memory, plain loops compute it. */
void ws_onednn_multiply(const ws_product *product, const void *a, const void *b, float *c,
                        const float *alpha);
