/* Emits the operators of ir/sliding.h: single-threaded functions, specialised on sizes and strides,
 *
 *     static void sliding_N(const T *a, const T *b, T *result, void *scratch, int64_t first_row);
 *
 * The caller divides the work among threads by emitting a function for fewer images, channels or rows.
 * `scratch` is aligned to 64 bytes and belongs to the call. The result overlaps neither operand. The code
 * needs the prelude.
 *
 * If images, heights, widths or strides vary, there is a last parameter `const int64_t *sizes`.
 *
 * Any strides are correct. Images are fastest with channels last, and weights in row-major order. */
#pragma once

#include "kernels/cpu/gemm/gemm.h"

/* Appends the function at file scope, unless the set has it already. Failure shows in `text->failed`. */
ws_routine ws_emit_sliding(ws_text *text, ws_routine_set *set, const ws_sliding_kernel *given);
