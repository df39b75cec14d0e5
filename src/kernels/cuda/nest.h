/* Prints one nest for a GPU. */
#pragma once

#include "kernels/cuda/schedule.h"

/* The body of `void nest_N(const ws_word *at, unsigned block)`, where `at` is the nest's first word. What
 * varies is added to `sizes`, which the caller declares. */
void ws_cuda_emit_nest(const ws_cuda_schedule *cuda, int32_t number, ws_size_list *sizes, ws_text *out);
