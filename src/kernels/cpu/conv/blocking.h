/* Decides how CONV and CONV_TO_INPUT are computed. Both sum taps of a source into each pixel of a result.
 *
 * The gradient of a strided convolution has one grid of pixels for each remainder by the stride. Each grid is
 * an unstrided convolution with some of the taps, so no time goes to the zeros in between. */
#pragma once

#include "kernels/cpu/conv/stage.h"

typedef enum {
    WS_ALONG_RESULT, /* a vector holds result channels, and source elements are broadcast */
    WS_ALONG_SOURCE, /* a vector holds source channels, and is summed at the end: for very few results */
    WS_ALONG_GROUPS, /* a vector holds groups of one channel each */
} ws_vector_axis;

typedef struct {
    int64_t pixels, taps;
    int64_t start;  /* in the source, of pixel 0's first tap */
    int64_t weight; /* the tap of w that goes with it */
} ws_grid;

typedef struct {
    ws_sliding_axis given;
    bool transposed;
    ws_reading reading;
    int64_t grids, spacing;            /* pixel i of grid g is the result's position g + i * spacing */
    int64_t taps;                      /* the most that a grid has */
    int64_t tap_stride, weight_stride; /* from one tap to the next, in the source and in w */
    int64_t tile;                      /* in pixels */
    bool unrolled;                     /* the microkernel has all of the taps */
} ws_conv_axis;

ws_grid ws_grid_of(const ws_conv_axis *axis, int64_t number);

/* A panel is the result channels of one tile. The last tile of a row, or panel of a group, moves back to
 * fit, so a single routine serves them all. Along an axis whose pixels vary it stays, and stores fewer. */
typedef struct {
    ws_vector_axis vector_axis;
    ws_conv_axis axes[2];
    int64_t groups, depth, width; /* a group's source and result channels; along groups, they count as one */
    int64_t tile_images, tile_vectors;
    int64_t panel_width, panels; /* of a group */
    int64_t trips;               /* of the microkernel, over a group's source channels */
    bool panels_inside; /* the weights are so few that a tile's pixels get all of their channels at once */
    ws_staging stage;
    double cycles;
} ws_conv_blocking;

ws_conv_blocking ws_choose_conv_blocking(const ws_writer *w, const ws_sliding_kernel *kernel);
