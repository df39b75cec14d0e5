/* Checks every rule that ops.h and graph.h state, so that the back end can trust a graph. Where numbers
 * vary, shapes must agree at all sizes, and ranges are checked at the example. */
#include "ir/attention.h"
#include "ir/graph.h"
#include "ir/recurrent.h"
#include "ir/sliding.h"

enum { MAX_ELEMENTS_LOG2 = 48 };

static bool sizes_valid(const ws_shape *shape)
{
    int64_t elements = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t size = ws_at_example(shape->sizes[axis]);
        if (size < 0 || __builtin_mul_overflow(elements, size ? size : 1, &elements)) return false;
    }
    return elements >> MAX_ELEMENTS_LOG2 == 0;
}

/* Whether the view [offset, strides...] of this shape stays inside `limit` elements. */
static bool stays_inside(const ws_shape *shape, int64_t offset, const int64_t *strides, int64_t limit)
{
    if (!ws_shape_elements(shape)) return true;
    int64_t ends[2] = {ws_at_example(offset), ws_at_example(offset)};
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t reach = 0;
        if (__builtin_mul_overflow(ws_at_example(shape->sizes[axis]) - 1, ws_at_example(strides[axis]),
                                   &reach) ||
            __builtin_add_overflow(ends[reach > 0], reach, &ends[reach > 0]))
            return false;
    }
    return ends[0] >= 0 && ends[1] < ws_at_example(limit);
}

static bool pointwise_valid(const ws_graph *graph, ws_id id)
{
    const ws_node *node = ws_at(graph, id);
    const ws_op_info *info = &ws_ops[node->op];
    ws_shape shape = ws_shape_of(graph, id);
    ws_dtype dtype = ws_dtype_of(graph, ws_operand(graph, id, info->operands - 1));
    for (int i = 0; i < info->operands; i++) {
        ws_id operand = ws_operand(graph, id, i);
        ws_shape from = ws_shape_of(graph, operand);
        ws_dtype wanted = node->op == WS_WHERE && i == 0 ? WS_BOOL : dtype;
        if (!ws_broadcasts_to(&from, &shape) || ws_dtype_of(graph, operand) != wanted) return false;
    }
    return !node->attr_count && ws_is_accepted(info->accepts, dtype) &&
           node->dtype == (info->gives == WS_GIVES_BOOL ? WS_BOOL : dtype);
}

/* What a structured node is checked against: itself and up to three operands. */
typedef struct {
    const int64_t *attrs;
    int attr_count;
    ws_dtype dtype, dtypes[3];
    ws_shape shape, shapes[3];
} facts;

static bool has_axis(const facts *node)
{
    return node->attr_count == 1 && node->attrs[0] >= 0 && node->attrs[0] < node->shape.rank;
}

static bool equal_off_axis(ws_shape a, const ws_shape *b, int64_t axis)
{
    a.sizes[axis] = b->sizes[axis];
    return ws_shape_equal(&a, b);
}

static bool like_first(const facts *node)
{
    return node->dtype == node->dtypes[0] && ws_shape_equal(&node->shape, &node->shapes[0]);
}

static bool reduction_valid(const facts *node, ws_op op, int64_t axes)
{
    ws_shape shape = node->shapes[0];
    for (int axis = 0; axis < shape.rank; axis++) {
        if (!(axes >> axis & 1)) continue;
        if (op != WS_SUM && !shape.sizes[axis]) return false;
        shape.sizes[axis] = 1;
    }
    return axes >> shape.rank == 0 && ws_shape_equal(&shape, &node->shape) &&
           ws_is_accepted(WS_ACCEPTS_NUMBER, node->dtypes[0]) &&
           node->dtype == (op == WS_ARGMAX ? WS_I64 : node->dtypes[0]);
}

/* `picked` is the side with one element for each index. */
static bool indexing_valid(const facts *node, const ws_shape *picked)
{
    if (!has_axis(node)) return false;
    int64_t axis = node->attrs[0];
    return node->dtype == node->dtypes[0] && node->dtypes[1] == WS_I64 &&
           node->shapes[1].rank == picked->rank && ws_broadcasts_to(&node->shapes[1], picked) &&
           node->shapes[1].sizes[axis] == picked->sizes[axis] &&
           equal_off_axis(node->shapes[0], picked, axis) &&
           (node->shapes[0].sizes[axis] || !ws_shape_elements(picked));
}

static bool order_valid(const facts *node)
{
    const int last = node->shape.rank - 1;
    return last >= 0 && node->attr_count == 1 && node->attrs[0] >= 0 && node->attrs[0] <= 3 &&
           node->dtype == WS_I64 && node->dtypes[0] == WS_I64 &&
           equal_off_axis(node->shapes[0], &node->shape, last) &&
           ws_at_example(node->shape.sizes[last]) <= ws_at_example(node->shapes[0].sizes[last]);
}

static bool matmul_valid(const facts *node)
{
    int rank = node->shape.rank;
    ws_dtype summed_in = ws_is_half(node->dtypes[0]) ? WS_F32 : node->dtypes[0];
    return rank >= 2 && !node->attr_count && ws_is_accepted(WS_ACCEPTS_FLOAT, node->dtype) &&
           summed_in == node->dtype && node->dtypes[1] == node->dtypes[0] &&
           equal_off_axis(node->shapes[0], &node->shape, rank - 1) &&
           equal_off_axis(node->shapes[1], &node->shape, rank - 2) &&
           node->shapes[0].sizes[rank - 1] == node->shapes[1].sizes[rank - 2];
}

static bool concat_valid(const ws_graph *graph, ws_id id, const facts *node)
{
    if (!has_axis(node)) return false;
    int64_t axis = node->attrs[0], total = 0;
    for (int i = 0; i < ws_operand_count(graph, id); i++) {
        ws_shape part = ws_shape_of(graph, ws_operand(graph, id, i));
        if (ws_dtype_of(graph, ws_operand(graph, id, i)) != node->dtype ||
            !equal_off_axis(part, &node->shape, axis) || ws_at_example(total) >> MAX_ELEMENTS_LOG2)
            return false;
        total = ws_plus(total, part.sizes[axis]);
    }
    return ws_at(graph, id)->operand_count && total == node->shape.sizes[axis];
}

static bool memory_valid(const facts *node, int leading_attrs)
{
    return node->attr_count == leading_attrs + node->shape.rank && node->attrs[0] >= 0 &&
           stays_inside(&node->shape, 0, node->attrs + leading_attrs, (int64_t)1 << MAX_ELEMENTS_LOG2);
}

static bool output_valid(const ws_graph *graph, ws_id id, const facts *node)
{
    if (!memory_valid(node, 2) || !like_first(node)) return false;
    int64_t input = node->attrs[1];
    if (input == WS_FRESH || input == WS_OVERLAPS) return true;
    if (input < 0 || input >= id || ws_op_of(graph, (ws_id)input) != WS_INPUT) return false;
    ws_shape shape = ws_shape_of(graph, (ws_id)input);
    return ws_shape_equal(&shape, &node->shape) && ws_dtype_of(graph, (ws_id)input) == node->dtype;
}

static bool delegate_valid(const ws_graph *graph, ws_id id, const facts *node)
{
    if (node->attr_count != 2 || node->attrs[1] < 0 || node->attrs[1] >= ws_count(graph) - id) return false;
    for (ws_id result = id + 1; result <= id + node->attrs[1]; result++)
        if (ws_op_of(graph, result) != WS_RESULT) return false;
    return true;
}

static bool structured_valid(const ws_graph *graph, ws_id id, const facts *node)
{
    ws_op op = ws_op_of(graph, id);
    const ws_shape *first = &node->shapes[0];
    switch (op) {
    case WS_INPUT: return memory_valid(node, 1);
    case WS_SCALAR:
        return node->attr_count == 1 && node->attrs[0] >= 0 && !node->shape.rank && node->dtype == WS_F64;
    case WS_CONST: return node->attr_count == 1 && !node->shape.rank;
    case WS_IOTA: return (node->shape.rank == 1 && node->dtype == WS_I64) || ws_is_varying_const(graph, id);
    case WS_CAST: return ws_shape_equal(&node->shape, first);
    case WS_BITCAST:
        return ws_shape_equal(&node->shape, first) && node->dtype != WS_BOOL && node->dtypes[0] != WS_BOOL &&
               ws_dtypes[node->dtype].bytes == ws_dtypes[node->dtypes[0]].bytes;
    case WS_VIEW:
        return node->attr_count == 1 + node->shape.rank && node->dtype == node->dtypes[0] &&
               stays_inside(&node->shape, node->attrs[0], node->attrs + 1, ws_shape_elements(first));
    case WS_PLACE:
        return node->attr_count == 1 + node->shapes[1].rank && like_first(node) &&
               node->dtype == node->dtypes[1] &&
               stays_inside(&node->shapes[1], node->attrs[0], node->attrs + 1, ws_shape_elements(first));
    case WS_CONCAT: return concat_valid(graph, id, node);
    case WS_SUM:
    case WS_MAX:
    case WS_MIN: return node->attr_count == 1 && reduction_valid(node, op, node->attrs[0]);
    case WS_ARGMAX: return has_axis(node) && reduction_valid(node, op, (int64_t)1 << node->attrs[0]);
    case WS_ORDER: return order_valid(node);
    case WS_CUMPROD:
    case WS_CUMSUM:
        return has_axis(node) && like_first(node) && ws_is_accepted(WS_ACCEPTS_NUMBER, node->dtype);
    case WS_MATMUL: return matmul_valid(node);
    case WS_RECUR:
    case WS_RECUR_BACK: return ws_recurrence_valid(graph, id);
    case WS_ATTEND:
    case WS_ATTEND_BACK: return ws_attention_valid(graph, id);
    case WS_GATHER: return indexing_valid(node, &node->shape);
    case WS_SCATTER:
    case WS_SCATTER_ADD:
    case WS_SCATTER_MAX:
        return like_first(node) && node->dtypes[2] == node->dtype && indexing_valid(node, &node->shapes[2]) &&
               (op == WS_SCATTER || ws_is_accepted(WS_ACCEPTS_NUMBER, node->dtype));
    case WS_CHECK: return node->attr_count == 3 && (node->dtypes[0] == WS_I64 || node->dtypes[0] == WS_BOOL);
    case WS_DELEGATE: return delegate_valid(graph, id, node);
    case WS_RESULT: {
        ws_id delegate = ws_operand(graph, id, 0);
        return node->attr_count == 1 && ws_op_of(graph, delegate) == WS_DELEGATE &&
               node->attrs[0] == id - delegate - 1 && node->attrs[0] < ws_attrs(graph, delegate)[1];
    }
    case WS_OUTPUT: return output_valid(graph, id, node);
    default: return ws_is_sliding(op) && ws_sliding_valid(graph, id);
    }
}

static bool node_valid(const ws_graph *graph, ws_id id)
{
    const ws_node *header = ws_at(graph, id);
    const ws_op_info *info = &ws_ops[header->op];
    if (header->dtype >= WS_DTYPE_COUNT || header->rank > WS_MAX_RANK) return false;
    if (info->operands >= 0 && (int)header->operand_count != info->operands) return false;
    facts node = {.attrs = ws_attrs(graph, id),
                  .attr_count = header->attr_count,
                  .dtype = (ws_dtype)header->dtype,
                  .shape = ws_shape_of(graph, id)};
    if (!sizes_valid(&node.shape)) return false;
    for (int i = 0; i < (int)header->operand_count; i++) {
        ws_id operand = ws_operand(graph, id, i);
        if (operand < 0 || operand >= id) return false;
        ws_op source = ws_op_of(graph, operand);
        if (source == WS_CHECK || source == WS_OUTPUT || (source == WS_DELEGATE) != (header->op == WS_RESULT))
            return false;
        if (i >= 3) continue;
        node.dtypes[i] = ws_dtype_of(graph, operand);
        node.shapes[i] = ws_shape_of(graph, operand);
    }
    if (info->kind == WS_KIND_POINTWISE) return pointwise_valid(graph, id);
    if (info->kind == WS_KIND_MARKER) return node.attr_count == 1 && like_first(&node);
    return structured_valid(graph, id, &node);
}

ws_status ws_verify(const ws_graph *graph, ws_error *error)
{
    if (graph->failed) return ws_fail(error, WS_NO_MEMORY, "out of memory while building a graph");
    for (ws_id id = 0; id < ws_count(graph); id++) {
        if (ws_at(graph, id)->op >= WS_OP_COUNT) return ws_fail(error, WS_INVALID, "v%d has no operator", id);
        if (!node_valid(graph, id))
            return ws_fail(error, WS_INVALID, "v%d breaks the rules of %s", id,
                           ws_ops[ws_op_of(graph, id)].name);
    }
    return WS_OK;
}
