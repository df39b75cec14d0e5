/* A convolution of one tap, over pixels that lie evenly, is a matrix product. */
#include "kernels/cpu/conv/writer.h"

static bool is_image(const ws_sliding_kernel *kernel, int place)
{
    return ws_sliding_role_of(kernel->sliding.op, place) != WS_ROLE_W;
}

/* The operator's own rows: those of a band, if it has one. */
static int64_t rows_of(const ws_sliding *s)
{
    return s->op == WS_CONV_TO_INPUT ? s->axes[0].x_size : s->axes[0].y_size;
}

/* Whether every image's pixels go on along `axis` as they do along a row. */
static bool continues(const ws_sliding_kernel *kernel, int axis, int64_t pixels)
{
    for (int place = 0; place < 3; place++)
        if (is_image(kernel, place) &&
            kernel->strides[place][axis] != ws_times(pixels, kernel->strides[place][COLUMN]))
            return false;
    return true;
}

bool ws_is_gemm(const ws_sliding_kernel *kernel)
{
    const ws_sliding *s = &kernel->sliding;
    for (const ws_sliding_axis *axis = s->axes; axis < s->axes + 2; axis++)
        if (axis->taps > 1 || axis->stride > 1 || axis->padding) return false;
    const int64_t source_rows = s->op == WS_CONV_TO_INPUT ? s->axes[0].y_size : s->axes[0].x_size;
    return s->groups == 1 && s->axes[1].x_size == s->axes[1].y_size &&
           source_rows == (kernel->banded_rows ? kernel->banded_rows : rows_of(s)) &&
           continues(kernel, ROW, s->axes[1].y_size);
}

static ws_matrix_strides matrix(const int64_t *strides, int row, int column)
{
    return (ws_matrix_strides){strides[row], strides[column]};
}

void ws_emit_as_gemm(ws_writer *w, const ws_sliding_kernel *kernel)
{
    const ws_sliding *s = &kernel->sliding;
    const int64_t *a = kernel->strides[0], *b = kernel->strides[1], *result = kernel->strides[2];
    const int64_t area = ws_times(rows_of(s), s->axes[1].y_size);
    const int64_t calls = continues(kernel, IMAGE, area) ? 1 : s->images,
                  pixels = calls == 1 ? ws_times(area, s->images) : area;
    ws_gemm gemm = {s->dtype,
                    pixels,
                    s->y_channels,
                    s->x_channels,
                    matrix(a, COLUMN, CHANNEL),
                    matrix(b, 1, 0),
                    matrix(result, COLUMN, CHANNEL),
                    .calls = ws_typical(calls)};
    if (s->op == WS_CONV_TO_INPUT) {
        gemm.n = s->x_channels;
        gemm.k = s->y_channels;
        gemm.b = matrix(b, 0, 1);
    } else if (s->op == WS_CONV_TO_WEIGHT) {
        gemm = (ws_gemm){s->dtype,
                         s->x_channels,
                         s->y_channels,
                         pixels,
                         matrix(a, CHANNEL, COLUMN),
                         matrix(b, COLUMN, CHANNEL),
                         matrix(result, 1, 0),
                         kernel->accumulate,
                         .calls = ws_typical(calls)};
    }
    const ws_routine first = ws_emit_gemm(w->text, w->set, &gemm);
    gemm.accumulate |= s->op == WS_CONV_TO_WEIGHT && calls > 1;
    const ws_routine later = ws_emit_gemm(w->text, w->set, &gemm);
    w->scratch_bytes = ws_larger(first.scratch_bytes, later.scratch_bytes);

    ws_open_function(w);
    if (kernel->banded_rows) ws_line(w->text, "a += first_row * %s;", SIZE(w, a[ROW]));
    ws_open_count(w, "n", calls);
    const ws_code operands = ws_code_of("a + n * %s, b + n * %s, result + n * %s", SIZE(w, a[IMAGE]),
                                        SIZE(w, is_image(kernel, 1) ? b[IMAGE] : 0),
                                        SIZE(w, is_image(kernel, 2) ? result[IMAGE] : 0));
    ws_emit_either_gemm(w, "n", (ws_routine[]){later, first}, operands.text);
    ws_close_levels(w->text, 2);
}
