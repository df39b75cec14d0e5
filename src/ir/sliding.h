/* The operators that slide a window over images: convolution and max pooling, with their gradients.
 *
 * They relate three f32 or f64 tensors, none of them empty:
 *     x [images, x channels, height, width]
 *     w [y channels, x channels / groups, taps down, taps across]
 *     y [images, y channels, height, width]
 * On each axis, tap t of y's position i lies on x's position i * stride + t * dilation - padding. Taps that
 * miss x count for nothing. y may have any height and width, which gives uneven padding and ceil_mode.
 * Pooling has no w, has one group for each channel, and every window must reach x. */
#pragma once

#include "ir/graph.h"

/* attrs: [taps, stride, padding, dilation] down, the same across, then [groups] */
enum { WS_SLIDING_ATTRS = 9 };

typedef struct {
    int64_t taps, stride, padding, dilation;
    int64_t x_size, y_size;
} ws_sliding_axis;

typedef struct {
    ws_op op;
    ws_dtype dtype;
    int64_t images, x_channels, y_channels, groups;
    ws_sliding_axis axes[2];
} ws_sliding;

/* An operator over operands that lie in memory. */
typedef struct {
    ws_sliding sliding;
    int64_t strides[3][4]; /* of a, b and the result */
    bool same_operands;    /* a and b are one tensor */
    bool accumulate;       /* add to the result; CONV_TO_WEIGHT only */
    bool may_transform; /* Winograd's method is allowed: f32, one group, 3 x 3 taps, no stride or dilation */
    /* Convolutions only. If not zero, this many rows are computed in bands, each told at run time where it
     * starts. They are y's rows, or x's for an unstrided CONV_TO_INPUT; `sliding` and that tensor's address
     * are a band's. */
    int64_t banded_rows;
} ws_sliding_kernel;

static inline bool ws_is_pooling(ws_op op)
{
    return op == WS_MAX_POOL || op == WS_MAX_UNPOOL;
}

static inline bool ws_is_sliding(ws_op op)
{
    return op == WS_CONV || op == WS_CONV_TO_INPUT || op == WS_CONV_TO_WEIGHT || ws_is_pooling(op);
}

/* Whether the windows lie end to end over exactly all of x. */
static inline bool ws_covers_once(const ws_sliding_axis *axis)
{
    return !axis->padding && axis->taps == axis->stride &&
           ws_times(axis->taps, axis->y_size) == axis->x_size && (axis->dilation == 1 || axis->taps == 1);
}

typedef enum { WS_ROLE_X, WS_ROLE_W, WS_ROLE_Y } ws_sliding_role;

/* Which tensor an operator's operand 0, its operand 1 or, for 2, its result is shaped as. */
ws_sliding_role ws_sliding_role_of(ws_op op, int place);
ws_shape ws_sliding_shape(const ws_sliding *sliding, ws_sliding_role role);

ws_sliding ws_sliding_of(const ws_graph *graph, ws_id id);
ws_id ws_slide(ws_graph *graph, const ws_sliding *sliding, ws_id a, ws_id b);
bool ws_sliding_valid(const ws_graph *graph, ws_id id);
