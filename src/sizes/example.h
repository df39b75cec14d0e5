/* Describes a graph, a call or a plan as a skeleton and a list of numbers. Two that have the same skeleton
 * may be one thing at two sizes.
 *
 * Start an example zeroed. Adding never reports failure: it sets `failed`. */
#pragma once

#include "ir/graph.h"

/* What a number is. These are bits. */
enum {
    WS_GIVEN = 1,    /* known beforehand. The others must be predicted from these */
    WS_SIZE = 2,     /* an axis's length or an integer argument, and so the best choice for a symbol */
    WS_COMPARED = 4, /* one of a call's sizes, which the call may compare with its others */
    WS_DIVISOR = 8,  /* an integer argument, by which the call may divide another size */
    WS_OPENS = 16,   /* a zero that comes before each call's numbers */
    WS_DOUBLE = 32,  /* the graph holds it as a double */
    WS_VARIES = 64,  /* in a family's model: it differs among the examples */
    WS_BOUND = 128,  /* of a slice, which a size or the other bound may clamp */
};

typedef struct {
    WS_ARRAY(char) skeleton;
    WS_ARRAY(int64_t) numbers;
    WS_ARRAY(uint8_t) roles;
    bool failed;
} ws_example;

void ws_add_bones(ws_example *example, const void *bytes, size_t length);
void ws_add_number(ws_example *example, int64_t number, int role);
/* Sizes 0 and 1 broadcast and squeeze as no others do, so they go to the skeleton. So does a sign. */
void ws_add_size(ws_example *example, int64_t size, int role);
/* Adds one number for each of the graph's own. Those that are not sizes, such as axes, are zero. */
void ws_add_graph(ws_example *example, const ws_graph *graph, int role);
void ws_add_example(ws_example *example, const ws_example *more);

bool ws_same_skeleton(const ws_example *a, const ws_example *b);
void ws_example_clear(ws_example *example); /* keeps the memory */
void ws_example_free(ws_example *example);

/* Reads an example back, in the order in which it was made. */
typedef struct {
    const ws_example *example;
    size_t at;
} ws_cursor;

/* Each changes only what varies. */
void ws_take_number(ws_cursor *cursor, int64_t *number);
void ws_take_size(ws_cursor *cursor, int64_t *size);
void ws_take_graph(ws_cursor *cursor, ws_graph *graph);
