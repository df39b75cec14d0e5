/* Arithmetic on where a tensor's elements lie in memory. */
#pragma once

#include "runtime/cpu/program.h"

typedef ws_buffer ws_tensor_desc;

/* From the first element to the end of the last. */
size_t ws_span(const ws_tensor_desc *layout);
/* Whether the elements fill the span, each once, with the axes in any order. */
bool ws_is_dense(const ws_tensor_desc *layout);
/* To its element's size. A graph can read a copy of memory that is not, and cannot write to it. */
bool ws_is_aligned(const ws_tensor_desc *layout);
bool ws_same_layout(const ws_tensor_desc *a, const ws_tensor_desc *b);
bool ws_spans_overlap(const ws_tensor_desc *a, const ws_tensor_desc *b);
bool ws_span_contains(const ws_tensor_desc *outer, const ws_tensor_desc *inner);
/* Whether two layouts plainly share no element although their spans overlap, as two columns do. */
bool ws_are_interleaved(const ws_tensor_desc *a, const ws_tensor_desc *b);
/* The layout of a gradient or of zeros_like: the same strides if they are dense, else row-major. */
ws_tensor_desc ws_layout_like(const ws_tensor_desc *layout);

/* `value` is that of the dense `whole`. These give the value of `part`, and that of `whole` once `part` is
 * set, where `part` has the same dtype and lies within `whole`. */
ws_id ws_read_part(ws_graph *graph, const ws_tensor_desc *whole, ws_id value, const ws_tensor_desc *part);
ws_id ws_write_part(ws_graph *graph, const ws_tensor_desc *whole, ws_id value, const ws_tensor_desc *part,
                    ws_id written);
