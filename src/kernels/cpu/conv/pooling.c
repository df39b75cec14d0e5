/* MAX_POOL and MAX_UNPOOL, a vector of channels at a time. The gradient finds each window's greatest again,
 * which is cheaper than storing and loading its place. */
#include "kernels/cpu/conv/writer.h"

enum { MAX_LANES = 16, MAX_UNROLLED_TAPS = 9 };

typedef struct {
    ws_writer *w;
    const ws_sliding_kernel *kernel;
    const ws_sliding_axis *axes;
} emitter;

static bool is_always_inside(const ws_sliding_axis *axis)
{
    return !axis->padding && ws_is_surely_below(ws_plus(ws_extent(axis->y_size, axis->stride),
                                                        (axis->taps - 1) * axis->dilation),
                                                axis->x_size);
}

static ws_code address(const emitter *e, int place, const char *row, const char *column)
{
    const int64_t *strides = e->kernel->strides[place];
    return ws_code_of("%s + image * %s + c * %s + %s * %s + %s * %s", ws_place_name(place),
                      SIZE(e->w, strides[IMAGE]), SIZE(e->w, strides[CHANNEL]), row, SIZE(e->w, strides[ROW]),
                      column, SIZE(e->w, strides[COLUMN]));
}

static ws_code load(const emitter *e, int place, const char *row, const char *column)
{
    int64_t stride = e->kernel->strides[place][CHANNEL];
    const ws_code at = address(e, place, row, column);
    return stride == 1
               ? ws_code_of("ws_load_first_%s(%s, lanes)", e->w->type, at.text)
               : ws_code_of("ws_load_strided_%s(%s, %s, lanes)", e->w->type, at.text, SIZE(e->w, stride));
}

static void emit_store(const emitter *e, const char *row, const char *column, const char *value)
{
    int64_t stride = e->kernel->strides[2][CHANNEL];
    const ws_code at = address(e, 2, row, column);
    if (stride == 1)
        ws_line(e->w->text, "ws_store_first_%s(%s, %s, lanes);", e->w->type, at.text, value);
    else
        ws_line(e->w->text, "ws_store_strided_%s(%s, %s, %s, lanes);", e->w->type, at.text,
                SIZE(e->w, stride), value);
}

static void open_channels(const emitter *e)
{
    int64_t channels = e->kernel->sliding.groups;
    ws_open(e->w->text, "for (int64_t c = 0; c < " I64 "; c += WS_LANES)", channels);
    ws_line(e->w->text, "const int64_t lanes = %s;",
            channels % MAX_LANES ? ws_code_of("ws_clamp(" I64 " - c, 0, WS_LANES)", channels).text
                                 : "WS_LANES");
}

/* Opens loops over the taps of y's pixel (i0, i1) that lie inside x, at (x0, x1). */
static void open_taps(const emitter *e)
{
    for (int i = 0; i < 2; i++) {
        const ws_sliding_axis *axis = &e->axes[i];
        if (e->axes[0].taps * e->axes[1].taps <= MAX_UNROLLED_TAPS)
            ws_line(e->w->text, "#pragma GCC unroll %d", MAX_UNROLLED_TAPS);
        ws_open_count(e->w, ws_code_of("t%d", i).text, axis->taps);
        ws_line(e->w->text, "const int64_t x%d = i%d * " I64 " + t%d * " I64 " - " I64 ";", i, i,
                axis->stride, i, axis->dilation, axis->padding);
        if (!is_always_inside(axis))
            ws_line(e->w->text, "if ((uint64_t)x%d >= %s) continue;", i, SIZE(e->w, axis->x_size));
    }
    ws_line(e->w->text, "const int32_t tap = (int32_t)(t0 * " I64 " + t1);", e->axes[1].taps);
}

/* Leaves the greatest in `best`, and `companion` as it was there in `chosen`. */
static void emit_search(const emitter *e, const char *type, const char *companion)
{
    ws_writer *w = e->w;
    ws_line(w->text, "ws_v%s best = {0};", w->type);
    ws_line(w->text, "ws_v%s chosen = {0};", type);
    ws_line(w->text, "int started = 0;");
    open_taps(e);
    ws_line(w->text, "const ws_v%s v = %s;", w->type, load(e, 0, "x0", "x1").text);
    ws_line(w->text, "const ws_v%s companion = %s;", type, companion);
    ws_line(w->text, "chosen = started ? WS_IF_GREATER(%s, %s, v, best, companion, chosen) : companion;",
            w->type, type);
    ws_line(w->text, "best = started ? ws_maximum_%s(best, v) : v;", w->type);
    ws_line(w->text, "started = 1;");
    ws_close_levels(w->text, 2);
}

static void emit_clearing(const emitter *e)
{
    ws_open_count(e->w, "x0", e->axes[0].x_size);
    ws_open_count(e->w, "x1", e->axes[1].x_size);
    open_channels(e);
    emit_store(e, "x0", "x1", "zero");
    ws_close_levels(e->w->text, 3);
}

static void emit_spreading(const emitter *e, bool adds)
{
    ws_writer *w = e->w;
    emit_search(e, "i32", "ws_splat_i32(tap)");
    ws_line(w->text, "const ws_v%s y = %s;", w->type, load(e, 1, "i0", "i1").text);
    open_taps(e);
    ws_line(w->text, "ws_v%s v = ws_select_%s(chosen == tap, y, zero);", w->type, w->type);
    if (adds) ws_line(w->text, "v += %s;", load(e, 2, "x0", "x1").text);
    emit_store(e, "x0", "x1", "v");
    ws_close_levels(w->text, 2);
}

void ws_emit_pooling(ws_writer *w, const ws_sliding_kernel *kernel)
{
    const ws_sliding *s = &kernel->sliding;
    const emitter e = {w, kernel, s->axes};
    const bool spreads = s->op == WS_MAX_UNPOOL,
               adds = spreads && !(ws_covers_once(&s->axes[0]) && ws_covers_once(&s->axes[1]));
    ws_open_function(w);
    ws_line(w->text, "const ws_v%s zero = {0};", w->type);
    ws_open_count(w, "image", s->images);
    if (adds) emit_clearing(&e);
    ws_open_count(w, "i0", s->axes[0].y_size);
    ws_open_count(w, "i1", s->axes[1].y_size);
    open_channels(&e);
    if (spreads) {
        emit_spreading(&e, adds);
    } else {
        emit_search(&e, w->type, kernel->same_operands ? "v" : load(&e, 1, "x0", "x1").text);
        emit_store(&e, "i0", "i1", kernel->same_operands ? "best" : "chosen");
    }
    ws_close_levels(w->text, 5);
}
