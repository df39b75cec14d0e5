/* The transforms of Winograd's convolution, F(2 x 2, 3 x 3), a vector of channels at a time. It follows
 * tile.h.
 *
 * A patch is 2 x 2 pixels of the result, with the 4 x 4 pixels of the source that they read. Each transform
 * goes to or from 16 planes, which lie `plane` elements apart and hold a row of channels for each patch. */
#ifndef WS_PRELUDE_WINOGRAD_H
#define WS_PRELUDE_WINOGRAD_H

#ifndef WS_PRELUDE_TILE_H
#include "tile.h"
#endif

/* Images with dense channels. A strip is a row of patches, and strips are numbered through all the images. */
typedef struct {
    int64_t channels, height, width;
    int64_t image, row, column; /* strides */
    int64_t top, left;          /* where the first patch starts */
    int64_t down, across;       /* patches */
} ws_patches;

#define WS_AT(p) (*(ws_tuf32 *)(p))
#define WS_REPEAT(i, count) _Pragma("GCC unroll 4") for (int i = 0; i < (count); i++)
#define WS_EACH_VECTOR(c, channels) for (int64_t c = 0; c < (channels); c += WS_TILE_LANES_f32)

WS_INLINE int64_t ws_strip_top(const ws_patches *p, int64_t strip)
{
    return p->top + 2 * (int64_t)((uint64_t)strip % (uint64_t)p->down);
}

WS_INLINE int64_t ws_strip_offset(const ws_patches *p, int64_t strip)
{
    return (int64_t)((uint64_t)strip / (uint64_t)p->down) * p->image + ws_strip_top(p, strip) * p->row;
}

/* Bit j of `inside` says that column j lies on the image. */
WS_INLINE void ws_spread_patch(float *to, int64_t plane, const float *const *rows, int64_t at, int64_t column,
                               unsigned inside)
{
    ws_tf32 v[4][4];
    WS_REPEAT(n, 4)
    {
        const int j = (int[]){2, 0, 1, 3}[n]; /* in this order few are live at once */
        ws_tf32 d[4] = {{0}};
        if (inside >> j & 1) WS_REPEAT(i, 4) d[i] = WS_AT(rows[i] + (at + j * column));
        v[j][0] = d[0] - d[2], v[j][1] = d[1] + d[2], v[j][2] = d[2] - d[1], v[j][3] = d[1] - d[3];
        WS_REPEAT(i, 4)
        {
            float *out = to + 4 * i * plane;
            if (j == 0) WS_AT(out) = v[0][i] - v[2][i];
            if (j == 1) WS_AT(out + plane) = v[1][i] + v[2][i], WS_AT(out + 2 * plane) = v[2][i] - v[1][i];
            if (j == 3) WS_AT(out + 3 * plane) = v[1][i] - v[3][i];
        }
    }
}

/* `zeros` stands for a row above or below the image. */
WS_ROUTINE void ws_spread_source(float *to, int64_t plane, const float *x, const ws_patches *patches,
                                 int64_t strip, int64_t end, const float *zeros)
{
    const ws_patches p = *patches;
    for (; strip < end; strip++) {
        const int64_t top = ws_strip_top(&p, strip), offset = ws_strip_offset(&p, strip);
        const float *rows[4];
        WS_REPEAT(i, 4) rows[i] = (uint64_t)(top + i) < (uint64_t)p.height ? x + (offset + i * p.row) : zeros;
        for (int64_t left = p.left; left < p.left + 2 * p.across; left += 2, to += p.channels) {
            unsigned inside = 0;
            if (left >= 0 && left + 4 <= p.width) {
                WS_EACH_VECTOR (c, p.channels)
                    ws_spread_patch(to + c, plane, rows, left * p.column + c, p.column, 15);
                continue;
            }
            WS_REPEAT(j, 4) inside |= (unsigned)((uint64_t)(left + j) < (uint64_t)p.width) << j;
            WS_EACH_VECTOR (c, p.channels)
                ws_spread_patch(to + c, plane, rows, left * p.column + c, p.column, inside);
        }
    }
}

WS_INLINE int ws_is_finite(ws_tf32 v)
{
    int finite = 1;
    for (int i = 0; i < WS_TILE_LANES_f32; i++)
        finite &= v[i] - v[i] == 0;
    return finite;
}

/* An odd size leaves the last patch half outside. Returns whether the results are surely finite. */
WS_ROUTINE int ws_gather_result(float *y, const float *from, int64_t plane, const ws_patches *patches,
                                int64_t strip, int64_t end)
{
    const ws_patches p = *patches;
    ws_tf32 total = {0};
    for (; strip < end; strip++) {
        const int is_tall = ws_strip_top(&p, strip) + 1 < p.height;
        float *row = y + ws_strip_offset(&p, strip);
        for (int64_t left = 0; left < p.width; left += 2, from += p.channels)
            WS_EACH_VECTOR (c, p.channels) {
                ws_tf32 first[4], second[4];
                WS_REPEAT(i, 4)
                {
                    const float *m = from + 4 * i * plane + c;
                    const ws_tf32 m1 = WS_AT(m + plane), m2 = WS_AT(m + 2 * plane);
                    first[i] = WS_AT(m) + (m1 + m2), second[i] = (m1 - m2) - WS_AT(m + 3 * plane);
                }
                float *to = row + left * p.column + c;
                const ws_tf32 upper[] = {first[0] + (first[1] + first[2]),
                                         second[0] + (second[1] + second[2])};
                const ws_tf32 lower[] = {(first[1] - first[2]) - first[3],
                                         (second[1] - second[2]) - second[3]};
                total += (upper[0] + upper[1]) + (lower[0] + lower[1]);
                WS_AT(to) = upper[0];
                if (is_tall) WS_AT(to + p.row) = lower[0];
                if (left + 1 == p.width) continue;
                WS_AT(to + p.column) = upper[1];
                if (is_tall) WS_AT(to + p.column + p.row) = lower[1];
            }
    }
    return ws_is_finite(total);
}

/* The transpose of ws_gather_result, for a weight's gradient. ws_gather_weights supplies the minus signs. */
WS_ROUTINE void ws_spread_result(float *to, int64_t plane, const float *y, const ws_patches *patches,
                                 int64_t strip, int64_t end, const float *zeros)
{
    const ws_patches p = *patches;
    for (; strip < end; strip++) {
        const float *upper = y + ws_strip_offset(&p, strip);
        const float *lower = ws_strip_top(&p, strip) + 1 < p.height ? upper + p.row : zeros;
        for (int64_t left = 0; left < p.width; left += 2, to += p.channels)
            WS_EACH_VECTOR (c, p.channels) {
                const int64_t at = left * p.column + c;
                ws_tf32 first[4] = {WS_AT(upper + at), {0}, {0}, WS_AT(lower + at)}, second[4] = {{0}};
                if (left + 1 < p.width)
                    second[0] = WS_AT(upper + at + p.column), second[3] = WS_AT(lower + at + p.column);
                first[1] = first[0] + first[3], first[2] = first[0] - first[3];
                second[1] = second[0] + second[3], second[2] = second[0] - second[3];
                WS_REPEAT(i, 4)
                {
                    float *out = to + 4 * i * plane + c;
                    WS_AT(out) = first[i];
                    WS_AT(out + plane) = first[i] + second[i];
                    WS_AT(out + 2 * plane) = first[i] - second[i];
                    WS_AT(out + 3 * plane) = second[i];
                }
            }
    }
}

WS_INLINE void ws_spread_taps(ws_tf32 *to, ws_tf32 first, ws_tf32 middle, ws_tf32 last)
{
    const ws_tf32 ends = (first + last) * 0.5f;
    to[0] = first, to[1] = ends + middle * 0.5f, to[2] = ends - middle * 0.5f, to[3] = last;
}

/* `taps` is [rows][9][width], walked backward from each row's last tap if `tap` is negative. */
WS_ROUTINE void ws_spread_weights(float *to, int64_t plane, const float *taps, int64_t tap, int64_t rows,
                                  int64_t width)
{
    for (int64_t row = 0; row < rows; row++, to += width)
        WS_EACH_VECTOR (c, width) {
            const float *g = taps + (row * 9 + (tap < 0 ? 8 : 0)) * width + c;
            ws_tf32 v[3][4], u[4];
            WS_REPEAT(j, 3)
            ws_spread_taps(v[j], WS_AT(g + j * tap), WS_AT(g + (3 + j) * tap), WS_AT(g + (6 + j) * tap));
            WS_REPEAT(i, 4)
            {
                ws_spread_taps(u, v[0][i], v[1][i], v[2][i]);
                WS_REPEAT(j, 4) WS_AT(to + (4 * i + j) * plane + c) = u[j];
            }
        }
}

WS_INLINE void ws_gather_taps(ws_tf32 *to, ws_tf32 m0, ws_tf32 m1, ws_tf32 m2, ws_tf32 m3)
{
    const ws_tf32 shared = (m1 + m2) * 0.5f;
    to[0] = shared + m0, to[1] = (m1 - m2) * 0.5f, to[2] = shared - m3;
}

/* Leaves `taps` as [rows][9][width]. Returns whether they are surely finite. */
WS_ROUTINE int ws_gather_weights(float *taps, const float *from, int64_t plane, int64_t rows, int64_t width)
{
    ws_tf32 total = {0};
    for (int64_t row = 0; row < rows; row++, from += width, taps += 9 * width)
        WS_EACH_VECTOR (c, width) {
            ws_tf32 v[4][3], g[3];
            WS_REPEAT(i, 4)
            {
                const float *m = from + 4 * i * plane + c;
                ws_gather_taps(v[i], WS_AT(m), WS_AT(m + plane), WS_AT(m + 2 * plane), WS_AT(m + 3 * plane));
            }
            WS_REPEAT(j, 3)
            {
                ws_gather_taps(g, v[0][j], v[1][j], v[2][j], v[3][j]);
                WS_REPEAT(i, 3) WS_AT(taps + (3 * i + j) * width + c) = g[i];
                total += g[0] + g[1] + g[2];
            }
        }
    return ws_is_finite(total);
}

/* The transforms subtract neighbours, which makes NaN of an infinity. So what they do not find finite is done
 * again by plain sums. */

/* Runs the statement after it for each result pixel of some strips whose window has this tap on the source.
 * It gets the offsets of the two pixels. */
#define WS_EACH_PAIR(source, result, xs, ys, first, end, tap) \
    for (int64_t line = 2 * (first); line < 2 * (end); line++) \
        if (ws_strip_top(ys, line / 2) + line % 2 < (ys)->height && \
            (uint64_t)(ws_strip_top(xs, line / 2) + line % 2 + (tap) / 3) < (uint64_t)(xs)->height) \
            for (int64_t left = (xs)->left + (tap) % 3, j = left < 0 ? -left : 0, \
                         source = ws_strip_offset(xs, line / 2) + (line % 2 + (tap) / 3) * (xs)->row + \
                                  (left + j) * (xs)->column, \
                         result = ws_strip_offset(ys, line / 2) + line % 2 * (ys)->row + j * (ys)->column; \
                 j < (ys)->width && left + j < (xs)->width; \
                 j++, source += (xs)->column, result += (ys)->column)

/* The weights' strides are for a source channel, a result channel, a row and a column. */
WS_ROUTINE void ws_sum_result(float *y, const ws_patches *ys, const float *x, const ws_patches *xs,
                              const float *weights, const int64_t *strides, int64_t strip, int64_t end)
{
    WS_EACH_PAIR(unused, at, ys, ys, strip, end, 0) __builtin_memset(y + at, 0, ys->channels * sizeof *y);
    for (int64_t row = 0; row < xs->channels; row++)
        for (int tap = 0; tap < 9; tap++)
            WS_EACH_VECTOR (c, ys->channels) {
                ws_tf32 w = {0};
                for (int i = 0; i < WS_TILE_LANES_f32; i++)
                    w[i] = weights[row * strides[0] + (c + i) * strides[1] + tap / 3 * strides[2] +
                                   tap % 3 * strides[3]];
                WS_EACH_PAIR(from, to, xs, ys, strip, end, tap) WS_AT(y + to + c) += x[from + row] * w;
            }
}

WS_ROUTINE void ws_sum_weights(float *taps, const float *x, const ws_patches *xs, const float *y,
                               const ws_patches *ys, int64_t strips, int64_t rows)
{
    __builtin_memset(taps, 0, rows * 9 * ys->channels * sizeof *taps);
    for (int tap = 0; tap < 9; tap++)
        WS_EACH_PAIR(from, at, xs, ys, 0, strips, tap)
    for (int64_t row = 0; row < rows; row++)
        WS_EACH_VECTOR (c, ys->channels)
            WS_AT(taps + (row * 9 + tap) * ys->channels + c) += x[from + row] * WS_AT(y + at + c);
}

#endif
