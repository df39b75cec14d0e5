#include "sizes/example.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double LARGEST_COUNT = 0x1p53;

void ws_add_bones(ws_example *example, const void *bytes, size_t length)
{
    example->failed = example->failed || !WS_RESERVE(example->skeleton, length);
    if (example->failed || !length) return;
    memcpy(example->skeleton.items + example->skeleton.count, bytes, length);
    example->skeleton.count += length;
}

void ws_add_number(ws_example *example, int64_t number, int role)
{
    example->failed =
        example->failed || !WS_PUSH(example->numbers, number) || !WS_PUSH(example->roles, (uint8_t)role);
}

void ws_add_size(ws_example *example, int64_t size, int role)
{
    signed char kind = (signed char)(size > 1 ? 2 : size < -1 ? -2 : size);
    ws_add_bones(example, &kind, 1);
    ws_add_number(example, size < 0 && size != INT64_MIN ? -size : size, role | WS_SIZE);
}

/* Whether a node's attr may follow sizes, as an offset does and an axis does not. */
static bool may_vary(ws_op op, int attr)
{
    return op == WS_VIEW || op == WS_PLACE || op == WS_CHECK || op == WS_CONST ||
           (op == WS_INPUT && attr >= 1) || (op == WS_OUTPUT && attr >= 2);
}

static void add_attr(ws_example *example, const ws_graph *graph, ws_id id, int attr, int role)
{
    ws_op op = ws_op_of(graph, id);
    int64_t number = ws_attrs(graph, id)[attr];
    bool varies = may_vary(op, attr);
    if (op == WS_CONST && ws_is_float(ws_dtype_of(graph, id))) {
        double value = ws_const_value(graph, id);
        varies = value != 0 && fabs(value) < LARGEST_COUNT && value == trunc(value);
        ws_add_bones(example, &varies, sizeof varies);
        if (varies) number = (int64_t)value;
        role |= WS_DOUBLE;
    }
    if (!varies) ws_add_bones(example, &number, sizeof number);
    ws_add_number(example, varies ? number : 0, role);
}

void ws_add_graph(ws_example *example, const ws_graph *graph, int role)
{
    ws_add_bones(example, &graph->variant, sizeof graph->variant);
    ws_add_bones(example, &graph->nodes.count, sizeof graph->nodes.count);
    ws_add_bones(example, graph->nodes.items, graph->nodes.count * sizeof(ws_node));
    ws_add_bones(example, graph->operands.items, graph->operands.count * sizeof(ws_id));
    for (ws_id id = 0; id < ws_count(graph); id++) {
        const ws_node *node = ws_at(graph, id);
        for (int axis = 0; axis < node->rank; axis++)
            ws_add_size(example, ws_sizes(graph, id)[axis], role);
        for (int attr = 0; attr < node->attr_count; attr++)
            add_attr(example, graph, id, attr, role);
    }
}

void ws_add_example(ws_example *example, const ws_example *more)
{
    example->failed |= more->failed;
    ws_add_bones(example, more->skeleton.items, more->skeleton.count);
    for (size_t i = 0; !example->failed && i < more->numbers.count; i++)
        ws_add_number(example, more->numbers.items[i], more->roles.items[i]);
}

bool ws_same_skeleton(const ws_example *a, const ws_example *b)
{
    return a->numbers.count == b->numbers.count && a->skeleton.count == b->skeleton.count &&
           (!a->skeleton.count || !memcmp(a->skeleton.items, b->skeleton.items, a->skeleton.count));
}

void ws_example_clear(ws_example *example)
{
    example->skeleton.count = example->numbers.count = example->roles.count = 0;
    example->failed = false;
}

void ws_example_free(ws_example *example)
{
    free(example->skeleton.items);
    free(example->numbers.items);
    free(example->roles.items);
    *example = (ws_example){0};
}

void ws_take_number(ws_cursor *cursor, int64_t *number)
{
    size_t at = cursor->at++;
    int role = cursor->example->roles.items[at];
    if (!(role & WS_VARIES)) return;
    *number = cursor->example->numbers.items[at];
    if (role & WS_DOUBLE) memcpy(number, &(double){(double)*number}, sizeof *number);
}

void ws_take_size(ws_cursor *cursor, int64_t *size)
{
    int64_t magnitude = 0;
    bool varies = cursor->example->roles.items[cursor->at] & WS_VARIES;
    ws_take_number(cursor, &magnitude);
    if (varies) *size = *size < 0 ? -magnitude : magnitude;
}

void ws_take_graph(ws_cursor *cursor, ws_graph *graph)
{
    for (size_t i = 0; i < graph->numbers.count; i++)
        ws_take_number(cursor, &graph->numbers.items[i]);
}
