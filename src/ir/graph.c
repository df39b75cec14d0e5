#include "ir/graph.h"

#include <stdlib.h>
#include <string.h>

/* The spare elements keep both pools allocated, so that accessors never offset a null pointer. */
static bool reserve(ws_graph *graph, size_t nodes, size_t operands, size_t numbers)
{
    graph->failed = graph->failed || graph->nodes.count + nodes > INT32_MAX / 64 ||
                    !WS_RESERVE(graph->nodes, nodes) || !WS_RESERVE(graph->operands, operands + 1) ||
                    !WS_RESERVE(graph->numbers, numbers + 1);
    return !graph->failed;
}

bool ws_make_room(ws_graph *graph, const ws_graph *from)
{
    return reserve(graph, from->nodes.count, from->operands.count, from->numbers.count);
}

ws_id ws_append(ws_graph *graph, const ws_spec *spec)
{
    if (!reserve(graph, 1, (size_t)spec->operand_count, (size_t)spec->rank + (size_t)spec->attr_count))
        return 0;
    graph->nodes.items[graph->nodes.count] = (ws_node){.op = (uint8_t)spec->op,
                                                       .dtype = (uint8_t)spec->dtype,
                                                       .rank = (uint8_t)spec->rank,
                                                       .attr_count = (uint8_t)spec->attr_count,
                                                       .operand_count = (uint32_t)spec->operand_count,
                                                       .operands_at = (uint32_t)graph->operands.count,
                                                       .numbers_at = (uint32_t)graph->numbers.count};
    for (int i = 0; i < spec->operand_count; i++)
        graph->operands.items[graph->operands.count++] = spec->operands[i];
    for (int i = 0; i < spec->rank; i++)
        graph->numbers.items[graph->numbers.count++] = spec->sizes[i];
    for (int i = 0; i < spec->attr_count; i++)
        graph->numbers.items[graph->numbers.count++] = spec->attrs[i];
    return (ws_id)graph->nodes.count++;
}

ws_id ws_append_copy(ws_graph *graph, const ws_graph *from, ws_id id, const ws_id *renamed)
{
    const ws_node original = *ws_at(from, id);
    if (!reserve(graph, 1, original.operand_count, (size_t)original.rank + original.attr_count) ||
        (size_t)id >= from->nodes.count)
        return 0;
    ws_id copy = ws_copy_into_room(graph, from, id, renamed);
    if (original.op == WS_OUTPUT && ws_attrs(from, id)[1] >= 0)
        graph->numbers.items[ws_at(graph, copy)->numbers_at + original.rank + 1] =
            renamed[ws_attrs(from, id)[1]];
    return copy;
}

void ws_graph_truncate(ws_graph *graph, ws_id count)
{
    if (count >= ws_count(graph)) return;
    graph->operands.count = ws_at(graph, count)->operands_at;
    graph->numbers.count = ws_at(graph, count)->numbers_at;
    graph->nodes.count = (size_t)count;
}

void ws_graph_clear(ws_graph *graph)
{
    graph->nodes.count = graph->operands.count = graph->numbers.count = 0;
    graph->failed = false;
    graph->variant = 0;
}

void ws_graph_free(ws_graph *graph)
{
    free(graph->nodes.items);
    free(graph->operands.items);
    free(graph->numbers.items);
    *graph = (ws_graph){0};
}

#define BYTES(array) ((array).count * sizeof *(array).items)
#define COPY(to, from) \
    (WS_RESERVE(to, (from).count + 1) && (!(from).count || memcpy((to).items, (from).items, BYTES(from))) && \
     ((to).count = (from).count, true))
#define SAME(a, b) ((a).count == (b).count && (!(a).count || !memcmp((a).items, (b).items, BYTES(a))))

bool ws_graph_copy(ws_graph *copy, const ws_graph *graph)
{
    ws_graph_clear(copy);
    copy->variant = graph->variant;
    copy->failed = !(COPY(copy->nodes, graph->nodes) && COPY(copy->operands, graph->operands) &&
                     COPY(copy->numbers, graph->numbers));
    return !copy->failed;
}

bool ws_graph_equal(const ws_graph *a, const ws_graph *b)
{
    return a->variant == b->variant && SAME(a->nodes, b->nodes) && SAME(a->operands, b->operands) &&
           SAME(a->numbers, b->numbers);
}

uint64_t ws_hash_bytes(uint64_t seed, const void *bytes, size_t length)
{
    const unsigned char *next = bytes;
    for (size_t done = 0; done < length; done += sizeof(uint64_t)) {
        uint64_t word = 0;
        if (length - done >= sizeof word)
            memcpy(&word, next + done, sizeof word);
        else
            memcpy(&word, next + done, length - done);
        seed = (seed ^ word) * 0x9E3779B97F4A7C15U;
        seed ^= seed >> 29U;
    }
    return seed;
}

uint64_t ws_graph_hash(const ws_graph *graph)
{
    uint64_t hash = ws_hash_bytes(1 + graph->variant, graph->nodes.items, BYTES(graph->nodes));
    hash = ws_hash_bytes(hash, graph->operands.items, BYTES(graph->operands));
    return ws_hash_bytes(hash, graph->numbers.items, BYTES(graph->numbers));
}

void ws_mark_operands(const ws_graph *graph, bool *marked)
{
    for (ws_id id = ws_count(graph) - 1; id >= 0; id--)
        for (int i = 0; marked[id] && i < ws_operand_count(graph, id); i++)
            marked[ws_operand(graph, id, i)] = true;
}

static bool is_alias(ws_op op)
{
    return op == WS_VIEW || ws_ops[op].kind == WS_KIND_MARKER;
}

static double own_bytes(const ws_graph *graph, ws_id id)
{
    ws_op op = ws_op_of(graph, id);
    if (is_alias(op) || op == WS_INPUT || op == WS_OUTPUT) return 0;
    return (double)ws_elements(graph, id) * (double)ws_dtypes[ws_dtype_of(graph, id)].bytes;
}

double ws_peak_bytes(const ws_graph *graph)
{
    bool *alive = calloc((size_t)ws_count(graph) + 1, sizeof *alive);
    double held = 0, peak = 0;
    for (ws_id id = ws_count(graph) - 1; alive && id >= 0; id--) {
        if (!alive[id] && ws_op_of(graph, id) != WS_OUTPUT) continue;
        for (int i = 0; i < ws_operand_count(graph, id); i++) {
            ws_id operand = ws_operand(graph, id, i);
            while (!alive[operand]) {
                alive[operand] = true;
                held += own_bytes(graph, operand);
                if (is_alias(ws_op_of(graph, operand))) operand = ws_operand(graph, operand, 0);
            }
        }
        if (held > peak) peak = held;
        held -= own_bytes(graph, id);
    }
    free(alive);
    return peak;
}

ws_shape ws_shape_of(const ws_graph *graph, ws_id id)
{
    ws_shape shape = {.rank = ws_at(graph, id)->rank};
    for (int axis = 0; axis < shape.rank; axis++)
        shape.sizes[axis] = ws_sizes(graph, id)[axis];
    return shape;
}

int64_t ws_shape_elements(const ws_shape *shape)
{
    int64_t elements = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        elements = ws_times(elements, shape->sizes[axis]);
    return elements;
}

int64_t ws_elements(const ws_graph *graph, ws_id id)
{
    ws_shape shape = ws_shape_of(graph, id);
    return ws_shape_elements(&shape);
}

bool ws_shape_equal(const ws_shape *a, const ws_shape *b)
{
    if (a->rank != b->rank) return false;
    for (int axis = 0; axis < a->rank; axis++)
        if (a->sizes[axis] != b->sizes[axis]) return false;
    return true;
}

bool ws_broadcasts_to(const ws_shape *from, const ws_shape *to)
{
    if (from->rank > to->rank) return false;
    for (int axis = 0; axis < from->rank; axis++) {
        int64_t size = from->sizes[axis];
        if (size != 1 && size != to->sizes[to->rank - from->rank + axis]) return false;
    }
    return true;
}

ws_shape ws_broadcast_shapes(const ws_shape *a, const ws_shape *b)
{
    ws_shape both = {.rank = a->rank > b->rank ? a->rank : b->rank};
    for (int back = 1; back <= both.rank; back++) {
        int64_t size = back <= a->rank ? a->sizes[a->rank - back] : 1;
        both.sizes[both.rank - back] = size == 1 && back <= b->rank ? b->sizes[b->rank - back] : size;
    }
    return both;
}

void ws_row_major(const ws_shape *shape, int64_t *strides)
{
    int64_t stride = 1;
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        strides[axis] = stride;
        stride = ws_times(stride, shape->sizes[axis]);
    }
}

double ws_const_value(const ws_graph *graph, ws_id id)
{
    int64_t bits = ws_attrs(graph, id)[0];
    double value = (double)bits;
    if (ws_is_float(ws_dtype_of(graph, id))) memcpy(&value, &bits, sizeof value);
    return value;
}
