/* The three convolutions of a wide, unstrided 3 x 3 layer, with 16 multiplications for each 36. A few strips
 * of patches at a time are spread over 16 planes, each plane is one matrix product, and the results are
 * gathered. prelude/winograd.h has the transforms. */
#include "kernels/cpu/conv/writer.h"

extern const char ws_prelude_winograd[];

enum {
    PLANES = 16,
    NEAR_BYTES = 32 << 10, /* a larger plane of weights is cut into panels */
    FAR_BYTES = 1 << 20,   /* and larger weights into bands */
    NARROWEST_BAND = 64,
    FEWEST_PATCHES = 12, /* in a product; with fewer, loading the weights shows */
    MOST_PATCHES = 128,
    WEIGHT_ROWS = 16, /* are transposed at a time */
};

typedef struct {
    ws_writer *w;
    const ws_sliding_kernel *kernel;
    int64_t depth, width;        /* the channels of operand a, and of the other images */
    int64_t source[2], sizes[2]; /* their heights and widths */
    int64_t padding[2];
    int64_t bands;          /* each of `width` channels */
    int64_t across, strips; /* patches in a strip, and strips in all */
    int64_t chunk;          /* strips at a time */
    ws_routine products[2]; /* for a whole chunk, and for the last */
} emitter;

static emitter start_emitter(ws_writer *w, const ws_sliding_kernel *kernel)
{
    const ws_sliding *s = &kernel->sliding;
    const bool transposed = s->op == WS_CONV_TO_INPUT;
    emitter e = {w, kernel, .depth = transposed ? s->y_channels : s->x_channels,
                 .width = transposed ? s->x_channels : s->y_channels};
    for (int i = 0; i < 2; i++) {
        e.source[i] = transposed ? s->axes[i].y_size : s->axes[i].x_size;
        e.sizes[i] = transposed ? s->axes[i].x_size : s->axes[i].y_size;
        e.padding[i] = transposed ? 2 - s->axes[i].padding : s->axes[i].padding;
    }
    e.across = ws_parts(e.sizes[1], 2);
    e.strips = ws_times(s->images, ws_parts(e.sizes[0], 2));
    return e;
}

/* Operand b of a weight's gradient, or else the result. */
static int other_images(const ws_sliding_kernel *kernel)
{
    return kernel->sliding.op == WS_CONV_TO_WEIGHT ? 1 : 2;
}

bool ws_suits_winograd(ws_writer *w, const ws_sliding_kernel *kernel)
{
    const emitter e = start_emitter(w, kernel);
    if (!kernel->may_transform || e.depth % w->unit.lanes || e.width % w->unit.lanes ||
        kernel->strides[0][CHANNEL] != 1 || kernel->strides[other_images(kernel)][CHANNEL] != 1)
        return false;
    /* In cycles, times the lanes. */
    const double pairs = (double)e.depth * (double)e.width,
                 patches = (double)ws_typical(e.strips) * (double)ws_typical(e.across);
    const double pixels = (double)ws_typical(kernel->sliding.images) * (double)ws_typical(e.sizes[0]) *
                          (double)ws_typical(e.sizes[1]);
    return patches * (9.5 * pairs + 30 * (double)(e.depth + e.width)) + 60 * pairs < pixels * 5.2 * pairs;
}

/* An odd number of cache lines, so that the planes share no cache sets. */
static int64_t plane_for(int64_t elements)
{
    const int64_t line = WS_LINE_BYTES / (int64_t)sizeof(float);
    return ws_plus(ws_times(ws_whole_parts(ws_parts(elements, line), 2), 2 * line), line);
}

/* Each chunk reads all 16 planes of weights, so larger weights need more patches in a chunk to repay that. */
static void choose_chunk(emitter *e, int64_t fewest)
{
    const int64_t patches = ws_min(ws_max(fewest, (e->depth + e->width) / 10), MOST_PATCHES);
    const int64_t chunks = ws_larger(ws_whole_parts(e->strips, ws_parts(patches, e->across)), 1);
    e->chunk = ws_parts(e->strips, chunks);
}

/* Emits the products for a whole chunk and for the last. `patches` points at the size in `gemm` that counts
 * them. Where that varies, the last is given the typical size of the others, so that they share a function.
 */
static void require_gemms(emitter *e, ws_gemm *gemm, int64_t *patches)
{
    ws_writer *w = e->w;
    const int64_t last =
        ws_minus(e->strips, ws_times(ws_whole_parts(ws_minus(e->strips, 1), e->chunk), e->chunk));
    const int64_t whole = ws_times(e->chunk, e->across);
    gemm->calls = PLANES * ws_typical(ws_parts(e->strips, e->chunk));
    for (int i = 0; i < 2; i++) {
        *patches = i ? ws_like(ws_times(last, e->across), whole) : whole;
        e->products[i] = ws_emit_gemm(w->text, w->set, gemm);
        w->scratch_bytes = ws_larger(w->scratch_bytes, e->products[i].scratch_bytes);
    }
}

static void emit_product(emitter *e, ws_code operands)
{
    ws_emit_either_gemm(e->w, ws_code_of("end < %s", SIZE(e->w, e->strips)).text, e->products, operands.text);
}

static void declare_patches(emitter *e, int place)
{
    const int64_t *strides = e->kernel->strides[place], *sizes = place ? e->sizes : e->source;
    const ws_code top = ws_code_of("%s - " I64, e->kernel->banded_rows ? "first_row" : "0", e->padding[0]);
    ws_writer *w = e->w;
    ws_line(w->text, "const ws_patches %s_patches = {" I64 ", %s, %s, %s, %s, %s, %s, " I64 ", %s, %s};",
            ws_place_name(place), place ? e->width : e->depth, SIZE(w, sizes[0]), SIZE(w, sizes[1]),
            SIZE(w, strides[IMAGE]), SIZE(w, strides[ROW]), SIZE(w, strides[COLUMN]), place ? "0" : top.text,
            place ? 0 : -e->padding[1], SIZE(w, ws_parts(e->sizes[0], 2)), SIZE(w, e->across));
}

static int64_t row_elements(const emitter *e, int place)
{
    return ws_plus(ws_extent((place ? e->sizes : e->source)[1], e->kernel->strides[place][COLUMN]),
                   place ? e->width : e->depth);
}

static void open_chunks(emitter *e)
{
    ws_writer *w = e->w;
    const int other = other_images(e->kernel);
    const int64_t zeros = ws_larger(row_elements(e, 0), other == 1 ? row_elements(e, 1) : 0);
    ws_declare_scratch(w, "zeros", zeros);
    ws_line(w->text, "__builtin_memset(zeros, 0, %s);", SIZE(w, ws_times(zeros, w->bytes)));
    declare_patches(e, 0);
    declare_patches(e, other);
    ws_open(w->text, "for (int64_t strip = 0; strip < %s; strip += %s)", SIZE(w, e->strips),
            SIZE(w, e->chunk));
    ws_line(w->text, "const int64_t end = ws_clamp(strip + %s, 0, %s);", SIZE(w, e->chunk),
            SIZE(w, e->strips));
}

/* Fetches the two rows that each of the next chunk's strips adds, in `shares` calls of the code returned. */
static ws_code start_fetching(emitter *e, int place, int64_t shares)
{
    const char *name = ws_place_name(place);
    const int64_t *strides = e->kernel->strides[place];
    const int64_t lines = ws_ceil_div((place ? e->width : e->depth) * e->w->bytes, WS_LINE_BYTES);
    ws_line(e->w->text,
            "ws_ahead %s_ahead = {(uintptr_t)%s + 4 * (ws_strip_offset(&%s_patches, end) + %s), 0};", name,
            name, name, SIZE(e->w, place ? 0 : ws_times(2, strides[ROW])));
    return ws_code_of("ws_fetch(&%s_ahead, %s, " I64 ", %s);", name,
                      SIZE(e->w, ws_parts(ws_times(ws_times(e->chunk, e->across), 4 * lines), shares)), lines,
                      SIZE(e->w, ws_times(strides[COLUMN], e->w->bytes)));
}

/* Opens a loop over `count` products, numbered by `n`. */
static void open_products(emitter *e, int64_t count)
{
    const ws_code fetches[] = {start_fetching(e, 0, count),
                               start_fetching(e, other_images(e->kernel), count)};
    ws_open_count(e->w, "n", count);
    ws_line(e->w->text, "%s %s", fetches[0].text, fetches[1].text);
}

/* Opens the function, and a loop that moves b and the result along their channels. */
static void open_bands(emitter *e)
{
    const ws_op op = e->kernel->sliding.op;
    const int64_t weight = e->kernel->strides[op == WS_CONV_TO_WEIGHT ? 2 : 1][op == WS_CONV_TO_INPUT];
    ws_open_function(e->w);
    ws_open(e->w->text, "for (int band = 0; band < " I64 "; band++)", e->bands);
    ws_line(e->w->text, "if (band) b += %s, result += %s;",
            SIZE(e->w, ws_times(e->width, op == WS_CONV_TO_WEIGHT ? 1 : weight)),
            SIZE(e->w, ws_times(e->width, op == WS_CONV_TO_WEIGHT ? weight : 1)));
}

static void open_weight_rows(emitter *e)
{
    ws_open(e->w->text, "for (int64_t row = 0; row < " I64 "; row += %d)", e->depth, WEIGHT_ROWS);
    ws_line(e->w->text, "const int64_t rows = ws_clamp(" I64 " - row, 0, %d);", e->depth, WEIGHT_ROWS);
}

/* The weights' planes are [panel][source channel][result channel in the panel]. */
static void emit_weights(emitter *e, int64_t panel, int64_t plane)
{
    ws_writer *w = e->w;
    const bool transposed = e->kernel->sliding.op == WS_CONV_TO_INPUT;
    const int64_t *from = e->kernel->strides[1], source = from[!transposed], result = from[transposed];
    const ws_copy_axis axes[] = {{1, "rows", 9 * panel, source},
                                 {3, NULL, 3 * panel, from[2]},
                                 {3, NULL, panel, from[3]},
                                 {panel, NULL, 1, result}};
    ws_declare_scratch(w, "taps", panel * WEIGHT_ROWS * 9);
    ws_declare_scratch(w, "weights", PLANES * plane);
    for (int level = 0; level < 2; level++) {
        if (level == (ws_typical(source) > ws_typical(result))) /* so the weights are read in order */
            ws_open(w->text, "for (int64_t channel = 0; channel < " I64 "; channel += " I64 ")", e->width,
                    panel);
        else
            open_weight_rows(e);
    }
    ws_emit_box_copy(w, "taps",
                     ws_code_of("b + row * %s + channel * %s", SIZE(w, source), SIZE(w, result)).text, axes,
                     4, false);
    ws_line(w->text,
            "ws_spread_weights(weights + channel * " I64 " + row * " I64 ", " I64 ", taps, " I64
            ", rows, " I64 ");",
            e->depth, panel, plane, transposed ? -panel : panel, panel);
    ws_close_levels(w->text, 2);
}

/* Large weights are cut as a product would pack them, one register tile wide. */
static int64_t choose_panel(const emitter *e)
{
    const ws_vector_unit unit = e->w->unit;
    if (e->depth * e->width * e->w->bytes <= NEAR_BYTES) return e->width;
    int64_t vectors = unit.registers / 8;
    while (e->width % (vectors * unit.lanes))
        vectors--;
    return vectors * unit.lanes;
}

/* The gradient of an input takes the taps in reverse. */
static void emit_plain_sums(const emitter *e)
{
    const bool transposed = e->kernel->sliding.op == WS_CONV_TO_INPUT;
    const int64_t *from = e->kernel->strides[1], sign = transposed ? -1 : 1;
    ws_writer *w = e->w;
    ws_line(w->text,
            "ws_sum_result(result, &result_patches, a, &a_patches, b + %s, (const int64_t[]){%s, %s, %s, "
            "%s}, strip, end);",
            SIZE(w, transposed ? ws_times(2, ws_plus(from[2], from[3])) : 0), SIZE(w, from[!transposed]),
            SIZE(w, from[transposed]), SIZE(w, sign * from[2]), SIZE(w, sign * from[3]));
}

/* Each plane's product overwrites the plane before it, which halves what must stay in cache. */
static void emit_images(emitter *e)
{
    ws_writer *w = e->w;
    choose_chunk(e, FEWEST_PATCHES);
    const int64_t panel = choose_panel(e), panels = e->width / panel,
                  weights = plane_for(e->depth * e->width);
    const int64_t plane = plane_for(ws_times(ws_times(e->chunk, e->across), ws_max(e->depth, e->width)));
    ws_gemm gemm = {WS_F32, 0, panel, e->depth, {e->depth, 1}, {panel, 1}, .c = {e->width, 1}};
    require_gemms(e, &gemm, &gemm.m);
    open_bands(e);
    emit_weights(e, panel, weights);
    ws_declare_scratch(w, "planes", ws_times(PLANES + 1, plane));
    open_chunks(e);
    ws_line(w->text, "ws_spread_source(planes + %s, %s, a, &a_patches, strip, end, zeros);", SIZE(w, plane),
            SIZE(w, plane));
    open_products(e, PLANES * panels);
    ws_line(w->text, "const int64_t channel = n %% " I64 " * " I64 ", number = n / " I64 ";", panels, panel,
            panels);
    emit_product(e, ws_code_of("planes + (number + 1) * %s, weights + number * " I64 " + channel * " I64
                               ", planes + number * %s + channel",
                               SIZE(w, plane), weights, e->depth, SIZE(w, plane)));
    ws_close(w->text);
    ws_line(w->text, "if (ws_gather_result(result, planes, %s, &result_patches, strip, end)) continue;",
            SIZE(w, plane));
    emit_plain_sums(e);
    ws_close_levels(w->text, 3);
}

static void emit_weight_gradient(emitter *e)
{
    ws_writer *w = e->w;
    choose_chunk(e, 2 * (int64_t)FEWEST_PATCHES);
    const int64_t *to = e->kernel->strides[2], patches = ws_times(e->chunk, e->across);
    const int64_t xs = plane_for(ws_times(patches, e->depth)), ys = plane_for(ws_times(patches, e->width)),
                  sums = plane_for(e->depth * e->width);
    ws_gemm gemm = {WS_F32,        e->depth,      e->width,           0,
                    {1, e->depth}, {e->width, 1}, .c = {e->width, 1}, .accumulate = e->chunk != e->strips};
    require_gemms(e, &gemm, &gemm.k);
    open_bands(e);
    ws_declare_scratch(w, "xs", ws_times(PLANES, xs));
    ws_declare_scratch(w, "ys", ws_times(PLANES, ys));
    ws_declare_scratch(w, "sums", PLANES * sums);
    ws_declare_scratch(w, "taps", e->width * WEIGHT_ROWS * 9);
    if (gemm.accumulate) ws_line(w->text, "__builtin_memset(sums, 0, " I64 ");", PLANES * sums * w->bytes);
    open_chunks(e);
    ws_line(w->text, "ws_spread_source(xs, %s, a, &a_patches, strip, end, zeros);", SIZE(w, xs));
    ws_line(w->text, "ws_spread_result(ys, %s, b, &b_patches, strip, end, zeros);", SIZE(w, ys));
    open_products(e, PLANES);
    emit_product(e, ws_code_of("xs + n * %s, ys + n * %s, sums + n * " I64, SIZE(w, xs), SIZE(w, ys), sums));
    ws_close_levels(w->text, 2);

    const ws_copy_axis axes[] = {{e->width, NULL, to[0], 1},
                                 {1, "rows", to[1], 9 * e->width},
                                 {3, NULL, to[2], 3 * e->width},
                                 {3, NULL, to[3], e->width}};
    open_weight_rows(e);
    ws_open(w->text, "if (!ws_gather_weights(taps, sums + row * " I64 ", " I64 ", rows, " I64 "))", e->width,
            sums, e->width);
    ws_line(w->text, "ws_sum_weights(taps, a + row, &a_patches, b, &b_patches, %s, rows);",
            SIZE(w, e->strips));
    ws_close(w->text);
    ws_emit_box_copy(w, ws_code_of("result + row * %s", SIZE(w, to[1])).text, "taps", axes, 4,
                     e->kernel->accumulate);
    ws_close_levels(w->text, 3);
}

/* Weights that would not stay in cache once spread are taken a band of result channels at a time. */
static int64_t count_bands(const emitter *e)
{
    int64_t bands = 1;
    while (PLANES * e->depth * (e->width / bands) * e->w->bytes > FAR_BYTES &&
           e->width / bands % (2 * (int64_t)e->w->unit.lanes) == 0 &&
           e->width / bands >= 2 * (int64_t)NARROWEST_BAND)
        bands *= 2;
    return bands;
}

void ws_emit_winograd(ws_writer *w, const ws_sliding_kernel *kernel)
{
    emitter e = start_emitter(w, kernel);
    e.bands = count_bands(&e);
    e.width /= e.bands;
    if (!w->set->has_winograd) ws_print(w->text, "%s\n", ws_prelude_winograd);
    w->set->has_winograd = true;
    (kernel->sliding.op == WS_CONV_TO_WEIGHT ? emit_weight_gradient : emit_images)(&e);
}
