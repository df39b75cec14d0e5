/* CONV_TO_WEIGHT. A register tile holds a few taps of a few x channels, by a panel of y channels, and sums
 * over a piece's pixels. */
#include "kernels/cpu/conv/microkernel.h"
#include "kernels/cpu/conv/stage.h"

enum {
    STAGE_BYTES = 64 << 10, /* grows to MAX_STAGE_BYTES with the sums, which each piece reads and writes */
    MAX_STAGE_BYTES = 384 << 10,
    MAX_TILE_VECTORS = 6,
    MAX_UNROLLED_PIXELS = 8,
};

typedef struct {
    int64_t channels, taps[2], vectors;
    int64_t pixels; /* of a row, in one trip */
    double cycles;
} tiling;

/* Sums are [group and panel][x channel, padded to whole tiles][tap down][tap across][y channel]. */
typedef struct {
    ws_writer *w;
    const ws_sliding_kernel *kernel;
    const ws_sliding_axis *axes;
    bool along_groups; /* a vector holds groups of one channel each, which then count as one group */
    int64_t groups, depth, width; /* a group's x and y channels */
    tiling tile;
    int64_t panel_width, panels, padded_depth, panel_elements;
    ws_staging stage;
    bool stages_y;
    int64_t y_strides[4]; /* as the tile reads y */
} emitter;

static void try_tiling(emitter *e, tiling t)
{
    const ws_sliding_axis *down = &e->axes[0], *across = &e->axes[1];
    int64_t rows = t.channels * t.taps[0] * t.taps[1], sums = rows * t.vectors;
    if (t.taps[0] > 1 && ws_varies(across->y_size)) return; /* the stage's rows lie apart by no constant */
    if (down->taps % t.taps[0] || across->taps % t.taps[1]) return;
    double tiles = (double)(e->groups * ws_ceil_div(e->width, t.vectors * e->w->unit.lanes) *
                            ws_ceil_div(e->depth, t.channels)) *
                   (double)(down->taps * across->taps) / (double)(t.taps[0] * t.taps[1]);
    double pixels = (double)(ws_typical(e->kernel->sliding.images) * ws_typical(down->y_size) *
                             ws_typical(across->y_size));
    for (t.pixels = 1; t.pixels <= MAX_UNROLLED_PIXELS; t.pixels++) {
        int64_t held = t.pixels * t.vectors;
        if (!ws_is_multiple(across->y_size, t.pixels) ||
            !ws_microkernel_fits(e->w, sums * t.pixels, sums, held))
            continue;
        int64_t streamed =
            t.channels * t.taps[0] * ws_positions_met(t.pixels, across->stride, t.taps[1], across->dilation);
        /* Each pixel brings new cache lines of both tensors. */
        double fetch = (double)(t.pixels * (t.vectors + t.taps[0])) * 0.15;
        t.cycles = tiles * pixels / (double)t.pixels *
                   (ws_microkernel_cycles(sums * t.pixels, sums, streamed, held) + fetch);
        if (e->tile.cycles == 0 || t.cycles < e->tile.cycles) e->tile = t;
    }
}

static void choose_tiling(emitter *e)
{
    int64_t most_vectors =
        e->along_groups ? 1 : ws_min(ws_ceil_div(e->width, e->w->unit.lanes), MAX_TILE_VECTORS);
    for (int64_t vectors = 1; vectors <= most_vectors; vectors++)
        for (int64_t channels = 1; channels <= ws_min(e->depth, WS_MAX_SUMS / vectors); channels++)
            for (int64_t across = 1; across <= ws_min(e->axes[1].taps, WS_MAX_SUMS); across++)
                for (int64_t down = 1; down <= ws_min(e->axes[0].taps, WS_MAX_SUMS / across); down++)
                    try_tiling(e, (tiling){channels, {down, across}, .vectors = vectors});
}

static ws_reading reading_of(const ws_sliding_axis *axis)
{
    return (ws_reading){axis->x_size, -axis->padding, axis->stride, (axis->taps - 1) * axis->dilation + 1,
                        axis->y_size, axis->y_size};
}

static void choose_pieces(emitter *e)
{
    const ws_sliding *s = &e->kernel->sliding;
    const int64_t panels = e->groups * e->panels, sum_bytes = panels * e->panel_elements * e->w->bytes;
    ws_staging_request request = {
        .images = s->images,
        .channels = s->x_channels,
        .source = e->kernel->strides[0],
        .banded_rows = e->kernel->banded_rows,
        .down = reading_of(&e->axes[0]),
        .across = reading_of(&e->axes[1]),
        .padded_channels = e->along_groups ? ws_round_up(s->x_channels, e->w->unit.lanes)
                                           : s->x_channels + e->padded_depth - e->depth,
        .by_vectors = e->along_groups,
        .unrolls_channels = true,
        .tile_images = 1,
        .tile_rows = 1,
        .target_bytes = ws_min(ws_max(sum_bytes / 2, STAGE_BYTES), MAX_STAGE_BYTES),
    };
    /* The tiles read a panel of y as often as they read x, so it too must stay in cache. */
    int64_t x_per_pixel = s->x_channels * e->axes[0].stride * e->axes[1].stride;
    request.target_bytes = ws_min(request.target_bytes, MAX_STAGE_BYTES * x_per_pixel / s->y_channels + 1);
    e->stage = ws_choose_staging(e->w, &request);
}

/* A panel of y is read where it lies if it is made of whole vectors, and is either dense or read once. */
static void choose_y_strides(emitter *e)
{
    const int64_t *given = e->kernel->strides[1];
    e->stages_y = given[CHANNEL] != 1 || e->width % e->panel_width || ws_varies(given[COLUMN]) ||
                  (!e->along_groups && given[COLUMN] > 2 * e->panel_width);
    int64_t row = ws_times(e->axes[1].y_size, e->panel_width);
    const int64_t staged[4] = {ws_times(ws_longest_piece(&e->stage.rows), row), 1, row, e->panel_width};
    for (int axis = 0; axis < 4; axis++)
        e->y_strides[axis] = e->stages_y ? staged[axis] : given[axis];
}

static int64_t sum_offset(const emitter *e, int64_t channel, int64_t down, int64_t across)
{
    return ((channel * e->axes[0].taps + down) * e->axes[1].taps + across) * e->panel_width;
}

static int64_t tap_offset(const emitter *e, int64_t channel, int64_t down, int64_t across)
{
    const int64_t *staged = e->stage.strides;
    return ws_plus(channel * staged[CHANNEL] + across * e->axes[1].dilation * staged[COLUMN],
                   ws_times(down * e->axes[0].dilation, staged[ROW]));
}

static int64_t offset_of_row(const emitter *e, int row,
                             int64_t (*offset)(const emitter *, int64_t, int64_t, int64_t))
{
    const int64_t *taps = e->tile.taps;
    return offset(e, row / taps[1] / taps[0], row / taps[1] % taps[0], row % taps[1]);
}

static void emit_tile(emitter *e)
{
    ws_writer *w = e->w;
    ws_text *text = w->text;
    const tiling *t = &e->tile;
    const int64_t *staged = e->stage.strides, pixel_stride = e->axes[1].stride * staged[COLUMN];
    const ws_tile tile =
        ws_tile_of(w->dtype, w->unit.lanes, t->channels * t->taps[0] * t->taps[1], e->panel_width);
    ws_microkernel micro = {.streams_vectors = e->along_groups, .spread = 1};
    for (int row = 0; row < tile.rows; row++)
        for (int64_t pixel = 0; pixel < t->pixels; pixel++)
            for (int vector = 0; vector < tile.vectors; vector++)
                micro.terms[micro.count++] =
                    (ws_tile_term){row, vector, offset_of_row(e, row, tap_offset) + pixel * pixel_stride,
                                   pixel * e->y_strides[COLUMN] + (int64_t)vector * tile.lanes};

    ws_open(text,
            "WS_ROUTINE void sliding_%d_tile(const ws_%s *x, const ws_%s *y, ws_%s *sums, int64_t images, "
            "int64_t rows, int add%s)",
            w->number, w->type, w->type, w->type, ws_sizes_parameter(w));
    ws_tile_declare(text, &tile);
    ws_open(text, "for (int64_t n = 0; n < images; n++)");
    ws_open(text, "for (int64_t i = 0; i < rows; i++)");
    ws_open_count(w, "j", ws_whole_parts(e->axes[1].y_size, t->pixels));
    ws_line(text, "const ws_%s *xs = x + n * %s + i * %s + j * " I64 ";", w->type, SIZE(w, staged[IMAGE]),
            SIZE(w, ws_times(e->axes[0].stride, staged[ROW])), t->pixels * pixel_stride);
    ws_line(text, "const ws_%s *ys = y + n * %s + i * %s + j * " I64 ";", w->type,
            SIZE(w, e->y_strides[IMAGE]), SIZE(w, e->y_strides[ROW]), t->pixels * e->y_strides[COLUMN]);
    ws_line(text, "WS_KEEP_ADDRESS(xs);");
    ws_emit_microkernel(w, &micro, "xs", "ys");
    ws_close_levels(w->text, 3);
    ws_open(text, "if (add)");
    for (int row = 0; row < tile.rows; row++)
        for (int vector = 0; vector < tile.vectors; vector++)
            ws_line(
                text, "c%d_%d += %s;", row, vector,
                ws_tile_load(&tile, ws_code_of("sums + " I64, offset_of_row(e, row, sum_offset)).text, vector)
                    .text);
    ws_close(text);
    for (int row = 0; row < tile.rows; row++)
        for (int vector = 0; vector < tile.vectors; vector++)
            ws_tile_store(text, &tile, ws_code_of("sums + " I64, offset_of_row(e, row, sum_offset)).text,
                          vector, ws_code_of("c%d_%d", row, vector).text);
    ws_close(text);
}

/* Declares the panel's group, and its `channels` from `channel` on among all of y's. */
static void declare_panel(emitter *e)
{
    ws_line(e->w->text, "const int64_t group = panel / " I64 ", within = panel %% " I64 " * " I64 ";",
            e->panels, e->panels, e->panel_width);
    ws_line(e->w->text,
            "const int64_t channel = group * " I64 " + within, channels = ws_clamp(" I64 " - within, 0, " I64
            ");",
            e->width, e->width, e->panel_width);
    ws_line(e->w->text, "ws_%s *sums = panels + panel * " I64 ";", e->w->type, e->panel_elements);
}

static void emit_panel(emitter *e, const ws_prefetch *operands)
{
    ws_writer *w = e->w;
    const int64_t *given = e->kernel->strides[1], *taps = e->tile.taps;
    declare_panel(e);
    ws_line(w->text, "const ws_%s *y = b + image * %s + top * %s + channel * %s;", w->type,
            SIZE(w, given[IMAGE]), SIZE(w, given[ROW]), SIZE(w, given[CHANNEL]));
    if (e->stages_y) {
        const ws_copy_axis axes[] = {{1, "images", e->y_strides[IMAGE], given[IMAGE]},
                                     {1, "rows", e->y_strides[ROW], given[ROW]},
                                     {e->axes[1].y_size, NULL, e->y_strides[COLUMN], given[COLUMN]},
                                     {1, "channels", 1, given[CHANNEL]}};
        ws_emit_box_copy(w, "staged_y", "y", axes, 4, false);
    }
    ws_line(w->text, "const ws_%s *x = staged + %s * " I64 ";", w->type,
            e->along_groups ? "channel" : "group", tap_offset(e, e->depth, 0, 0));
    ws_open_count(w, "k", e->padded_depth / e->tile.channels);
    ws_open_count(w, "i", e->axes[0].taps / taps[0]);
    ws_open_count(w, "j", e->axes[1].taps / taps[1]);
    ws_emit_prefetch(w, &operands[0]);
    ws_emit_prefetch(w, &operands[1]);
    ws_line(w->text, "sliding_%d_tile(x + k * " I64 " + i * %s + j * " I64 ", %s,", w->number,
            tap_offset(e, e->tile.channels, 0, 0), SIZE(w, tap_offset(e, 0, taps[0], 0)),
            tap_offset(e, 0, 0, taps[1]), e->stages_y ? "staged_y" : "y");
    ws_line(w->text, "    sums + k * " I64 " + i * " I64 " + j * " I64 ", images, rows, piece > 0%s);",
            sum_offset(e, e->tile.channels, 0, 0), sum_offset(e, 0, taps[0], 0), sum_offset(e, 0, 0, taps[1]),
            ws_sizes_argument(w));
    ws_close_levels(w->text, 3);
}

static void emit_sums(emitter *e)
{
    ws_writer *w = e->w;
    ws_declare_scratch(w, "panels", e->groups * e->panels * e->panel_elements);
    if (e->stages_y) {
        int64_t elements = ws_times(ws_longest_piece(&e->stage.images), e->y_strides[IMAGE]);
        ws_declare_scratch(w, "staged_y", elements);
        if (e->width % e->panel_width)
            ws_line(w->text, "__builtin_memset(staged_y, 0, %s);", SIZE(w, ws_times(elements, w->bytes)));
    }
    ws_open_pieces(w, &e->stage);
    const tiling *t = &e->tile;
    int64_t tiles =
        e->groups * e->panels * e->panel_elements / (e->panel_width * t->channels * t->taps[0] * t->taps[1]);
    ws_prefetch operands[2];
    for (int place = 0; place < 2; place++)
        operands[place] = ws_start_prefetching(w, &e->stage, e->kernel, place, tiles);
    ws_open_count(w, "panel", e->groups * e->panels);
    emit_panel(e, operands);
    ws_close_levels(w->text, 2);
}

static void emit_unpacking(emitter *e)
{
    const int64_t *to = e->kernel->strides[2];
    const ws_copy_axis axes[] = {{1, "channels", to[0], 1},
                                 {e->depth, NULL, to[1], sum_offset(e, 1, 0, 0)},
                                 {e->axes[0].taps, NULL, to[2], sum_offset(e, 0, 1, 0)},
                                 {e->axes[1].taps, NULL, to[3], sum_offset(e, 0, 0, 1)}};
    ws_open_count(e->w, "panel", e->groups * e->panels);
    declare_panel(e);
    ws_emit_box_copy(e->w, ws_code_of("result + channel * %s", SIZE(e->w, to[0])).text, "sums", axes, 4,
                     e->kernel->accumulate);
    ws_close(e->w->text);
}

void ws_emit_weight_gradient(ws_writer *w, const ws_sliding_kernel *kernel)
{
    const ws_sliding *s = &kernel->sliding;
    emitter e = {w,
                 kernel,
                 s->axes,
                 .groups = s->groups,
                 .depth = s->x_channels / s->groups,
                 .width = s->y_channels / s->groups};
    e.along_groups = e.depth == 1 && e.width == 1;
    if (e.along_groups) {
        e.width = e.groups;
        e.groups = 1;
    }
    choose_tiling(&e);
    e.panel_width = e.tile.vectors * w->unit.lanes;
    e.panels = ws_ceil_div(e.width, e.panel_width);
    e.padded_depth = ws_round_up(e.depth, e.tile.channels);
    e.panel_elements = sum_offset(&e, e.padded_depth, 0, 0);
    choose_pieces(&e);
    choose_y_strides(&e);
    ws_line(w->text,
            "/* tiles of " I64 " x " I64 " taps and " I64 " x " I64 " channels, " I64 " pixels at a time */",
            e.tile.taps[0], e.tile.taps[1], e.tile.channels, e.panel_width, e.tile.pixels);
    emit_tile(&e);
    ws_open_function(w);
    emit_sums(&e);
    emit_unpacking(&e);
    ws_close(w->text);
}
