/* The gradients of a range of nodes, as sums that grow during one reverse sweep.
 *
 * This is the one place that undoes broadcasting and converts dtypes. A term that covers only part of a node
 * is kept aside until the total is needed, so that n slices of one tensor never cost n whole tensors. */
#pragma once

#include "autograd/windows.h"

typedef struct {
    ws_id whole;          /* the sum of the terms that cover the node, or WS_NONE */
    int32_t last_part;    /* in `parts`, or WS_NONE */
    int32_t last_product; /* in `products`, or WS_NONE */
    int32_t product_uses;
    bool is_input;
    bool wanted; /* it is an input, or depends on one */
} ws_sum;

typedef struct {
    ws_window window;
    int32_t previous; /* the same node's, or WS_NONE */
} ws_part;

typedef struct {
    ws_id factors[2];
    int transposed;   /* which factor */
    int32_t previous; /* the same node's, or WS_NONE */
} ws_product_term;

typedef struct {
    ws_graph *graph; /* running out of memory sets its `failed` */
    ws_id first, last;
    ws_sum *by_node;
    WS_ARRAY(ws_part) parts;
    WS_ARRAY(ws_product_term) products;
} ws_sums;

bool ws_sums_start(ws_sums *sums, ws_graph *graph, ws_id first, ws_id last);
void ws_sums_free(ws_sums *sums);

/* `id` is in the range. */
static inline ws_sum *ws_sum_of(const ws_sums *sums, ws_id id)
{
    return &sums->by_node[id - sums->first];
}

bool ws_is_wanted(const ws_sums *sums, ws_id id);

/* The next three take a wanted node. */

/* `term` has any dtype. It is summed over the axes along which the node broadcasts to it. */
void ws_add_term(ws_sums *sums, ws_id id, ws_id term);
/* `window` is one-to-one, and its value has the node's dtype. */
void ws_add_window(ws_sums *sums, ws_id id, const ws_window *window);
/* Removes and returns the sum of the whole terms so far, or zeros, for a rule that adds to it in place. */
ws_id ws_take_sum(ws_sums *sums, ws_id id);

/* The gradient so far, or WS_NONE. */
ws_id ws_total(ws_sums *sums, ws_id id);

/* Expands `value` along the axes where `shape` is larger. */
ws_id ws_broadcast_with(ws_graph *graph, ws_id value, const ws_shape *shape);

static inline ws_dtype ws_arithmetic_dtype(ws_dtype dtype)
{
    return ws_is_half(dtype) ? WS_F32 : dtype;
}

static inline ws_id ws_widen(ws_graph *graph, ws_id value)
{
    return ws_cast(graph, value, ws_arithmetic_dtype(ws_dtype_of(graph, value)));
}

/* Zeros with the dtype of `like`. */
ws_id ws_zeros(ws_graph *graph, ws_id like, const ws_shape *shape);
