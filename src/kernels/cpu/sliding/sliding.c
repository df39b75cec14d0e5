#include "kernels/cpu/sliding/sliding.h"

#include "kernels/cpu/sliding/writer.h"

/* A single tap with no padding reads a strided view of x, which spares staging what lies between. */
static void skip_unread_pixels(ws_sliding_kernel *kernel)
{
    for (int i = 0; i < 2; i++) {
        ws_sliding_axis *axis = &kernel->sliding.axes[i];
        if (axis->taps > 1 || axis->padding) continue;
        kernel->strides[0][ROW + i] *= axis->stride;
        axis->x_size = ws_pieces(axis->x_size, axis->stride);
        axis->stride = 1;
    }
}

ws_sliding_functions ws_emit_sliding(ws_text *text, ws_product_set *set, const ws_sliding_kernel *given,
                                     int number)
{
    ws_sliding_kernel kernel = *given;
    const ws_sliding *s = &kernel.sliding;
    ws_writer w = {text,
                   number,
                   s->dtype,
                   ws_dtypes[s->dtype].name,
                   (int64_t)ws_dtypes[s->dtype].bytes,
                   .unit = ws_vector_unit_for(set->vector_bytes, s->dtype)};
    ws_require_tiles(text, set);
    ws_line(text, "/* %s: " I64 " images, x " I64 " x " I64 " x " I64 ", y " I64 " x " I64 " x " I64 " */",
            ws_ops[s->op].name, s->images, s->x_channels, s->axes[0].x_size, s->axes[1].x_size, s->y_channels,
            s->axes[0].y_size, s->axes[1].y_size);
    if (ws_is_pooling(s->op)) return ws_emit_pooling(&w, &kernel);
    if (s->op != WS_CONV_TO_INPUT) skip_unread_pixels(&kernel);
    return s->op == WS_CONV_TO_WEIGHT ? ws_emit_weight_gradient(&w, &kernel)
                                      : ws_emit_convolution(&w, &kernel);
}
