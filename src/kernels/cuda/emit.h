/* Prints a schedule as one CUDA file. Equal nests share a function, and equal launches a kernel:
 *
 *     extern "C" __global__ void kernel_N(const ws_word *table)
 *
 * takes the table from its launch's first word, on a grid of the launch's blocks. */
#pragma once

#include "kernels/cuda/schedule.h"

/* Sets the function of each kernel's launch, and returns how many there are. */
int32_t ws_cuda_emit(ws_cuda_schedule *cuda, ws_text *out);
