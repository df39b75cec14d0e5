#include "reference_sliding.h"

#include <math.h>

/* Where in one plane of x a tap of y's pixel lies, or -1. */
static int64_t x_pixel(const ws_sliding *s, int64_t y_pixel, int64_t tap)
{
    const ws_sliding_axis *down = &s->axes[0], *across = &s->axes[1];
    int64_t i = y_pixel / across->y_size * down->stride + tap / across->taps * down->dilation - down->padding;
    int64_t j =
        y_pixel % across->y_size * across->stride + tap % across->taps * across->dilation - across->padding;
    return i < 0 || i >= down->x_size || j < 0 || j >= across->x_size ? -1 : i * across->x_size + j;
}

void reference_slide(const ws_sliding *s, const long double *a, const long double *b, long double *result)
{
    const ws_shape shape = ws_sliding_shape(s, ws_sliding_role_of(s->op, 2));
    for (int64_t i = 0; i < ws_shape_elements(&shape); i++)
        result[i] = 0;
    const int64_t x_plane = s->axes[0].x_size * s->axes[1].x_size,
                  y_plane = s->axes[0].y_size * s->axes[1].y_size;
    const int64_t taps = s->axes[0].taps * s->axes[1].taps, depth = s->x_channels / s->groups;
    for (int64_t y = 0; y < s->images * s->y_channels * y_plane; y++) {
        int64_t channel = y / y_plane % s->y_channels, image = y / y_plane / s->y_channels, best = -1;
        int64_t first_plane = image * s->x_channels + channel / (s->y_channels / s->groups) * depth;
        for (int64_t tap = 0; tap < taps; tap++) {
            int64_t pixel = x_pixel(s, y % y_plane, tap);
            for (int64_t k = 0; pixel >= 0 && k < depth; k++) {
                int64_t x = (first_plane + k) * x_plane + pixel, w = (channel * depth + k) * taps + tap;
                if (s->op == WS_CONV) result[y] += a[x] * b[w];
                if (s->op == WS_CONV_TO_INPUT) result[x] += a[y] * b[w];
                if (s->op == WS_CONV_TO_WEIGHT) result[w] += a[x] * b[y];
                if (ws_is_pooling(s->op) && (best < 0 || a[x] > a[best] || isnan(a[x]))) best = x;
            }
        }
        if (s->op == WS_MAX_POOL) result[y] = b[best];
        if (s->op == WS_MAX_UNPOOL) result[best] += b[y];
    }
}
