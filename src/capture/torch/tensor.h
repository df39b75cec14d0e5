/* Reads and makes torch tensors without linking against libtorch. The caller has hidden our modes. */
#pragma once

#include "capture/torch/host.h"
#include "capture/torch/layout.h"

typedef struct {
    PyObject *object; /* borrowed */
    ws_tensor_desc layout;
} ws_tensor;

/* DLPack's DLPackExchangeAPI, as of this minor version. */
enum { WS_DLPACK_MINOR = 3 };
typedef struct {
    uint32_t major, minor;
    void *previous, *allocator;
    int (*to_managed)(void *object, void *managed_tensor);
    int (*from_managed)(void *managed_tensor, void **object);
    int (*describe)(void *object, void *tensor);
    void *current_stream;
} ws_dl_exchange;

int ws_bind_dlpack(void);
const ws_dl_exchange *ws_dlpack_exchange(void);

static inline bool ws_is_tensor(PyObject *object)
{
    return PyObject_TypeCheck(object, (PyTypeObject *)ws_py_torch.Tensor);
}

/* False, with no exception, for all but a strided Tensor or Parameter, on the CPU or a GPU, whose dtype and
 * rank the IR has. A complex one is described as its pairs of parts, as `view_as_real` gives them. It moves a
 * checkpoint's weight to aligned memory if that is needed. */
bool ws_describe(PyObject *object, ws_tensor *tensor);
/* Only its layout, which a subclass has too. It runs no Python. */
bool ws_read_layout(PyObject *object, ws_tensor_desc *layout);
/* ws_describe for an object that must be such a tensor: 0, or -1 with an exception. */
int ws_require_tensor(PyObject *object, ws_tensor *tensor);
/* Whether the tensor is on the CPU, and laid out like `layout` unless that is NULL. `data` is then set. */
bool ws_has_layout(PyObject *tensor, const ws_tensor_desc *layout, char **data);
/* Unwritten memory in this layout, whose `data` is then set. */
PyObject *ws_new_tensor(ws_tensor_desc *layout);

/* A tensor on the CPU's memory in this layout, which it does not own. */
PyObject *ws_tensor_on(const ws_tensor_desc *layout);
/* These three give what torch would say of a tensor in this layout, which differs if it is complex. */
PyObject *ws_torch_dtype(const ws_tensor_desc *layout); /* borrowed */
PyObject *ws_torch_sizes(const ws_tensor_desc *layout);
PyObject *ws_torch_strides(const ws_tensor_desc *layout);

int ws_requires_grad(PyObject *tensor);
/* -1 for an inference tensor, which has none. */
int64_t ws_version(PyObject *tensor);
/* Tells autograd that each tensor of the list has been written to. */
int ws_bump_versions(PyObject *tensors);

PyObject *ws_integers(const int64_t *numbers, int count);
/* The reverse: the count, at most `limit`. */
int ws_parse_integers(PyObject *sequence, int64_t *numbers, int limit);
