/* The back end for NVIDIA's GPUs. python/wholestep/backends/cuda.py is its other half. */
#pragma once

#include "capture/torch/host.h"

/* Opening the libraries, and the trials of python/wholestep/checking/first_run.py. */
extern PyMethodDef ws_cuda_functions[];
