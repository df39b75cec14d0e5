#include "kernels/cpu/conv/blocking.h"

#include "kernels/cpu/conv/microkernel.h"

enum {
    NEAR_BYTES = 24 << 10,  /* a panel of weights beyond this streams from the second-level cache */
    FAR_BYTES = 384 << 10,  /* and beyond this, from further away */
    STAGE_BYTES = 96 << 10, /* grows to FAR_BYTES with the weights, which each piece reads again */
    MAX_TILE_VECTORS = 6,
};

ws_grid ws_grid_of(const ws_conv_axis *axis, int64_t number)
{
    const ws_sliding_axis *given = &axis->given;
    if (!axis->transposed) return (ws_grid){given->y_size, given->taps, -given->padding, 0};
    ws_grid grid = {.pixels = ws_parts(ws_minus(given->x_size, number), given->stride)};
    for (int64_t tap = given->taps - 1; tap >= 0; tap--) {
        int64_t distance = number + given->padding - tap * given->dilation;
        if (distance % given->stride || grid.taps++) continue;
        grid.start = distance / given->stride;
        grid.weight = tap;
    }
    return grid;
}

static ws_conv_axis describe_axis(const ws_sliding_axis *given, bool transposed)
{
    ws_conv_axis axis = {*given,
                         transposed,
                         {.size = given->x_size, .stride = given->stride},
                         .grids = 1,
                         .spacing = 1,
                         .tap_stride = given->dilation,
                         .weight_stride = 1};
    if (transposed) {
        int64_t common = ws_gcd(given->stride, given->dilation);
        axis.reading = (ws_reading){.size = given->y_size, .stride = 1};
        axis.grids = ws_varies(given->x_size) ? given->stride : ws_min(given->stride, given->x_size);
        axis.spacing = given->stride;
        axis.tap_stride = given->dilation / common;
        axis.weight_stride = -given->stride / common;
    }
    int64_t end = 1;
    for (int64_t number = 0; number < axis.grids; number++) {
        ws_grid grid = ws_grid_of(&axis, number);
        if (number == 0) axis.reading.pixels = grid.pixels;
        axis.reading.least_pixels = grid.pixels;
        if (!grid.taps) continue;
        int64_t grid_end = grid.start + (grid.taps - 1) * axis.tap_stride + 1;
        axis.reading.start = axis.taps ? ws_min(axis.reading.start, grid.start) : grid.start;
        end = axis.taps ? ws_max(end, grid_end) : grid_end;
        axis.taps = ws_max(axis.taps, grid.taps);
    }
    axis.reading.reach = end - axis.reading.start;
    return axis;
}

static int64_t panel_bytes(const ws_writer *w, const ws_conv_blocking *p)
{
    return p->trips * p->axes[0].given.taps * p->axes[1].given.taps * p->tile_vectors * w->unit.lanes *
           w->bytes;
}

/* Where the pixels vary, the last tile is half empty on average. */
static double tiles_along(const ws_conv_axis *axis)
{
    const int64_t pixels = axis->reading.pixels;
    if (!ws_varies(pixels)) return (double)ws_ceil_div(pixels, axis->tile);
    return ((double)ws_typical(pixels) + (double)(axis->tile - 1) / 2) / (double)axis->tile;
}

/* If so, the stage's rows lie apart by no constant, and a microkernel keeps to one of them. */
static bool width_varies(const ws_conv_blocking *p)
{
    return ws_varies(p->axes[1].reading.pixels);
}

/* Completes the blocking for the tile that it names. False if that does not fit the registers. */
static bool estimate(const ws_writer *w, ws_conv_blocking *p, int64_t images)
{
    bool along_source = p->vector_axis == WS_ALONG_SOURCE;
    p->panel_width = along_source ? p->tile_vectors : p->tile_vectors * w->unit.lanes;
    p->panels = ws_ceil_div(p->width, p->panel_width);
    p->trips = along_source ? ws_ceil_div(p->depth, w->unit.lanes) : p->depth;
    int64_t sums = p->tile_images * p->tile_vectors, held = p->tile_vectors, streamed = p->tile_images;
    double tiles = (double)(p->groups * p->panels * ws_ceil_div(ws_typical(images), p->tile_images)),
           trips = (double)p->trips;
    for (const ws_conv_axis *axis = p->axes; axis < p->axes + 2; axis++) {
        int64_t taps = axis->unrolled ? axis->taps : 1;
        if (axis->unrolled && (axis->grids > 1 || taps < 2)) return false;
        sums *= axis->tile;
        held *= taps;
        streamed *= ws_positions_met(axis->tile, axis->reading.stride, taps, axis->tap_stride);
        tiles *= (double)axis->grids * tiles_along(axis);
        if (!axis->unrolled) trips *= (double)axis->given.taps / (double)axis->grids;
    }
    int64_t terms = sums * held / p->tile_vectors, bytes = panel_bytes(w, p);
    if (!ws_microkernel_fits(w, terms, sums, held)) return false;
    double trip = ws_microkernel_cycles(terms, sums, streamed, held);
    double fetch = (double)held * (bytes > 2 * (int64_t)FAR_BYTES ? 6 : bytes > NEAR_BYTES ? 2.5 : 0);
    p->cycles = tiles * (trips * (trip > fetch ? trip + fetch / 20 : fetch) + 20 +
                         (along_source ? 3 : 1) * (double)sums);
    return true;
}

static void try_unrollings(const ws_writer *w, ws_conv_blocking blocking, int64_t images,
                           ws_conv_blocking *best)
{
    for (int unrolled = 0; unrolled < (width_varies(&blocking) ? 2 : 4); unrolled++) {
        blocking.axes[0].unrolled = unrolled & 2;
        blocking.axes[1].unrolled = unrolled & 1;
        if (estimate(w, &blocking, images) && (best->cycles == 0 || blocking.cycles < best->cycles))
            *best = blocking;
    }
}

static void try_tiles(const ws_writer *w, ws_conv_blocking p, int64_t images, int64_t most_vectors,
                      ws_conv_blocking *best)
{
    ws_conv_axis *down = &p.axes[0], *across = &p.axes[1];
    const int64_t most_rows = width_varies(&p) ? 1 : ws_typical(down->reading.least_pixels);
    const int64_t most_images = ws_varies(images) || width_varies(&p) ? 1 : images;
    for (p.tile_vectors = 1; p.tile_vectors <= ws_min(most_vectors, MAX_TILE_VECTORS); p.tile_vectors++) {
        int64_t most = WS_MAX_SUMS / p.tile_vectors;
        for (across->tile = ws_min(most, ws_typical(across->reading.least_pixels)); across->tile > 0;
             across->tile--)
            for (down->tile = ws_min(most / across->tile, most_rows); down->tile > 0; down->tile--) {
                int64_t pixels = ws_typical(down->reading.pixels) * ws_typical(across->reading.pixels);
                int64_t fitting = pixels > 64 ? 1 : ws_max(FAR_BYTES / 3 / (pixels * p.depth * w->bytes), 1);
                p.tile_images = ws_min(most / across->tile / down->tile, ws_min(fitting, most_images));
                for (; p.tile_images > 0; p.tile_images--)
                    try_unrollings(w, p, images, best);
            }
    }
}

static ws_staging choose_staging(const ws_writer *w, const ws_sliding_kernel *kernel,
                                 const ws_conv_blocking *p)
{
    const ws_sliding *s = &kernel->sliding;
    int64_t channels = s->op == WS_CONV ? s->x_channels : s->y_channels, panels = p->groups * p->panels;
    int64_t weight_bytes = panels * panel_bytes(w, p);
    ws_staging_request request = {
        .images = s->images,
        .channels = channels,
        .source = kernel->strides[0],
        .banded_rows = kernel->banded_rows,
        .down = p->axes[0].reading,
        .across = p->axes[1].reading,
        .by_vectors = p->vector_axis != WS_ALONG_RESULT,
        .tile_images = p->tile_images,
        .tile_rows = p->axes[0].tile,
        .target_bytes = ws_min(ws_max(weight_bytes / 4, STAGE_BYTES), FAR_BYTES),
    };
    if (width_varies(p)) request.across.pixels = ws_padded(request.across.pixels, p->axes[1].tile);
    request.must_copy = width_varies(p) || ws_varies(request.down.pixels);
    /* A piece's result is prefetched into the same cache. */
    double growth = (double)(p->groups * p->width * p->axes[0].grids * p->axes[1].grids) /
                    (double)(channels * request.down.stride * request.across.stride);
    if (growth > 2) request.target_bytes = (int64_t)((double)request.target_bytes * 2 / growth) + 1;
    request.padded_channels = request.by_vectors ? ws_round_up(channels, w->unit.lanes) : channels;
    return ws_choose_staging(w, &request);
}

ws_conv_blocking ws_choose_conv_blocking(const ws_writer *w, const ws_sliding_kernel *kernel)
{
    const ws_sliding *s = &kernel->sliding;
    const int lanes = w->unit.lanes;
    bool transposed = s->op == WS_CONV_TO_INPUT;
    ws_conv_blocking best = {0}, p = {
                                     .axes = {describe_axis(&s->axes[0], transposed),
                                              describe_axis(&s->axes[1], transposed)},
                                     .groups = s->groups,
                                     .depth = (transposed ? s->y_channels : s->x_channels) / s->groups,
                                     .width = (transposed ? s->x_channels : s->y_channels) / s->groups,
                                 };
    if (p.depth == 1 && p.width == 1) {
        p.vector_axis = WS_ALONG_GROUPS;
        p.width = p.groups;
        p.groups = 1;
        try_tiles(w, p, s->images, 1, &best);
    } else {
        try_tiles(w, p, s->images, ws_ceil_div(p.width, lanes), &best);
        p.vector_axis = WS_ALONG_SOURCE;
        /* A vector must not reach into the next group, whose NaNs no zero weight would hide. */
        if (p.width < lanes && (p.groups == 1 || p.depth % lanes == 0))
            try_tiles(w, p, s->images, p.width, &best);
    }
    best.panels_inside = best.groups * best.panels * panel_bytes(w, &best) <= NEAR_BYTES ||
                         best.vector_axis == WS_ALONG_GROUPS;
    best.stage = choose_staging(w, kernel, &best);
    return best;
}
