/* The graph: nodes in one array, in execution order, naming each other by index.
 *
 * Start a graph zeroed. Appending never reports failure: it sets `failed`, and every id stays safe to read,
 * so a builder checks once at the end. Pointers from the accessors last only until the next append.
 *
 * INPUT and OUTPUT share one numbering of slots, each used once. Strides count elements, and are not
 * negative. Inputs may overlap each other. An OUTPUT's `overwrites` says what its memory overlaps:
 *   WS_FRESH    nothing else, so it may be written at any time, and be read back;
 *   an id       exactly that INPUT (same address, dtype, shape and strides) and nothing else;
 *   WS_OVERLAPS anything: it is stored after every read of every input, in order among its kind.
 * Only WS_FRESH outputs may be written before the last CHECK and DELEGATE have succeeded. */
#pragma once

#include <stdint.h>

#include "ir/numbers.h"
#include "ir/ops.h"
#include "support/array.h"
#include "support/status.h"
#include "support/text.h"

enum { WS_MAX_RANK = 8, WS_NONE = -1, WS_FRESH = -1, WS_OVERLAPS = -2 };

typedef int32_t ws_id;

typedef struct {
    int rank;
    int64_t sizes[WS_MAX_RANK];
} ws_shape;

typedef struct {
    uint8_t op, dtype, rank, attr_count;
    uint32_t operand_count;
    uint32_t operands_at; /* in `operands` */
    uint32_t numbers_at;  /* in `numbers`: the sizes, then the attrs */
} ws_node;

typedef struct {
    WS_ARRAY(ws_node) nodes;
    WS_ARRAY(ws_id) operands;
    WS_ARRAY(int64_t) numbers;
    bool failed;
    uint64_t variant; /* the caller's, to tell apart graphs that have the same nodes but run differently */
} ws_graph;

/* A node before it is appended. Its pointers must not lead into the graph that receives it. */
typedef struct {
    ws_op op;
    ws_dtype dtype;
    int rank, operand_count, attr_count;
    const int64_t *sizes;
    const ws_id *operands;
    const int64_t *attrs;
} ws_spec;

ws_id ws_append(ws_graph *graph, const ws_spec *spec);
/* Appends node `id` of another graph, with each node that it names replaced by its entry in `renamed`. */
ws_id ws_append_copy(ws_graph *graph, const ws_graph *from, ws_id id, const ws_id *renamed);
/* Reserves what all of `from` would take, for ws_copy_into_room. False if the graph has failed. */
bool ws_make_room(ws_graph *graph, const ws_graph *from);
/* Drops the nodes from `count` on. */
void ws_graph_truncate(ws_graph *graph, ws_id count);
void ws_graph_clear(ws_graph *graph); /* keeps the memory */
void ws_graph_free(ws_graph *graph);
bool ws_graph_copy(ws_graph *copy, const ws_graph *graph);
bool ws_graph_equal(const ws_graph *a, const ws_graph *b);
uint64_t ws_graph_hash(const ws_graph *graph);
uint64_t ws_hash_bytes(uint64_t seed, const void *bytes, size_t length);
/* Sets the entry of every node that an already marked node depends on. */
void ws_mark_operands(const ws_graph *graph, bool *marked);

/* The most that values occupy at once if each is stored whole, from its node to its last reader. Inputs and
 * views occupy nothing. Zero if memory runs out. */
double ws_peak_bytes(const ws_graph *graph);

ws_status ws_verify(const ws_graph *graph, ws_error *error);
void ws_dump(const ws_graph *graph, ws_text *out);

static inline ws_id ws_count(const ws_graph *graph)
{
    return (ws_id)graph->nodes.count;
}

static inline const ws_node *ws_at(const ws_graph *graph, ws_id id)
{
    static const ws_node missing = {.op = WS_IOTA};
    return (size_t)id < graph->nodes.count ? &graph->nodes.items[id] : &missing;
}

static inline ws_op ws_op_of(const ws_graph *graph, ws_id id)
{
    return (ws_op)ws_at(graph, id)->op;
}

static inline ws_dtype ws_dtype_of(const ws_graph *graph, ws_id id)
{
    return (ws_dtype)ws_at(graph, id)->dtype;
}

static inline int ws_operand_count(const ws_graph *graph, ws_id id)
{
    return (int)ws_at(graph, id)->operand_count;
}

static inline ws_id ws_operand(const ws_graph *graph, ws_id id, int number)
{
    return graph->operands.items[ws_at(graph, id)->operands_at + (uint32_t)number];
}

static inline const int64_t *ws_sizes(const ws_graph *graph, ws_id id)
{
    return graph->numbers.items + ws_at(graph, id)->numbers_at;
}

static inline const int64_t *ws_attrs(const ws_graph *graph, ws_id id)
{
    return ws_sizes(graph, id) + ws_at(graph, id)->rank;
}

/* Inside the back end, a CONST that varies is an IOTA of no axes, whose attr is its value as a handle. */
static inline bool ws_is_varying_const(const ws_graph *graph, ws_id id)
{
    const ws_node *node = ws_at(graph, id);
    return node->op == WS_IOTA && !node->rank && node->attr_count == 1 && ws_varies(ws_attrs(graph, id)[0]);
}

/* ws_append_copy for any node but an OUTPUT, once there is room. Each warm call does this for every node. */
static inline ws_id ws_copy_into_room(ws_graph *graph, const ws_graph *from, ws_id id, const ws_id *renamed)
{
    ws_node node = from->nodes.items[id];
    const ws_id *operands = from->operands.items + node.operands_at;
    const int64_t *numbers = from->numbers.items + node.numbers_at;
    node.operands_at = (uint32_t)graph->operands.count;
    node.numbers_at = (uint32_t)graph->numbers.count;
    graph->operands.count += node.operand_count;
    graph->numbers.count += (size_t)node.rank + node.attr_count;
    graph->nodes.items[graph->nodes.count] = node;
    for (uint32_t i = 0; i < node.operand_count; i++)
        graph->operands.items[node.operands_at + i] = renamed[operands[i]];
    for (int i = 0; i < node.rank + node.attr_count; i++)
        graph->numbers.items[node.numbers_at + i] = numbers[i];
    return (ws_id)graph->nodes.count++;
}

ws_shape ws_shape_of(const ws_graph *graph, ws_id id);
int64_t ws_shape_elements(const ws_shape *shape);
int64_t ws_elements(const ws_graph *graph, ws_id id);
/* For estimates, where sizes may vary as in ir/numbers.h. */
static inline int64_t ws_typical_elements(const ws_graph *graph, ws_id id)
{
    return ws_typical(ws_elements(graph, id));
}

bool ws_shape_equal(const ws_shape *a, const ws_shape *b);
bool ws_broadcasts_to(const ws_shape *from, const ws_shape *to);
ws_shape ws_broadcast_shapes(const ws_shape *a, const ws_shape *b);
void ws_row_major(const ws_shape *shape, int64_t *strides);
double ws_const_value(const ws_graph *graph, ws_id id);
