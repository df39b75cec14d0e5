/* Attention over a long sequence, which never holds more than a block of scores. All operands are f32.
 *
 * ATTEND       (query, key, value[, mask]) gives [batch, heads, queries, width + 1]
 * ATTEND_BACK  (query, key, value, ATTEND's result, its gradient[, mask]) gives
 *              [batch, heads, queries + 2 * keys, width]: the gradients of query, key and value, in turn
 *
 * The query is [batch, heads, queries, width], and is scaled already. Key and value are [batch, heads, keys,
 * width]. The mask is added to the scores, and broadcasts to [batch, heads, queries, keys]. attrs: [causal].
 * The last column of ATTEND is the logarithm of each softmax's total, and has no derivative; nor has the
 * mask. A query whose scores are all minus infinity gives zeros. */
#pragma once

#include "ir/graph.h"

typedef struct {
    bool backward, causal;
    int64_t batch, heads, queries, keys, width;
    int mask; /* its place among the operands, or 0 */
} ws_attention;

static inline bool ws_is_attention(ws_op op)
{
    return op == WS_ATTEND || op == WS_ATTEND_BACK;
}

/* The node must be valid. */
ws_attention ws_attention_of(const ws_graph *graph, ws_id id);
bool ws_attention_valid(const ws_graph *graph, ws_id id);
/* Appends the ATTEND_BACK of an ATTEND. */
ws_id ws_attend_back(ws_graph *graph, ws_id id, ws_id gradient);
