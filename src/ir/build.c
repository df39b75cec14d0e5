#include "ir/build.h"

#include <string.h>

ws_id ws_shaped(ws_graph *graph, ws_op op, ws_dtype dtype, const ws_shape *shape, int operand_count,
                const ws_id *operands, const int64_t *attr)
{
    return ws_append(
        graph, &(ws_spec){op, dtype, shape->rank, operand_count, attr != NULL, shape->sizes, operands, attr});
}

/* Strides that address nothing are written as 0, so that equal nodes look equal. */
static void write_strides(const ws_shape *shape, const int64_t *strides, int64_t *out)
{
    if (!strides) ws_row_major(shape, out);
    for (int axis = 0; axis < shape->rank; axis++)
        out[axis] = shape->sizes[axis] <= 1 ? 0 : (strides ? strides : out)[axis];
}

ws_id ws_input(ws_graph *graph, int64_t slot, ws_dtype dtype, const ws_shape *shape, const int64_t *strides)
{
    int64_t attrs[1 + WS_MAX_RANK] = {slot};
    write_strides(shape, strides, attrs + 1);
    return ws_append(graph,
                     &(ws_spec){WS_INPUT, dtype, shape->rank, 0, 1 + shape->rank, shape->sizes, NULL, attrs});
}

ws_id ws_output(ws_graph *graph, int64_t slot, ws_id value, ws_id overwrites, const int64_t *strides)
{
    ws_shape shape = ws_shape_of(graph, value);
    int64_t attrs[2 + WS_MAX_RANK] = {slot, overwrites};
    write_strides(&shape, strides, attrs + 2);
    return ws_append(graph, &(ws_spec){WS_OUTPUT, ws_dtype_of(graph, value), shape.rank, 1, 2 + shape.rank,
                                       shape.sizes, &value, attrs});
}

ws_id ws_scalar(ws_graph *graph, int64_t slot)
{
    return ws_shaped(graph, WS_SCALAR, WS_F64, &(ws_shape){0}, 0, NULL, &slot);
}

ws_id ws_const(ws_graph *graph, ws_dtype dtype, double value)
{
    int64_t bits = 0;
    if (ws_is_float(dtype))
        memcpy(&bits, &value, sizeof bits);
    else
        bits = (int64_t)value;
    return ws_shaped(graph, WS_CONST, dtype, &(ws_shape){0}, 0, NULL, &bits);
}

ws_id ws_full(ws_graph *graph, ws_dtype dtype, const ws_shape *shape, double value)
{
    return ws_expand(graph, ws_const(graph, dtype, value), shape);
}

ws_id ws_pointwise(ws_graph *graph, ws_op op, const ws_id *operands)
{
    int count = ws_ops[op].operands;
    ws_shape shape = {0};
    for (int i = 0; i < count; i++) {
        ws_shape own = ws_shape_of(graph, operands[i]);
        shape = ws_broadcast_shapes(&shape, &own);
    }
    ws_dtype dtype = ws_ops[op].gives == WS_GIVES_BOOL ? WS_BOOL : ws_dtype_of(graph, operands[count - 1]);
    return ws_shaped(graph, op, dtype, &shape, count, operands, NULL);
}

ws_id ws_unary(ws_graph *graph, ws_op op, ws_id a)
{
    return ws_pointwise(graph, op, (ws_id[3]){a});
}

ws_id ws_binary(ws_graph *graph, ws_op op, ws_id a, ws_id b)
{
    return ws_pointwise(graph, op, (ws_id[3]){a, b});
}

ws_id ws_where(ws_graph *graph, ws_id condition, ws_id a, ws_id b)
{
    return ws_pointwise(graph, WS_WHERE, (ws_id[]){condition, a, b});
}

ws_id ws_cast(ws_graph *graph, ws_id a, ws_dtype dtype)
{
    if (ws_dtype_of(graph, a) == dtype) return a;
    ws_shape shape = ws_shape_of(graph, a);
    return ws_shaped(graph, WS_CAST, dtype, &shape, 1, &a, NULL);
}

ws_id ws_bitcast(ws_graph *graph, ws_id a, ws_dtype dtype)
{
    ws_dtype from = ws_dtype_of(graph, a);
    if (from == dtype || from == WS_BOOL || dtype == WS_BOOL) return ws_cast(graph, a, dtype);
    ws_shape shape = ws_shape_of(graph, a);
    return ws_shaped(graph, WS_BITCAST, dtype, &shape, 1, &a, NULL);
}

static bool covers_in_order(const ws_graph *graph, ws_id a, const ws_shape *shape, const int64_t *attrs)
{
    ws_shape whole = ws_shape_of(graph, a);
    if (attrs[0] != 0 || !ws_shape_equal(&whole, shape)) return false;
    int64_t strides[WS_MAX_RANK];
    write_strides(shape, NULL, strides);
    return !memcmp(strides, attrs + 1, (size_t)shape->rank * sizeof *strides);
}

ws_id ws_view(ws_graph *graph, ws_id a, const ws_shape *shape, int64_t offset, const int64_t *strides)
{
    int64_t attrs[1 + WS_MAX_RANK] = {offset};
    write_strides(shape, strides, attrs + 1);
    if (covers_in_order(graph, a, shape, attrs)) return a;
    return ws_append(graph, &(ws_spec){WS_VIEW, ws_dtype_of(graph, a), shape->rank, 1, 1 + shape->rank,
                                       shape->sizes, &a, attrs});
}

ws_id ws_place(ws_graph *graph, ws_id base, ws_id part, int64_t offset, const int64_t *strides)
{
    ws_shape shape = ws_shape_of(graph, base), inner = ws_shape_of(graph, part);
    int64_t attrs[1 + WS_MAX_RANK] = {offset};
    write_strides(&inner, strides, attrs + 1);
    if (covers_in_order(graph, base, &inner, attrs)) return part;
    return ws_append(graph, &(ws_spec){WS_PLACE, ws_dtype_of(graph, base), shape.rank, 2, 1 + inner.rank,
                                       shape.sizes, (ws_id[]){base, part}, attrs});
}

ws_id ws_reshape(ws_graph *graph, ws_id a, const ws_shape *shape)
{
    return ws_view(graph, a, shape, 0, NULL);
}

ws_id ws_expand(ws_graph *graph, ws_id a, const ws_shape *shape)
{
    ws_shape from = ws_shape_of(graph, a);
    int64_t strides[WS_MAX_RANK] = {0};
    write_strides(&from, NULL, strides + (shape->rank - from.rank));
    return ws_view(graph, a, shape, 0, strides);
}

ws_id ws_permute(ws_graph *graph, ws_id a, const int *order)
{
    ws_shape from = ws_shape_of(graph, a), shape = from;
    int64_t dense[WS_MAX_RANK], strides[WS_MAX_RANK];
    ws_row_major(&from, dense);
    for (int axis = 0; axis < from.rank; axis++) {
        shape.sizes[axis] = from.sizes[order[axis]];
        strides[axis] = dense[order[axis]];
    }
    return ws_view(graph, a, &shape, 0, strides);
}

ws_id ws_transpose(ws_graph *graph, ws_id a)
{
    int rank = ws_at(graph, a)->rank, order[WS_MAX_RANK] = {0};
    if (rank < 2) return a;
    for (int axis = 0; axis < rank; axis++)
        order[axis] = axis;
    order[rank - 2] = rank - 1;
    order[rank - 1] = rank - 2;
    return ws_permute(graph, a, order);
}

ws_id ws_slice(ws_graph *graph, ws_id a, int axis, int64_t start, int64_t length, int64_t step)
{
    ws_shape shape = ws_shape_of(graph, a);
    int64_t strides[WS_MAX_RANK] = {0};
    ws_row_major(&shape, strides);
    int64_t offset = ws_times(start, strides[axis]);
    shape.sizes[axis] = length;
    strides[axis] = ws_times(strides[axis], step);
    return ws_view(graph, a, &shape, offset, strides);
}

ws_id ws_reduce(ws_graph *graph, ws_op op, ws_id a, int64_t axes)
{
    ws_shape shape = ws_shape_of(graph, a);
    int64_t reduced = 0;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (!(axes >> axis & 1) || shape.sizes[axis] == 1) continue;
        reduced |= 1 << axis;
        shape.sizes[axis] = 1;
    }
    return reduced ? ws_shaped(graph, op, ws_dtype_of(graph, a), &shape, 1, &a, &reduced) : a;
}

ws_id ws_matmul(ws_graph *graph, ws_id a, ws_id b)
{
    ws_shape shape = ws_shape_of(graph, a), right = ws_shape_of(graph, b);
    if (shape.rank) shape.sizes[shape.rank - 1] = right.sizes[shape.rank - 1];
    const ws_dtype dtype = ws_dtype_of(graph, a);
    return ws_shaped(graph, WS_MATMUL, ws_is_half(dtype) ? WS_F32 : dtype, &shape, 2, (ws_id[]){a, b}, NULL);
}

ws_id ws_gather(ws_graph *graph, ws_id source, ws_id index, int64_t axis)
{
    ws_shape shape = ws_shape_of(graph, source);
    shape.sizes[axis] = ws_shape_of(graph, index).sizes[axis];
    return ws_shaped(graph, WS_GATHER, ws_dtype_of(graph, source), &shape, 2, (ws_id[]){source, index},
                     &axis);
}

ws_id ws_scatter(ws_graph *graph, ws_op op, ws_id base, ws_id index, ws_id source, int64_t axis)
{
    ws_shape shape = ws_shape_of(graph, base);
    return ws_shaped(graph, op, ws_dtype_of(graph, base), &shape, 3, (ws_id[]){base, index, source}, &axis);
}
