#include "capture/torch/device.h"

enum { MOST_DEVICES = 129 };

bool ws_gpus_in_use;

bool ws_gpus_are_usable(void)
{
    if (ws_gpus_in_use) return true;
    int usable = ws_steal_bool(PyObject_CallNoArgs(ws_py_gpu.open_cuda));
    if (usable < 0) PyErr_Clear();
    return ws_gpus_in_use = usable > 0;
}

bool ws_is_gpu_half_full(void)
{
    int is_full = ws_gpus_in_use ? ws_steal_bool(PyObject_CallNoArgs(ws_py_gpu.is_gpu_half_full)) : 0;
    if (is_full < 0) PyErr_Clear();
    return is_full > 0;
}

bool ws_make_gpu_room(void)
{
    if (!PyErr_ExceptionMatches(ws_py_gpu.OutOfMemoryError)) return false;
    PyErr_Clear();
    return !ws_steal_status(PyObject_CallNoArgs(ws_py_gpu.make_gpu_room));
}

PyObject *ws_device_object(int device)
{
    static PyObject *objects[MOST_DEVICES];
    if (!objects[device])
        objects[device] = device ? PyObject_CallFunction(ws_py_torch.Device, "si", "cuda", device - 1)
                                 : PyObject_CallFunction(ws_py_torch.Device, "s", "cpu");
    return objects[device];
}

PyObject *ws_memory_object(void *data, size_t bytes, int device)
{
    static char nothing;
    if (!device) return PyMemoryView_FromMemory(bytes ? data : &nothing, (Py_ssize_t)bytes, PyBUF_WRITE);
    return PyObject_CallFunction(ws_py_gpu.GpuMemory, "NnO", PyLong_FromVoidPtr(data), (Py_ssize_t)bytes,
                                 ws_device_object(device));
}

void ws_spoil_memory(const ws_tensor_desc *layout)
{
    int byte = ws_is_float(layout->dtype) ? 0xFF : 0;
    if (!layout->device) {
        memset(layout->data, byte, ws_span(layout));
        return;
    }
    ws_exception raised = ws_set_aside();
    PyObject *memory = ws_memory_object(layout->data, ws_span(layout), layout->device);
    if (!memory || ws_steal_status(PyObject_CallMethod(memory, "fill", "i", byte))) PyErr_Clear();
    Py_XDECREF(memory);
    ws_raise_again(raised);
}
