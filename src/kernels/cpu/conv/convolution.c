/* CONV and CONV_TO_INPUT. Every call packs the weights afresh, so no copy can go stale. */
#include "kernels/cpu/conv/blocking.h"
#include "kernels/cpu/conv/microkernel.h"

/* Packed weights are [group and panel][trip][tap down][tap across][vector of the tile][lane]. A gradient
 * meets the taps backward, so it packs them backward, and reads memory in order. */
typedef struct {
    ws_writer *w;
    const ws_sliding_kernel *kernel;
    ws_conv_blocking blocking;
    bool taps_outside; /* of the trips, in memory and in the loops: for a strided gradient */
    int64_t first_tap, trip_elements, panel_elements;
    int64_t packed_strides[2]; /* from one tap of w to the next, down and across */
    int64_t panel_channels;    /* in use */
} emitter;

static void declare_panel(emitter *e)
{
    const ws_conv_blocking *p = &e->blocking;
    ws_line(e->w->text,
            "const int64_t group = panel / " I64 ", channel = ws_clamp(panel %% " I64 " * " I64 ", 0, " I64
            ");",
            p->panels, p->panels, p->panel_width, p->width - e->panel_channels);
    ws_line(e->w->text, "ws_%s *packed = panels + panel * " I64 ";", e->w->type, e->panel_elements);
}

/* A block of source channels at a time, so that the weights are read in order whichever way they are used. */
static void emit_packing(emitter *e)
{
    ws_writer *w = e->w;
    const ws_conv_blocking *p = &e->blocking;
    const ws_sliding *s = &e->kernel->sliding;
    const int64_t *from = e->kernel->strides[1], panels = p->groups * p->panels, lanes = w->unit.lanes;
    const bool along_source = p->vector_axis == WS_ALONG_SOURCE;
    const bool result_is_first = s->op == WS_CONV || p->vector_axis == WS_ALONG_GROUPS;
    const int64_t result_stride = from[result_is_first ? 0 : 1],
                  source_stride = from[result_is_first ? 1 : 0];
    const int64_t block = along_source || ws_typical(source_stride) > ws_typical(result_stride)
                              ? ws_min(lanes, p->depth)
                              : p->depth;
    const ws_code count =
        ws_code_of("ws_clamp(" I64 " - block * " I64 ", 0, " I64 ")", p->depth, block, block);
    const ws_copy_axis axes[] = {{s->axes[0].taps, NULL, e->packed_strides[0], from[2]},
                                 {s->axes[1].taps, NULL, e->packed_strides[1], from[3]},
                                 {p->depth % block ? 1 : block, p->depth % block ? count.text : NULL,
                                  along_source ? 1 : e->trip_elements, source_stride},
                                 {e->panel_channels, NULL, along_source ? lanes : 1, result_stride}};

    ws_declare_scratch(w, "panels", panels * e->panel_elements);
    if (along_source ? p->depth % lanes : e->panel_channels % lanes)
        ws_line(w->text, "__builtin_memset(panels, 0, " I64 ");", panels * e->panel_elements * w->bytes);
    ws_open_count(w, "block", ws_ceil_div(p->depth, block));
    ws_open_count(w, "panel", panels);
    declare_panel(e);
    ws_emit_box_copy(w,
                     ws_code_of("packed + " I64 " + block * " I64, e->first_tap,
                                e->trip_elements * (along_source ? 1 : block))
                         .text,
                     ws_code_of("b + group * %s + channel * %s + block * %s",
                                SIZE(w, ws_times(s->y_channels / s->groups, from[0])), SIZE(w, result_stride),
                                SIZE(w, ws_times(block, source_stride)))
                         .text,
                     axes, 4, false);
    ws_close_levels(w->text, 2);
}

static int tile_pixels(const ws_conv_blocking *p)
{
    return (int)(p->tile_images * p->axes[0].tile * p->axes[1].tile);
}

static int64_t pixel_offset(const ws_conv_blocking *p, int pixel, int64_t image, int64_t down, int64_t across)
{
    int64_t row = pixel / p->axes[1].tile;
    return ws_plus(ws_plus(ws_times(row / p->axes[0].tile, image), ws_times(row % p->axes[0].tile, down)),
                   ws_times(pixel % p->axes[1].tile, across));
}

static int64_t result_offset(const emitter *e, int pixel)
{
    const int64_t *to = e->kernel->strides[2];
    return pixel_offset(&e->blocking, pixel, to[IMAGE], ws_times(to[ROW], e->blocking.axes[0].spacing),
                        ws_times(to[COLUMN], e->blocking.axes[1].spacing));
}

/* A tile as wide as the image knows which of its taps lie beside it. */
static bool is_always_padding(const ws_conv_axis *axis, int64_t pixel, int64_t tap)
{
    const ws_reading *reading = &axis->reading;
    int64_t position = reading->start + pixel * reading->stride + tap * axis->tap_stride;
    return axis->unrolled && axis->tile == reading->pixels &&
           (position < 0 || ws_is_surely_below(reading->size, position + 1));
}

static void emit_microkernel(emitter *e)
{
    const ws_conv_blocking *p = &e->blocking;
    const ws_conv_axis *down = &p->axes[0], *across = &p->axes[1];
    const int64_t *staged = p->stage.strides;
    ws_microkernel micro = {.streams_vectors = p->vector_axis != WS_ALONG_RESULT,
                            .spread = across->unrolled ? (int)across->taps : 1};
    for (int pixel = 0; pixel < tile_pixels(p); pixel++) {
        int64_t origin = pixel_offset(p, pixel, staged[IMAGE], ws_times(staged[ROW], down->reading.stride),
                                      staged[COLUMN] * across->reading.stride);
        for (int64_t i = 0; i < (down->unrolled ? down->taps : 1); i++)
            for (int64_t j = 0; j < (across->unrolled ? across->taps : 1); j++) {
                if (is_always_padding(across, pixel % across->tile, j)) continue;
                int64_t source = origin + ws_times(i * down->tap_stride, staged[ROW]) +
                                 j * across->tap_stride * staged[COLUMN];
                int64_t weight = i * down->weight_stride * e->packed_strides[0] +
                                 j * across->weight_stride * e->packed_strides[1];
                for (int vector = 0; vector < p->tile_vectors; vector++)
                    micro.terms[micro.count++] =
                        (ws_tile_term){pixel, vector, source, weight + (int64_t)vector * e->w->unit.lanes};
            }
    }
    ws_emit_microkernel(e->w, &micro, "x3", "w3");
}

/* Whether a tile may stick out along this axis. Its routine is then told how many pixels are left there. */
static bool sticks_out(const ws_conv_axis *axis)
{
    return ws_varies(axis->reading.pixels) && axis->tile > 1;
}

static ws_copy_axis stored_pixels(const emitter *e, int i, int64_t from)
{
    const ws_conv_axis *axis = &e->blocking.axes[i];
    const int64_t to = ws_times(e->kernel->strides[2][ROW + i], axis->spacing);
    return sticks_out(axis) ? (ws_copy_axis){1, i ? "left1" : "left0", to, from}
                            : (ws_copy_axis){axis->tile, NULL, to, from};
}

/* Stores `totals`, which has `width` elements for each pixel. */
static void emit_scattered_store(emitter *e, int64_t width)
{
    const ws_conv_blocking *p = &e->blocking;
    const int64_t *to = e->kernel->strides[2], columns = p->axes[1].tile, rows = p->axes[0].tile;
    const ws_copy_axis axes[] = {{p->tile_images, NULL, to[IMAGE], rows * columns * width},
                                 stored_pixels(e, 0, columns * width),
                                 stored_pixels(e, 1, width),
                                 {e->panel_channels, NULL, to[CHANNEL], 1}};
    ws_emit_box_copy(e->w, "y", "totals", axes, 4, false);
}

/* A pixel that sticks out is stored over the first of its row or column, and before it. With branches
 * instead, the C compiler would keep fewer sums in registers. */
static ws_code place_inside(emitter *e, int pixel)
{
    const ws_conv_axis *axes = e->blocking.axes;
    const int64_t *to = e->kernel->strides[2], row = pixel / axes[1].tile;
    const int64_t places[] = {row % axes[0].tile, pixel % axes[1].tile};
    ws_code place = ws_code_of("y + %s", SIZE(e->w, ws_times(row / axes[0].tile, to[IMAGE])));
    for (int i = 0; i < 2; i++)
        if (places[i])
            place = ws_code_of("%s + ((" I64 " - left%d) >> 63 & %s)", place.text, places[i], i,
                               SIZE(e->w, ws_times(to[ROW + i], places[i] * axes[i].spacing)));
    return place;
}

static void emit_tile_store(emitter *e, const ws_tile *tile)
{
    ws_text *text = e->w->text;
    if (e->blocking.vector_axis == WS_ALONG_SOURCE) {
        ws_tile_total(text, tile);
        emit_scattered_store(e, tile->vectors);
        return;
    }
    const bool direct = e->kernel->strides[2][CHANNEL] == 1;
    const bool overlaps = direct && (sticks_out(&e->blocking.axes[0]) || sticks_out(&e->blocking.axes[1]));
    if (!direct) ws_line(text, "ws_%s totals[" I64 "];", e->w->type, tile->rows * e->blocking.panel_width);
    for (int i = 0; i < tile->rows; i++) {
        const int pixel = overlaps ? tile->rows - 1 - i : i;
        ws_code row = overlaps ? place_inside(e, pixel)
                      : direct ? ws_code_of("y + %s", SIZE(e->w, result_offset(e, pixel)))
                               : ws_code_of("totals + " I64, pixel * e->blocking.panel_width);
        for (int vector = 0; vector < tile->vectors; vector++)
            ws_tile_store(text, tile, row.text, vector, ws_code_of("c%d_%d", pixel, vector).text);
    }
    if (!direct) emit_scattered_store(e, e->blocking.panel_width);
}

/* The loops of a tile are over trips, taps down and taps across. Counts that vary go outside. */
static void open_tile_level(emitter *e, int level)
{
    ws_writer *w = e->w;
    const ws_conv_blocking *p = &e->blocking;
    const int i = e->taps_outside ? level : (level + 2) % 3;
    ws_code count = ws_code_of(I64, p->trips);
    int64_t source = p->vector_axis == WS_ALONG_SOURCE ? w->unit.lanes : p->stage.strides[CHANNEL];
    int64_t weight = e->trip_elements;
    if (i < 2) {
        const ws_conv_axis *axis = &p->axes[i];
        count = axis->grids > 1 ? ws_code_of("taps%d", i) : ws_code_of(I64, axis->unrolled ? 1 : axis->taps);
        source = ws_times(axis->tap_stride, p->stage.strides[ROW + i]);
        weight = axis->weight_stride * e->packed_strides[i];
    }
    ws_open(w->text, "for (int64_t t%d = 0; t%d < %s; t%d++)", level, level, count.text, level);
    ws_line(w->text, "const ws_%s *x%d = x%d + t%d * %s, *w%d = w%d + t%d * " I64 ";", w->type, level + 1,
            level, level, SIZE(w, source), level + 1, level, level, weight);
}

static void emit_tile(emitter *e)
{
    ws_writer *w = e->w;
    const ws_conv_blocking *p = &e->blocking;
    const bool along_source = p->vector_axis == WS_ALONG_SOURCE;
    const ws_tile tile = ws_tile_of(w->dtype, w->unit.lanes, tile_pixels(p),
                                    e->panel_channels * (along_source ? w->unit.lanes : 1));
    ws_open(w->text,
            "WS_ROUTINE void sliding_%d_tile(const ws_%s *x, const ws_%s *w, ws_%s *y, int64_t taps0, "
            "int64_t taps1%s%s)",
            w->number, w->type, w->type, w->type, w->varies ? ", int64_t left0, int64_t left1" : "",
            ws_sizes_parameter(w));
    ws_tile_declare(w->text, &tile);
    ws_line(w->text, "const ws_%s *x0 = x, *w0 = w;", w->type);
    for (int level = 0; level < 3; level++)
        open_tile_level(e, level);
    ws_line(w->text, "WS_KEEP_ADDRESS(x3);");
    emit_microkernel(e);
    ws_close_levels(w->text, 3);
    emit_tile_store(e, &tile);
    ws_close(w->text);
}

/* Opens a loop over an axis's grids, each a row of: pixels, taps, and offsets in the stage, weights and
 * result. */
static void open_grids(emitter *e, int i, const char *name)
{
    ws_text *text = e->w->text;
    const ws_conv_axis *axis = &e->blocking.axes[i];
    ws_open(text,
            "%sconst struct { int64_t pixels, taps, x, w, y; } grids%d[] =", e->w->varies ? "" : "static ",
            i);
    for (int64_t number = 0; number < axis->grids; number++) {
        ws_grid grid = ws_grid_of(axis, number);
        ws_line(text, "{%s, " I64 ", %s, " I64 ", %s},", SIZE(e->w, grid.pixels), grid.taps,
                SIZE(e->w, grid.taps ? ws_times(grid.start - axis->reading.start,
                                                e->blocking.stage.strides[ROW + i])
                                     : 0),
                (i ? 0 : e->first_tap) + grid.weight * e->packed_strides[i],
                SIZE(e->w, ws_times(number, e->kernel->strides[2][ROW + i])));
    }
    text->depth--;
    ws_line(text, "};");
    ws_open_count(e->w, ws_code_of("grid%d", i).text, axis->grids);
    ws_line(text, "const __typeof__(*grids%d) %s = grids%d[grid%d];", i, name, i, i);
}

static void open_tiles(emitter *e, const char *index, const char *length, int64_t tile, bool moves_back)
{
    if (!moves_back) {
        ws_open(e->w->text, "for (int64_t %s = 0; %s < %s; %s += " I64 ")", index, index, length, index,
                tile);
        return;
    }
    ws_open(e->w->text, "for (int64_t next_%s = 0; next_%s < %s; next_%s += " I64 ")", index, index, length,
            index, tile);
    ws_line(e->w->text, "const int64_t %s = next_%s < %s - " I64 " ? next_%s : %s - " I64 ";", index, index,
            length, tile, index, length, tile);
}

static void open_panels(emitter *e)
{
    ws_writer *w = e->w;
    const ws_conv_blocking *p = &e->blocking;
    const int64_t *to = e->kernel->strides[2];
    ws_open_count(w, "panel", p->groups * p->panels);
    declare_panel(e);
    ws_line(w->text, "const ws_%s *x = staged + %s * %s;", w->type,
            p->vector_axis == WS_ALONG_GROUPS ? "channel" : "group",
            SIZE(w, ws_times(p->depth, p->stage.strides[CHANNEL])));
    ws_line(w->text, "ws_%s *y = result + image * %s + top * %s + (group * " I64 " + channel) * %s;", w->type,
            SIZE(w, to[IMAGE]), SIZE(w, ws_times(p->axes[0].spacing, to[ROW])), p->width,
            SIZE(w, to[CHANNEL]));
}

static int64_t tiles_in_piece(const ws_conv_blocking *p)
{
    return p->groups * p->panels * ws_ceil_div(ws_longest_piece(&p->stage.images), p->tile_images) *
           p->axes[0].grids * ws_ceil_div(ws_longest_piece(&p->stage.rows), p->axes[0].tile) *
           p->axes[1].grids * ws_ceil_div(ws_typical(p->axes[1].reading.pixels), p->axes[1].tile);
}

static void emit_piece(emitter *e)
{
    ws_writer *w = e->w;
    const ws_conv_blocking *p = &e->blocking;
    const ws_conv_axis *down = &p->axes[0], *across = &p->axes[1];
    const int64_t *staged = p->stage.strides, *to = e->kernel->strides[2];
    const ws_prefetch source = ws_start_prefetching(w, &p->stage, e->kernel, 0, tiles_in_piece(p));
    const ws_prefetch result = ws_start_prefetching(w, &p->stage, e->kernel, 2, tiles_in_piece(p));
    if (!p->panels_inside) open_panels(e);
    open_grids(e, 0, "down");
    ws_line(w->text, "const int64_t grid_rows = ws_clamp(down.pixels - top, 0, rows);");
    open_grids(e, 1, "across");
    open_tiles(e, "n", "images", p->tile_images, true);
    open_tiles(e, "i", "grid_rows", down->tile, !sticks_out(down));
    open_tiles(e, "j", "across.pixels", across->tile, !sticks_out(across));
    if (p->panels_inside) open_panels(e);
    ws_emit_prefetch(w, &source);
    ws_emit_prefetch(w, &result);
    ws_line(w->text,
            "sliding_%d_tile(x + down.x + across.x + n * %s + i * %s + j * " I64
            ", packed + down.w + across.w,",
            w->number, SIZE(w, staged[IMAGE]), SIZE(w, ws_times(down->reading.stride, staged[ROW])),
            across->reading.stride * staged[COLUMN]);
    const ws_code left =
        ws_code_of(", ws_clamp(grid_rows - i, 0, " I64 "), ws_clamp(across.pixels - j, 0, " I64 ")",
                   down->tile, across->tile);
    ws_line(w->text, "    y + down.y + across.y + n * %s + i * %s + j * %s, down.taps, across.taps%s%s);",
            SIZE(w, to[IMAGE]), SIZE(w, ws_times(down->spacing, to[ROW])),
            SIZE(w, ws_times(across->spacing, to[COLUMN])), w->varies ? left.text : "", ws_sizes_argument(w));
    ws_close_levels(w->text, 6);
}

void ws_emit_convolution(ws_writer *w, const ws_sliding_kernel *kernel)
{
    emitter e = {w, kernel, .blocking = ws_choose_conv_blocking(w, kernel)};
    const ws_conv_blocking *p = &e.blocking;
    const ws_sliding_axis *axes = kernel->sliding.axes;
    const int64_t taps = axes[0].taps * axes[1].taps, tile_elements = p->tile_vectors * w->unit.lanes;
    e.taps_outside = p->axes[0].grids * p->axes[1].grids > 1 && p->trips > 1;
    const int64_t tap_elements = tile_elements * (e.taps_outside ? p->trips : 1);
    e.trip_elements = tile_elements * (e.taps_outside ? 1 : taps);
    e.first_tap = p->axes[0].transposed ? (taps - 1) * tap_elements : 0;
    e.packed_strides[1] = p->axes[0].transposed ? -tap_elements : tap_elements;
    e.packed_strides[0] = e.packed_strides[1] * axes[1].taps;
    e.panel_elements = taps * tile_elements * p->trips;
    e.panel_channels = ws_min(p->panel_width, p->width);

    ws_line(w->text, "/* tiles of " I64 " x " I64 " x " I64 " pixels and " I64 " channels */", p->tile_images,
            p->axes[0].tile, p->axes[1].tile, e.panel_channels);
    emit_tile(&e);
    ws_open_function(w);
    emit_packing(&e);
    ws_open_pieces(w, &p->stage);
    emit_piece(&e);
    ws_close_levels(w->text, 2);
}
