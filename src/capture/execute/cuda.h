/* Graphs whose tensors are on a GPU. python/wholestep/backends/cuda.py is the other half.
 *
 * A device is numbered as in ws_buffer. A graph runs on the GPU if any of its slots is there; the values
 * within it have no device. A program is not run for real until a trial on scratch memory has agreed with
 * PyTorch. */
#ifndef WS_CAPTURE_EXECUTE_CUDA_H
#define WS_CAPTURE_EXECUTE_CUDA_H

#include "module/function.h"
#include "runtime/cuda/program.h"

struct ws_gpu_code {
    ws_gpu_program *program;
    int device;
    long settings;       /* those it was built for, as cuda.settings gives them */
    PyObject *workspace; /* of the latest run, kept so that the next finds it at the same address */
    bool checked, running;
};

/* Whether a tensor on a GPU has been described. */
extern bool ws_gpus_in_use;
/* Whether tensors on GPUs can be captured. It sets no exception. */
bool ws_gpus_are_usable(void);
/* Borrowed: the torch.device. */
PyObject *ws_device_object(int device);

/* Bytes, as python/wholestep/backends/running.py takes them. */
PyObject *ws_memory_object(void *data, size_t bytes, int device);
/* Fills it with NaN, or with zero if it is not of floats. It may be called with an exception set. */
void ws_spoil_memory(const ws_tensor_desc *layout);

/* After each call that is recorded into a graph on a GPU, since the user may have changed the stream. */
int ws_note_stream(ws_session *session);
/* Before a flush's run. It completes the graph's identity. */
int ws_enter_device(ws_session *session);
/* A graph runs on one stream of one GPU. If its calls used more, the host waits for them all, before and
 * after. */
int ws_synchronize_if_scattered(const ws_session *session);

/* Gives `compiled` its code for the session's graph, and leaves the status of that in `built`. */
int ws_build_for_gpu(const ws_session *session, ws_executable *compiled, ws_status *built, ws_error *error);
/* As ws_run_compiled. The outcome is WS_NODE_FAILED, and nothing has run, if the code cannot be used just
 * now. */
int ws_run_on_gpu(ws_gpu_code *code, const ws_bindings *bindings, ws_status *outcome);
void ws_gpu_code_free(ws_gpu_code *code);

extern PyMethodDef ws_device_functions[];

#endif
