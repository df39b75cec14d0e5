#include "passes/schedule/sliding.h"

#include <string.h>

enum { IMAGES, BLOCKS, X_AXES, Y_AXES = X_AXES + 3, W_AXES = Y_AXES + 3, AXES = W_AXES + 4 };

enum { FEW_IMAGES = 8, FEWEST_TRANSFORMED_CHANNELS = 16, LEAST_TRANSFORMED_SIZE = 4 };

_Static_assert((int)AXES <= (int)WS_MAX_AXES, "a sliding nest must fit");

/* The axis of a tensor that the blocks divide, or WS_NONE. They are groups, or else the result's channels. */
static int divided_axis(const ws_sliding *s, ws_sliding_role role)
{
    bool by_x = s->op == WS_CONV_TO_INPUT;
    if (role == WS_ROLE_W) return s->groups == 1 && by_x ? 1 : 0;
    return s->groups > 1 || by_x == (role == WS_ROLE_X) ? 1 : WS_NONE;
}

/* A block fills whole vectors, unless there are so many that a part-empty one costs little. */
static int64_t count_blocks(const ws_sliding *s)
{
    if (s->groups > 1 && s->x_channels + s->y_channels > 2 * s->groups) return s->groups;
    int64_t channels = s->op == WS_CONV_TO_INPUT ? s->x_channels : s->y_channels;
    if (channels % WS_COST_LANES == 0) return channels / WS_COST_LANES;
    return channels % 8 == 0 && channels > 8 * (int64_t)WS_COST_LANES ? channels / 8 : 1;
}

static int nest_axis(ws_sliding_role role, int axis)
{
    if (role == WS_ROLE_W) return W_AXES + axis;
    return axis == 0 ? IMAGES : (role == WS_ROLE_X ? X_AXES : Y_AXES) + axis - 1;
}

/* The rows that can be computed in bands, as a nest's axis, or WS_NONE. Only a few images need that. */
static int banded_axis(const ws_sliding *s)
{
    if (s->images > FEW_IMAGES || ws_either_varies(s->axes[0].x_size, s->axes[0].y_size) ||
        (ws_is_pooling(s->op) && !ws_covers_once(&s->axes[0])))
        return WS_NONE;
    if (s->op != WS_CONV_TO_INPUT) return nest_axis(WS_ROLE_Y, 2);
    return s->axes[0].stride == 1 ? nest_axis(WS_ROLE_X, 2) : WS_NONE;
}

/* Narrow layers gain nothing by Winograd's method, and float64 is chosen for its precision. */
static bool is_transformable(const ws_sliding *s)
{
    for (const ws_sliding_axis *axis = s->axes; axis < s->axes + 2; axis++)
        if (axis->taps != 3 || axis->stride != 1 || axis->dilation != 1 ||
            ws_typical(axis->x_size) < LEAST_TRANSFORMED_SIZE ||
            ws_typical(axis->y_size) < LEAST_TRANSFORMED_SIZE)
            return false;
    return s->dtype == WS_F32 && s->groups == 1 && s->x_channels >= FEWEST_TRANSFORMED_CHANNELS &&
           s->y_channels >= FEWEST_TRANSFORMED_CHANNELS;
}

static bool transforms(const ws_nest *nest)
{
    return nest->fusions >> WS_FUSE_WINOGRAD & 1;
}

void ws_shape_sliding_nest(const ws_graph *graph, const ws_target *target, ws_nest *nest)
{
    const ws_sliding s = ws_sliding_of(graph, nest->node);
    if (ws_enabled(target, WS_FUSE_WINOGRAD) && is_transformable(&s)) nest->fusions |= 1U << WS_FUSE_WINOGRAD;
    nest->rank = AXES;
    const int banded = banded_axis(&s);
    const unsigned rows = banded == WS_NONE ? 0 : 1U << banded;
    nest->whole = ~0U << X_AXES & ~rows;
    nest->reduced = s.op == WS_CONV_TO_WEIGHT ? 1U << IMAGES | rows : 0;
    for (int axis = 0; axis < AXES; axis++)
        nest->sizes[axis] = 1;
    const int64_t blocks = nest->sizes[BLOCKS] = count_blocks(&s);
    for (int place = 0; place < 3; place++) {
        const ws_sliding_role role = ws_sliding_role_of(s.op, place);
        const ws_shape shape = ws_sliding_shape(&s, role);
        const ws_access own = nest->accesses.items[place];
        int64_t *strides = nest->accesses.items[place].strides;
        memset(strides, 0, sizeof own.strides);
        for (int axis = 0; axis < 4; axis++) {
            bool divided = axis == divided_axis(&s, role);
            int64_t size = divided ? shape.sizes[axis] / blocks : shape.sizes[axis];
            nest->sizes[nest_axis(role, axis)] = size;
            strides[nest_axis(role, axis)] = own.strides[axis];
            if (divided && blocks > 1) strides[BLOCKS] = ws_times(own.strides[axis], size);
        }
        if (rows && ws_is_pooling(s.op) && role == WS_ROLE_X) { /* each row of y has rows of x to itself */
            nest->sizes[nest_axis(WS_ROLE_X, 2)] = s.axes[0].taps;
            strides[nest_axis(WS_ROLE_Y, 2)] = ws_times(own.strides[2], s.axes[0].taps);
        }
    }
}

ws_sliding_kernel ws_sliding_part(const ws_graph *graph, const ws_nest *nest, const int64_t *sizes)
{
    const ws_sliding whole = ws_sliding_of(graph, nest->node);
    const ws_access *accesses = nest->accesses.items;
    ws_sliding_kernel part = {
        .sliding = whole, .accumulate = nest->accumulates, .may_transform = transforms(nest)};
    ws_sliding *s = &part.sliding;
    s->images = sizes[IMAGES];
    if (whole.groups > 1) s->groups = whole.groups / nest->sizes[BLOCKS] * sizes[BLOCKS];
    if (divided_axis(&whole, WS_ROLE_X) != WS_NONE) s->x_channels = sizes[X_AXES] * sizes[BLOCKS];
    if (divided_axis(&whole, WS_ROLE_Y) != WS_NONE) s->y_channels = sizes[Y_AXES] * sizes[BLOCKS];
    for (int place = 0; place < 3; place++)
        for (int axis = 0; axis < 4; axis++)
            part.strides[place][axis] =
                accesses[place].strides[nest_axis(ws_sliding_role_of(s->op, place), axis)];
    if (nest->cut != WS_NONE && nest->cut == banded_axis(&whole)) {
        ws_sliding_axis *down = &s->axes[0];
        *(s->op == WS_CONV_TO_INPUT ? &down->x_size : &down->y_size) = sizes[nest->cut];
        if (ws_is_pooling(s->op))
            down->x_size = down->y_size * down->taps;
        else
            part.banded_rows = nest->sizes[nest->cut];
    }
    part.same_operands = ws_operand(graph, nest->node, 0) == ws_operand(graph, nest->node, 1);
    return part;
}

double ws_sliding_cost(const ws_graph *graph, const ws_nest *nest)
{
    const ws_sliding s = ws_sliding_of(graph, nest->node);
    double taps = (double)ws_typical(s.images) * (double)s.y_channels * (double)ws_dtypes[s.dtype].bytes / 4;
    for (int i = 0; i < 2; i++)
        taps *= (double)ws_typical(s.axes[i].y_size) * (double)s.axes[i].taps;
    double each = ws_is_pooling(s.op) ? 3 : 0.5 + 0.55 * (double)s.x_channels / (double)s.groups;
    return taps / WS_COST_LANES * each * (transforms(nest) ? 0.55 : 1);
}

double ws_sliding_tile_cost(const ws_nest *nest, const ws_access *access, int axis)
{
    const bool is_weight = access->strides[W_AXES] || access->strides[W_AXES + 1];
    if (!is_weight && axis != BLOCKS) return 0; /* a band reads only its own rows, and their neighbours */
    return (double)ws_typical(ws_access_elements(nest, access)) * (is_weight ? 0.25 : 0.1) *
           (transforms(nest) ? 3 : 1);
}
