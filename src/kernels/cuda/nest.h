/* Prints one step for a GPU. */
#ifndef WS_KERNELS_CUDA_NEST_H
#define WS_KERNELS_CUDA_NEST_H

#include "kernels/cuda/schedule.h"

/* The body of `void step_N(const ws_word *at, unsigned block)`, where `at` is the step's first word. */
void ws_cuda_emit_step(const ws_cuda_plan *plan, int32_t number, ws_text *out);

#endif
