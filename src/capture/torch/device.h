/* Devices, numbered as in ws_buffer, and their memory as Python sees it. */
#pragma once

#include "capture/torch/host.h"
#include "capture/torch/layout.h"

/* Whether a tensor on a GPU has been described. */
extern bool ws_gpus_in_use;
/* Whether tensors on GPUs can be captured. It sets no exception. */
bool ws_gpus_are_usable(void);
/* Whether PyTorch has used over half of the memory that it may. It sets no exception. */
bool ws_is_gpu_half_full(void);
/* If the exception is that a GPU is out of memory, clears it and frees what can be freed there. */
bool ws_make_gpu_room(void);
/* Borrowed: the torch.device. */
PyObject *ws_device_object(int device);

/* Bytes, as python/wholestep/backends/running.py takes them. */
PyObject *ws_memory_object(void *data, size_t bytes, int device);
/* Fills it with NaN, or with zero if it is not of floats. It may be called with an exception set. */
void ws_spoil_memory(const ws_tensor_desc *layout);
