/* A microkernel is the body of a register tile's innermost loop: a list of products added to the tile's
 * sums. One factor of each is held in a register throughout. The other streams past, and is loaded once
 * however many taps meet it, which is what lets a narrow tile keep the multipliers busy. */
#pragma once

#include "kernels/cpu/conv/writer.h"

enum { WS_MAX_TILE_TERMS = 160, WS_MAX_SUMS = 28 };

/* c<row>_<vector> += streamed[offset] * held[offset] */
typedef struct {
    int row, vector;
    int64_t streamed, held;
} ws_tile_term;

typedef struct {
    bool streams_vectors; /* rather than elements to broadcast */
    int spread;           /* how many neighbouring streamed values share a sum; at least 1 */
    int count;
    ws_tile_term terms[WS_MAX_TILE_TERMS];
} ws_microkernel;

/* The strings name the two pointers. */
void ws_emit_microkernel(ws_writer *w, ws_microkernel *micro, const char *streamed, const char *held);

/* An estimate of one trip's cycles, from how many of each thing it has. */
double ws_microkernel_cycles(int64_t terms, int64_t sums, int64_t streamed, int64_t held);
bool ws_microkernel_fits(const ws_writer *w, int64_t terms, int64_t sums, int64_t held);

/* How many different values i * stride + t * tap_stride takes. */
int64_t ws_positions_met(int64_t pixels, int64_t stride, int64_t taps, int64_t tap_stride);
