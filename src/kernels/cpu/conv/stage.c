#include "kernels/cpu/conv/stage.h"

enum {
    MAX_PLANAR_CHANNELS = 4,    /* so few are staged as they lie, without a transposition */
    ALIASING_BYTES = 512,       /* pixels that lie a multiple of this apart compete for a few cache sets */
    PREFETCHED_BYTES = 8 << 10, /* a smaller piece is not worth prefetching */
    MAX_PREFETCHED_LINES = 128,
};

static int64_t span(const ws_reading *reading, int64_t pixels)
{
    return ws_plus(ws_extent(pixels, reading->stride), reading->reach);
}

static bool is_inside(const ws_reading *reading, int64_t pixels)
{
    return reading->start >= 0 &&
           ws_is_surely_below(ws_plus(span(reading, pixels), reading->start - 1), reading->size);
}

static bool rows_are_inside(const ws_staging_request *r)
{
    return is_inside(&r->down, r->banded_rows ? r->banded_rows : r->down.pixels);
}

static bool needs_no_copy(const ws_writer *w, const ws_staging_request *r)
{
    /* A microkernel's offsets are constants. */
    if (r->must_copy || ws_varies(r->source[COLUMN]) ||
        (ws_varies(r->source[ROW]) && !ws_varies(r->across.pixels)) ||
        (ws_varies(r->source[IMAGE]) && r->tile_images > 1))
        return false;
    return rows_are_inside(r) && is_inside(&r->across, r->across.pixels) &&
           r->padded_channels == r->channels && r->source[CHANNEL] == 1 &&
           r->source[COLUMN] * r->across.stride * w->bytes % ALIASING_BYTES;
}

ws_staging ws_choose_staging(const ws_writer *w, const ws_staging_request *r)
{
    ws_staging stage = {.request = *r};
    int64_t columns = span(&r->across, r->across.pixels), pixel = r->padded_channels;
    if (pixel * w->bytes % ALIASING_BYTES == 0) pixel += 64 / w->bytes;
    bool planar = !r->by_vectors && r->channels <= MAX_PLANAR_CHANNELS && r->source[CHANNEL] != 1 &&
                  !(r->unrolls_channels && ws_varies(columns));
    stage.strides[CHANNEL] = planar ? columns : 1;
    stage.strides[COLUMN] = planar ? 1 : pixel;
    stage.strides[ROW] = ws_times(columns, pixel);

    const int64_t rows = ws_typical(r->down.pixels), images = ws_typical(r->images);
    int64_t image_bytes = span(&r->down, rows) * ws_typical(stage.strides[ROW]) * w->bytes;
    int64_t pieces = ws_ceil_div(images * image_bytes, r->target_bytes);
    stage.images = ws_cut_into(r->images, r->images, r->tile_images, pieces);
    /* Neighbouring bands stage the same rows again, so none is much thinner than their overlap. */
    int64_t chunks = stage.images.each ? ws_ceil_div(images, stage.images.each) : stage.images.pieces;
    int64_t bands = ws_min(ws_ceil_div(pieces, chunks), ws_ceil_div(rows * r->down.stride, r->down.reach));
    stage.rows = ws_cut_into(r->down.pixels, r->down.least_pixels, r->tile_rows, bands);

    stage.strides[IMAGE] = ws_times(span(&r->down, ws_longest_piece(&stage.rows)), stage.strides[ROW]);
    stage.elements = ws_times(ws_longest_piece(&stage.images), stage.strides[IMAGE]);
    stage.in_place = needs_no_copy(w, r);
    for (int axis = 0; stage.in_place && axis < 4; axis++)
        stage.strides[axis] = r->source[axis];
    return stage;
}

static int64_t first_column(const ws_reading *across)
{
    return ws_max(-across->start, 0);
}

static int64_t last_column(const ws_reading *across)
{
    return ws_smaller(span(across, across->pixels), ws_minus(across->size, across->start));
}

/* Nothing else is ever written beside the rows, so those zeros are written once. */
static void emit_margins(ws_writer *w, const ws_staging *stage)
{
    const ws_staging_request *r = &stage->request;
    const int64_t columns = span(&r->across, r->across.pixels), left = first_column(&r->across),
                  right = last_column(&r->across);
    const int64_t pixel = stage->strides[COLUMN];
    if (r->padded_channels > r->channels || ws_either_varies(right, columns) || right <= left) {
        ws_line(w->text, "__builtin_memset(staged, 0, %s);", SIZE(w, ws_times(stage->elements, w->bytes)));
    } else if (right - left < columns) {
        ws_open(w->text, "for (ws_%s *row = staged; row < staged + " I64 "; row += " I64 ")", w->type,
                stage->elements, columns * pixel);
        ws_line(w->text, "__builtin_memset(row, 0, " I64 ");", left * pixel * w->bytes);
        ws_line(w->text, "__builtin_memset(row + " I64 ", 0, " I64 ");", right * pixel,
                (columns - right) * pixel * w->bytes);
        ws_close(w->text);
    }
}

static void emit_staging(ws_writer *w, const ws_staging *stage)
{
    ws_text *text = w->text;
    const ws_staging_request *r = &stage->request;
    const int64_t *to = stage->strides, *from = r->source;
    const int64_t left = first_column(&r->across),
                  columns = ws_larger(ws_minus(last_column(&r->across), left), 0);
    if (!columns) return;
    ws_line(text, "const int64_t height = (rows - 1) * " I64 " + " I64 ";", r->down.stride, r->down.reach);
    ws_line(text,
            "const int64_t low = ws_clamp(-start, 0, height), high = ws_clamp(%s - start, low, height);",
            SIZE(w, r->down.size));
    ws_open(text, "for (int64_t n = 0; n < images; n++)");
    ws_line(text, "ws_%s *plane = staged + n * %s;", w->type, SIZE(w, to[IMAGE]));
    const ws_code row_bytes = ws_size_code(&w->list, ws_times(to[ROW], w->bytes));
    if (r->down.start < 0) ws_line(text, "__builtin_memset(plane, 0, low * %s);", row_bytes.text);
    if (!rows_are_inside(r))
        ws_line(text, "__builtin_memset(plane + high * %s, 0, (height - high) * %s);", SIZE(w, to[ROW]),
                row_bytes.text);
    const ws_copy_axis axes[] = {{1, "high - low", to[ROW], from[ROW]},
                                 {columns, NULL, to[COLUMN], from[COLUMN]},
                                 {r->channels, NULL, to[CHANNEL], from[CHANNEL]}};
    ws_emit_box_copy(w, ws_code_of("plane + low * %s + " I64, SIZE(w, to[ROW]), left * to[COLUMN]).text,
                     ws_code_of("a + (image + n) * %s + (start + low) * %s + %s", SIZE(w, from[IMAGE]),
                                SIZE(w, from[ROW]), SIZE(w, ws_times(r->across.start + left, from[COLUMN])))
                         .text,
                     axes, 3, false);
    ws_close(text);
}

void ws_open_pieces(ws_writer *w, const ws_staging *stage)
{
    const ws_staging_request *r = &stage->request;
    if (!stage->in_place) {
        ws_declare_scratch(w, "staged", stage->elements);
        emit_margins(w, stage);
    }
    ws_open_count(w, "piece", ws_times(stage->images.pieces, stage->rows.pieces));
    ws_line(w->text, "const int64_t chunk = piece / %s, band = piece %% %s;", SIZE(w, stage->rows.pieces),
            SIZE(w, stage->rows.pieces));
    ws_declare_piece(w, &stage->images, "chunk", "image", "images");
    ws_declare_piece(w, &stage->rows, "band", "top", "rows");
    ws_line(w->text, "const int64_t start = (%s) * " I64 " + " I64 ";",
            r->banded_rows ? "first_row + top" : "top", r->down.stride, r->down.start);
    if (stage->in_place)
        ws_line(w->text, "const ws_%s *staged = a + image * %s + start * %s + " I64 ";", w->type,
                SIZE(w, r->source[IMAGE]), SIZE(w, r->source[ROW]), r->across.start * r->source[COLUMN]);
    else
        emit_staging(w, stage);
}

ws_prefetch ws_start_prefetching(ws_writer *w, const ws_staging *stage, const ws_sliding_kernel *kernel,
                                 int place, int64_t calls)
{
    const char *name = ws_place_name(place);
    const ws_shape shape = ws_sliding_shape(&kernel->sliding, ws_sliding_role_of(kernel->sliding.op, place));
    const int64_t *strides = kernel->strides[place], *sizes = shape.sizes;
    const int64_t row = ws_times(sizes[COLUMN], sizes[CHANNEL]);
    bool dense = strides[CHANNEL] == 1 && (sizes[COLUMN] == 1 || strides[COLUMN] == sizes[CHANNEL]) &&
                 strides[ROW] == row;
    const ws_reading *down = &stage->request.down;
    const int64_t stride =
        place == 0 ? down->stride : ws_ceil_div(ws_typical(sizes[ROW]), ws_typical(down->pixels));
    int64_t bytes = ws_longest_piece(&stage->images) * ws_longest_piece(&stage->rows) * stride *
                    ws_typical(row) * w->bytes;
    if (!dense || bytes < PREFETCHED_BYTES) return (ws_prefetch){name, 0};
    ws_line(w->text,
            "uintptr_t %s_ahead = (uintptr_t)(%s + (image + images - 1) * %s + ws_clamp(%s + rows * " I64
            ", 0, %s) * %s);",
            name, name, SIZE(w, strides[IMAGE]), place == 0 ? "start" : ws_code_of("top * " I64, stride).text,
            stride, SIZE(w, sizes[ROW]), SIZE(w, row));
    return (ws_prefetch){name, ws_min(ws_ceil_div(bytes / 64, calls), MAX_PREFETCHED_LINES)};
}

void ws_emit_prefetch(ws_writer *w, const ws_prefetch *tensor)
{
    if (tensor->lines)
        ws_line(w->text, "ws_prefetch_lines(&%s_ahead, " I64 ");", tensor->name, tensor->lines);
}
