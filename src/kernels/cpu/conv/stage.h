/* A stage is a thread's copy of a band of rows from a few images, with zeros around it. Register tiles read
 * the stage, so they meet no borders and no awkward strides, and find their data in cache. */
#pragma once

#include "kernels/cpu/conv/writer.h"

/* How a grid of result pixels reads the source along one axis. Pixel i reads within the `reach` positions
 * that start at start + i * stride, which may lie outside the source's `size`. */
typedef struct {
    int64_t size, start, stride, reach;
    int64_t pixels, least_pixels; /* the grids of a strided gradient differ by one */
} ws_reading;

typedef struct {
    int64_t images, channels;
    const int64_t *source; /* its four strides */
    ws_reading down, across;
    int64_t banded_rows;     /* as in ws_sliding_kernel */
    int64_t padded_channels; /* those beyond `channels` are zeros */
    bool by_vectors;         /* tiles load vectors of channels, rather than single elements */
    bool unrolls_channels;   /* a microkernel reads several, at constant offsets */
    int64_t tile_images, tile_rows;
    int64_t target_bytes;
    bool must_copy; /* tiles may read past the last pixel */
} ws_staging_request;

typedef struct {
    ws_staging_request request;
    ws_cut images, rows;
    int64_t strides[4], elements;
    bool in_place; /* the source serves as it lies */
} ws_staging;

ws_staging ws_choose_staging(const ws_writer *w, const ws_staging_request *request);

/* Declares `staged`, and opens a loop that fills it with each `piece` of operand a: that is `images` from
 * `image` on, and `rows` of the grid from `top` on. */
void ws_open_pieces(ws_writer *w, const ws_staging *stage);

/* Prefetches a tensor's next piece a few cache lines at a time, while the tiles of this one compute. */
typedef struct {
    const char *name;
    int64_t lines; /* at a time */
} ws_prefetch;

/* Goes at the top of a piece in which the code of ws_emit_prefetch runs about `calls` times. */
ws_prefetch ws_start_prefetching(ws_writer *w, const ws_staging *stage, const ws_sliding_kernel *kernel,
                                 int place, int64_t calls);
void ws_emit_prefetch(ws_writer *w, const ws_prefetch *tensor);
