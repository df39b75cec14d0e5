/* Turns CUDA source into machine code, through the on-disk cache and NVRTC. It needs no GPU. Thread-safe. */
#pragma once

#include "runtime/cuda/nvidia.h"

/* An image for cuModuleLoadData, which the caller frees; or NULL, with NVRTC's log as the message. */
char *ws_cubin_for(const char *source, int architecture, ws_outcome *outcome);
