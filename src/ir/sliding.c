#include "ir/sliding.h"

/* So that no arithmetic on positions overflows. */
enum { MAX_ATTR = 1 << 24 };

ws_sliding_role ws_sliding_role_of(ws_op op, int place)
{
    static const ws_sliding_role roles[WS_OP_COUNT][3] = {
        [WS_CONV] = {WS_ROLE_X, WS_ROLE_W, WS_ROLE_Y},
        [WS_CONV_TO_INPUT] = {WS_ROLE_Y, WS_ROLE_W, WS_ROLE_X},
        [WS_CONV_TO_WEIGHT] = {WS_ROLE_X, WS_ROLE_Y, WS_ROLE_W},
        [WS_MAX_POOL] = {WS_ROLE_X, WS_ROLE_X, WS_ROLE_Y},
        [WS_MAX_UNPOOL] = {WS_ROLE_X, WS_ROLE_Y, WS_ROLE_X},
    };
    return roles[op][place];
}

ws_shape ws_sliding_shape(const ws_sliding *s, ws_sliding_role role)
{
    const ws_sliding_axis *down = &s->axes[0], *across = &s->axes[1];
    if (role == WS_ROLE_X) return (ws_shape){4, {s->images, s->x_channels, down->x_size, across->x_size}};
    if (role == WS_ROLE_Y) return (ws_shape){4, {s->images, s->y_channels, down->y_size, across->y_size}};
    return (ws_shape){4, {s->y_channels, ws_quotient(s->x_channels, s->groups), down->taps, across->taps}};
}

static ws_id value_at(const ws_graph *graph, ws_id id, int place)
{
    return place == 2 ? id : ws_operand(graph, id, place);
}

ws_sliding ws_sliding_of(const ws_graph *graph, ws_id id)
{
    ws_op op = ws_op_of(graph, id);
    ws_shape shapes[3] = {{0}};
    for (int place = 0; place < 3; place++)
        shapes[ws_sliding_role_of(op, place)] = ws_shape_of(graph, value_at(graph, id, place));
    const int64_t *attrs = ws_attrs(graph, id), *x = shapes[WS_ROLE_X].sizes, *y = shapes[WS_ROLE_Y].sizes;
    return (ws_sliding){op,
                        ws_dtype_of(graph, id),
                        x[0],
                        x[1],
                        y[1],
                        attrs[8],
                        {{attrs[0], attrs[1], attrs[2], attrs[3], x[2], y[2]},
                         {attrs[4], attrs[5], attrs[6], attrs[7], x[3], y[3]}}};
}

ws_id ws_slide(ws_graph *graph, const ws_sliding *s, ws_id a, ws_id b)
{
    const ws_sliding_axis *down = &s->axes[0], *across = &s->axes[1];
    const int64_t attrs[WS_SLIDING_ATTRS] = {down->taps,      down->stride,     down->padding,
                                             down->dilation,  across->taps,     across->stride,
                                             across->padding, across->dilation, s->groups};
    ws_shape shape = ws_sliding_shape(s, ws_sliding_role_of(s->op, 2));
    return ws_append(
        graph, &(ws_spec){s->op, s->dtype, 4, 2, WS_SLIDING_ATTRS, shape.sizes, (ws_id[]){a, b}, attrs});
}

static bool axis_valid(const ws_sliding_axis *axis, bool pooling)
{
    int64_t last_start = 0, x_size = ws_at_example(axis->x_size);
    if (!axis->taps || !axis->stride || !axis->dilation ||
        __builtin_mul_overflow(ws_at_example(axis->y_size), axis->stride, &last_start) || last_start >> 48)
        return false;
    last_start -= axis->stride + axis->padding;
    return !pooling || ((axis->taps - 1) * axis->dilation >= axis->padding && last_start < x_size &&
                        axis->dilation <= x_size);
}

bool ws_sliding_valid(const ws_graph *graph, ws_id id)
{
    if (ws_at(graph, id)->attr_count != WS_SLIDING_ATTRS) return false;
    for (int i = 0; i < WS_SLIDING_ATTRS; i++)
        if (ws_attrs(graph, id)[i] < 0 || ws_attrs(graph, id)[i] > MAX_ATTR) return false;
    const ws_sliding s = ws_sliding_of(graph, id);
    bool pooling = ws_is_pooling(s.op);
    if (!s.groups || ws_remainder(s.x_channels, s.groups) || ws_remainder(s.y_channels, s.groups))
        return false;
    if (pooling && (s.x_channels != s.groups || s.y_channels != s.groups)) return false;
    for (int place = 0; place < 3; place++) {
        ws_id value = value_at(graph, id, place);
        ws_shape shape = ws_shape_of(graph, value),
                 expected = ws_sliding_shape(&s, ws_sliding_role_of(s.op, place));
        if (!ws_shape_equal(&shape, &expected) || !ws_elements(graph, value) ||
            ws_dtype_of(graph, value) != s.dtype)
            return false;
    }
    return (s.dtype == WS_F32 || s.dtype == WS_F64) && axis_valid(&s.axes[0], pooling) &&
           axis_valid(&s.axes[1], pooling);
}
