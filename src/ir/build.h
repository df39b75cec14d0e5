/* Appends nodes, inferring their dtypes and shapes. A call that would change nothing returns its operand. */
#pragma once

#include "ir/graph.h"

/* `strides` may be NULL for row-major. */
ws_id ws_input(ws_graph *graph, int64_t slot, ws_dtype dtype, const ws_shape *shape, const int64_t *strides);
ws_id ws_output(ws_graph *graph, int64_t slot, ws_id value, ws_id overwrites, const int64_t *strides);
ws_id ws_scalar(ws_graph *graph, int64_t slot);
ws_id ws_const(ws_graph *graph, ws_dtype dtype, double value);
ws_id ws_full(ws_graph *graph, ws_dtype dtype, const ws_shape *shape, double value);

ws_id ws_pointwise(ws_graph *graph, ws_op op, const ws_id *operands);
ws_id ws_unary(ws_graph *graph, ws_op op, ws_id a);
ws_id ws_binary(ws_graph *graph, ws_op op, ws_id a, ws_id b);
ws_id ws_where(ws_graph *graph, ws_id condition, ws_id a, ws_id b);
ws_id ws_cast(ws_graph *graph, ws_id a, ws_dtype dtype);
/* The dtypes are of one size. A bool is 0 or 1, so any other byte becomes 1 on its way through one. */
ws_id ws_bitcast(ws_graph *graph, ws_id a, ws_dtype dtype);

ws_id ws_view(ws_graph *graph, ws_id a, const ws_shape *shape, int64_t offset, const int64_t *strides);
ws_id ws_place(ws_graph *graph, ws_id base, ws_id part, int64_t offset, const int64_t *strides);
ws_id ws_reshape(ws_graph *graph, ws_id a, const ws_shape *shape);
ws_id ws_expand(ws_graph *graph, ws_id a, const ws_shape *shape);
ws_id ws_permute(ws_graph *graph, ws_id a, const int *order); /* axis i of the result is a's order[i] */
ws_id ws_transpose(ws_graph *graph, ws_id a);                 /* the last two axes */
ws_id ws_slice(ws_graph *graph, ws_id a, int axis, int64_t start, int64_t length, int64_t step);

ws_id ws_reduce(ws_graph *graph, ws_op op, ws_id a, int64_t axes);
ws_id ws_matmul(ws_graph *graph, ws_id a, ws_id b);
ws_id ws_gather(ws_graph *graph, ws_id source, ws_id index, int64_t axis);
ws_id ws_scatter(ws_graph *graph, ws_op op, ws_id base, ws_id index, ws_id source, int64_t axis);

/* Any operator with at most one attr, given its result. */
ws_id ws_shaped(ws_graph *graph, ws_op op, ws_dtype dtype, const ws_shape *shape, int operand_count,
                const ws_id *operands, const int64_t *attr);
