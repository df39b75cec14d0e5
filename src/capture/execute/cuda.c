#include "capture/execute/cuda.h"

#include "capture/execute/delegates.h"
#include "capture/execute/executable.h"
#include "capture/torch/device.h"
#include "runtime/cuda/program.h"

enum { TF32 = 1, DETERMINISTIC = 2, BLOCKING_CHECKS = 4 }; /* the bits of cuda.settings */

typedef struct {
    ws_gpu_program *program;
    int device;
    long settings;       /* those it was built for, as cuda.settings gives them */
    PyObject *workspace; /* of the latest run, kept so that the next finds it at the same address */
    bool running;
} gpu_code;

/* A program that a delegate ran would share the workspace of the one that called the delegate. */
static _Thread_local bool launching;

/* Streams. */

static int find_stream(int device, void **stream)
{
    PyObject *handle = PyObject_CallFunction(ws_py_gpu.current_stream, "i", device - 1);
    *stream = handle ? PyLong_AsVoidPtr(handle) : NULL;
    return ws_steal_status(handle);
}

/* The user may have changed it since the last call. */
static int note_stream(ws_session *session)
{
    void *stream = NULL;
    if (find_stream(session->placement.device, &stream)) return -1;
    session->placement.several_streams |=
        session->placement.has_stream && stream != session->placement.stream;
    session->placement.stream = stream;
    session->placement.has_stream = true;
    return 0;
}

/* A graph runs on one stream of one GPU. If its calls used more, the host waits for them all. */
static int synchronize_if_scattered(ws_session *session)
{
    const ws_placement *placement = &session->placement;
    for (size_t i = 0; (placement->several_streams || placement->several_devices) && i < session->slots.count;
         i++) {
        size_t first = 0;
        int device = session->slots.items[i].device;
        while (session->slots.items[first].device != device)
            first++;
        if (device && first == i &&
            ws_steal_status(PyObject_CallOneArg(ws_py_gpu.synchronize, ws_device_object(device))))
            return -1;
    }
    return 0;
}

static long read_settings(void)
{
    PyObject *bits = PyObject_CallNoArgs(ws_py_gpu.gpu_settings);
    long settings = bits ? PyLong_AsLong(bits) : -1;
    Py_XDECREF(bits);
    return settings;
}

/* Completes the graph's identity. */
static int enter_device(ws_session *session)
{
    long settings = read_settings();
    if (settings < 0 || note_stream(session)) return -1;
    uint64_t variant = (uint64_t)settings + 1;
    for (size_t i = 0; i < session->slots.count; i++)
        variant = ws_hash_bytes(variant, &session->slots.items[i].device, sizeof(int));
    session->graph.variant = variant;
    return synchronize_if_scattered(session);
}

/* Programs. */

static int build(ws_executable *executable, const ws_session *session, ws_status *built, ws_error *error)
{
    if (session->placement.several_devices) {
        *built = ws_fail(error, WS_UNSUPPORTED, "its tensors are on more than one GPU");
        return 0;
    }
    long settings = read_settings();
    bool *on_host = settings < 0 ? NULL : ws_allocate(session->slots.count, sizeof *on_host);
    gpu_code *code = on_host ? ws_allocate(1, sizeof *code) : NULL;
    if (code) {
        *code = (gpu_code){.device = session->placement.device, .settings = settings};
        for (size_t i = 0; i < session->slots.count; i++)
            on_host[i] = !session->slots.items[i].device;
        ws_gpu_settings chosen = {code->device - 1, settings & TF32, settings & DETERMINISTIC,
                                  settings & BLOCKING_CHECKS};
        PyThreadState *thread = PyEval_SaveThread();
        *built = ws_gpu_compile(&executable->graph, on_host, (int64_t)session->slots.count, &chosen,
                                &code->program, error);
        PyEval_RestoreThread(thread);
        if (*built == WS_OK)
            executable->code = code;
        else
            PyMem_Free(code);
    }
    PyMem_Free(on_host);
    return PyErr_Occurred() ? -1 : 0;
}

static void free_code(void *freed)
{
    gpu_code *code = freed;
    ws_gpu_program_free(code->program);
    Py_XDECREF(code->workspace);
    PyMem_Free(code);
}

static int launch(gpu_code *code, const ws_bindings *bindings, ws_status *outcome)
{
    void *stream = NULL;
    if (find_stream(code->device, &stream)) return -1;
    PyObject *found =
        PyObject_CallFunction(ws_py_gpu.gpu_workspace, "iNL", code->device - 1, PyLong_FromVoidPtr(stream),
                              (long long)ws_gpu_prepare(code->program, bindings->buffers));
    PyObject *workspace = NULL;
    unsigned long long address = 0;
    bool parsed = found && PyArg_ParseTuple(found, "OK", &workspace, &address);
    if (parsed) Py_XSETREF(code->workspace, Py_NewRef(workspace));
    Py_XDECREF(found);
    if (!parsed) return -1;

    ws_error error = {""};
    PyThreadState *thread = ws_gpu_report_of(code->program)->waits ? PyEval_SaveThread() : NULL;
    launching = true;
    *outcome = ws_gpu_run(code->program, bindings, stream, (void *)(uintptr_t)address, &error);
    launching = false;
    if (thread) PyEval_RestoreThread(thread);
    if (*outcome == WS_OK || *outcome == WS_NODE_FAILED) return 0;
    PyErr_Format(*outcome == WS_NO_MEMORY ? ws_py_gpu.OutOfMemoryError : PyExc_RuntimeError,
                 "wholestep could not run a step on the GPU, and %s: %s",
                 *outcome == WS_INVALID ? "may have updated some of its tensors"
                                        : "has updated none of its tensors",
                 error.message);
    return -1;
}

static int run(ws_executable *executable, ws_bindings *bindings, ws_status *outcome)
{
    gpu_code *code = executable->code;
    executable->runs++;
    long settings = read_settings();
    *outcome = WS_NODE_FAILED;
    if (settings != code->settings || !executable->is_trusted || code->running || launching)
        return settings < 0 ? -1 : 0;
    code->running = true;
    int status = launch(code, bindings, outcome);
    code->running = false;
    return status;
}

static ws_code_description describe(const void *code, int Py_UNUSED(threads))
{
    const ws_gpu_report *report = ws_gpu_report_of(((const gpu_code *)code)->program);
    return (ws_code_description){report->schedule, report->source, report->workspace_bytes};
}

const ws_backend ws_cuda_backend = {.is_asynchronous = true,
                                    .library = "cuBLAS",
                                    .supports = ws_gpu_supports,
                                    .note_call = note_stream,
                                    .before_flush = enter_device,
                                    .after_flush = synchronize_if_scattered,
                                    .build = build,
                                    .run = run,
                                    .describe = describe,
                                    .free = free_code};

/* For python/wholestep/checking/first_run.py. Each takes a program whose code is on a GPU. */

static int parse_code(PyObject *object, gpu_code **code)
{
    *code = Py_IS_TYPE(object, &ws_executable_type) && ((ws_executable *)object)->backend == &ws_cuda_backend
                ? ((ws_executable *)object)->code
                : NULL;
    if (!*code) PyErr_SetString(PyExc_ValueError, "the program has no code for a GPU");
    return *code != NULL;
}

typedef struct {
    PyObject *function;
    int device;
} trial_delegates;

static bool delegate_for_trial(void *host, int64_t slot, const ws_buffer *operands, int operand_count,
                               const ws_buffer *results, int result_count)
{
    const trial_delegates *delegates = host;
    PyGILState_STATE state = PyGILState_Ensure();
    int status =
        ws_steal_status(PyObject_CallFunction(delegates->function, "LNN", (long long)slot,
                                              ws_describe_buffers(operands, operand_count, delegates->device),
                                              ws_describe_buffers(results, result_count, delegates->device)));
    PyGILState_Release(state);
    return !status;
}

static PyObject *begin_trial(PyObject *Py_UNUSED(module), PyObject *program)
{
    gpu_code *code = NULL;
    if (!parse_code(program, &code)) return NULL;
    if (code->running || launching) Py_RETURN_FALSE;
    code->running = true;
    ws_gpu_start_over(code->program, true);
    Py_RETURN_TRUE;
}

static PyObject *run_trial(PyObject *Py_UNUSED(module), PyObject *args)
{
    gpu_code *code = NULL;
    const char *addresses = NULL, *scalars = NULL;
    Py_ssize_t length = 0;
    trial_delegates delegates;
    if (!PyArg_ParseTuple(args, "O&y#y#O", parse_code, &code, &addresses, &length, &scalars, &length,
                          &delegates.function))
        return NULL;
    delegates.device = code->device;
    ws_bindings bindings = {.buffers = (void *const *)addresses,
                            .scalars = (const double *)scalars,
                            .delegate = delegate_for_trial,
                            .host = &delegates};
    ws_status outcome = WS_OK;
    return launch(code, &bindings, &outcome) || PyErr_Occurred() ? NULL : PyBool_FromLong(outcome == WS_OK);
}

static PyObject *end_trial(PyObject *Py_UNUSED(module), PyObject *args)
{
    ws_executable *executable = NULL;
    gpu_code *code = NULL;
    int passed = 0;
    if (!PyArg_ParseTuple(args, "Op", &executable, &passed) || !parse_code((PyObject *)executable, &code))
        return NULL;
    code->running = false;
    executable->is_trusted = passed;
    ws_gpu_start_over(code->program, false);
    if (passed) Py_RETURN_NONE;
    executable->code = NULL;
    free_code(code);
    Py_RETURN_NONE;
}

static PyObject *report_on_gpu(PyObject *Py_UNUSED(module), PyObject *program)
{
    gpu_code *code = NULL;
    if (!parse_code(program, &code)) return NULL;
    const ws_gpu_report *report = ws_gpu_report_of(code->program);
    return Py_BuildValue("LLLLLs", (long long)report->kernels, (long long)report->products,
                         (long long)report->captures, (long long)report->replays,
                         (long long)report->copied_slots, report->capture_failure.message);
}

static PyObject *open_nvidia(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *names[WS_NVIDIA_LIBRARIES];
    ws_error error;
    if (!PyArg_ParseTuple(args, "yyyy", &names[WS_DRIVER], &names[WS_NVRTC], &names[WS_BLAS],
                          &names[WS_BLAS_LT]))
        return NULL;
    return ws_nvidia_open(names, &error) == WS_OK ? Py_NewRef(Py_None)
                                                  : PyErr_Format(PyExc_OSError, "%s", error.message);
}

PyMethodDef ws_cuda_functions[] = {
    {"open_nvidia", open_nvidia, METH_VARARGS, NULL}, {"begin_trial", begin_trial, METH_O, NULL},
    {"run_trial", run_trial, METH_VARARGS, NULL},     {"end_trial", end_trial, METH_VARARGS, NULL},
    {"report_on_gpu", report_on_gpu, METH_O, NULL},   {0},
};
