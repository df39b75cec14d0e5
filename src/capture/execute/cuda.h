/* The back end for NVIDIA's GPUs. python/wholestep/backends/cuda.py is its other half. */
#ifndef WS_CAPTURE_EXECUTE_CUDA_H
#define WS_CAPTURE_EXECUTE_CUDA_H

#include "capture/torch/host.h"

/* Opening the libraries, and the trials of python/wholestep/checking/first_run.py. */
extern PyMethodDef ws_cuda_functions[];

#endif
