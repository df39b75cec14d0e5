#include "capture/execute/cuda.h"

#include "capture/execute/delegates.h"
#include "capture/execute/executable.h"
#include "capture/torch/device.h"
#include "runtime/cuda/program.h"

enum { TF32 = 1, DETERMINISTIC = 2, BLOCKING_CHECKS = 4 }; /* the bits of cuda.settings */

typedef struct {
    ws_gpu_program *program;
    int device;
    long settings;        /* those it was built for, as cuda.settings gives them */
    PyObject *workspace;  /* of the latest run, kept so that the next finds it at the same address */
    PyObject *delegation; /* of python/wholestep/backends/cuda_delegates.py; NULL if it has no delegates */
    PyObject *delegates;  /* borrowed: a tuple, during a run */
    size_t delegate_count;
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

static bool checks_lag(void)
{
    long settings = read_settings();
    if (settings < 0) PyErr_Clear();
    return !(settings & BLOCKING_CHECKS);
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

/* Delegates. The host is a gpu_code. */

static bool call_delegate(void *host, int64_t slot, const ws_buffer *operands, int operand_count,
                          const ws_buffer *results, int result_count)
{
    const gpu_code *code = host;
    PyGILState_STATE state = PyGILState_Ensure();
    int status = ws_steal_status(
        PyObject_CallMethod(code->delegation, "run", "ONN", PyTuple_GET_ITEM(code->delegates, slot),
                            ws_describe_buffers(operands, operand_count, code->device),
                            ws_describe_buffers(results, result_count, code->device)));
    PyErr_Clear(); /* the interpreter will meet it again, in program order */
    PyGILState_Release(state);
    return !status;
}

/* Takes the result of a call and the GIL. An exception becomes the error. */
static bool conclude(PyObject *result, PyGILState_STATE state, ws_error *error)
{
    const bool succeeded = !ws_steal_status(result);
    if (!succeeded) {
        ws_exception raised = ws_set_aside();
        PyErr_NormalizeException(&raised.type, &raised.value, &raised.traceback);
        PyObject *text = PyObject_Str(raised.value);
        const char *message = text ? PyUnicode_AsUTF8(text) : NULL;
        ws_fail(error, WS_UNSUPPORTED, "PyTorch's CUDA graph failed: %s", message ? message : "");
        Py_XDECREF(text);
        ws_raise_again(raised);
        PyErr_Clear();
    }
    PyGILState_Release(state);
    return succeeded;
}

static bool begin_capture(void *host, int stretch, ws_stream stream, ws_error *error)
{
    PyGILState_STATE state = PyGILState_Ensure();
    return conclude(PyObject_CallMethod(((gpu_code *)host)->delegation, "begin", "iN", stretch,
                                        PyLong_FromVoidPtr(stream)),
                    state, error);
}

static bool end_capture(void *host, ws_error *error)
{
    PyGILState_STATE state = PyGILState_Ensure();
    return conclude(PyObject_CallMethod(((gpu_code *)host)->delegation, "end", NULL), state, error);
}

static bool launch_captured(void *host, int stretch, ws_error *error)
{
    PyGILState_STATE state = PyGILState_Ensure();
    return conclude(PyObject_CallMethod(((gpu_code *)host)->delegation, "launch", "i", stretch), state,
                    error);
}

static const ws_gpu_capturer capturer = {begin_capture, end_capture, launch_captured};

static PyObject *tuple_of(const ws_fallible_node *delegates, size_t count)
{
    PyObject *tuple = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; tuple && i < count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(delegates[i].object));
    return tuple;
}

/* Borrowed: a byte for each delegate, which says whether a CUDA graph may hold it. */
static const bool *begin_delegation(gpu_code *code, const ws_session *session)
{
    code->delegation = PyObject_CallFunction(ws_py_gpu.GpuDelegation, "ON", ws_device_object(code->device),
                                             tuple_of(session->delegates.items, code->delegate_count));
    PyObject *flags = code->delegation ? PyObject_GetAttrString(code->delegation, "capturable") : NULL;
    const char *bytes = flags ? PyBytes_AsString(flags) : NULL;
    Py_XDECREF(flags);
    return (const bool *)bytes;
}

static int bind_delegates(gpu_code *code, PyObject *delegates, PyObject *workspace)
{
    int64_t bytes = 0;
    void *uploaded = ws_gpu_uploaded(code->program, &bytes);
    int is_same = ws_steal_bool(PyObject_CallMethod(code->delegation, "bind", "OON", delegates, workspace,
                                                    ws_memory_object(uploaded, (size_t)bytes, 0)));
    if (is_same <= 0) ws_gpu_unsettle(code->program);
    return is_same < 0 ? -1 : 0;
}

/* Programs. */

static void free_code(void *freed)
{
    gpu_code *code = freed;
    Py_XDECREF(code->delegation);
    ws_gpu_program_free(code->program);
    Py_XDECREF(code->workspace);
    PyMem_Free(code);
}

static int build(ws_executable *executable, const ws_session *session, ws_status *built, ws_error *error)
{
    if (session->placement.several_devices) {
        *built = ws_fail(error, WS_UNSUPPORTED, "its tensors are on more than one GPU");
        return 0;
    }
    long settings = read_settings();
    gpu_code *code = settings < 0 ? NULL : ws_allocate(1, sizeof *code);
    if (!code) return -1;
    *code = (gpu_code){.device = session->placement.device,
                       .settings = settings,
                       .delegate_count = session->delegates.count};
    const ws_gpu_settings chosen = {code->device - 1,
                                    settings & TF32,
                                    settings & DETERMINISTIC,
                                    settings & BLOCKING_CHECKS,
                                    code->delegate_count ? begin_delegation(code, session) : NULL,
                                    executable->family.is_fitted ? &executable->family.sizing : NULL};
    bool *on_host = PyErr_Occurred() ? NULL : ws_allocate(session->slots.count, sizeof *on_host);
    if (on_host) {
        for (size_t i = 0; i < session->slots.count; i++)
            on_host[i] = !session->slots.items[i].device;
        PyThreadState *thread = PyEval_SaveThread();
        *built = ws_gpu_compile(&executable->graph, on_host, (int64_t)session->slots.count, &chosen,
                                &code->program, error);
        PyEval_RestoreThread(thread);
    }
    if (code->program)
        executable->code = code;
    else
        free_code(code);
    PyMem_Free(on_host);
    return PyErr_Occurred() ? -1 : 0;
}

/* A tuple of the workspace's keeper, its address and its tensor, which the run must hold. */
static PyObject *take_workspace(gpu_code *code, const ws_bindings *bindings, void *stream)
{
    const long long bytes = ws_gpu_prepare(code->program, bindings);
    PyObject *found = bytes < 0 ? PyErr_NoMemory()
                                : PyObject_CallFunction(ws_py_gpu.gpu_workspace, "iNL", code->device - 1,
                                                        PyLong_FromVoidPtr(stream), bytes);
    if (found) Py_XSETREF(code->workspace, Py_NewRef(PyTuple_GET_ITEM(found, 0)));
    return found;
}

static int launch(gpu_code *code, ws_bindings bindings, PyObject *delegates, ws_status *outcome)
{
    void *stream = NULL;
    PyObject *workspace = find_stream(code->device, &stream) ? NULL : take_workspace(code, &bindings, stream);
    if (!workspace || (code->delegation && bind_delegates(code, delegates, code->workspace))) {
        Py_XDECREF(workspace);
        return -1;
    }
    void *address = PyLong_AsVoidPtr(PyTuple_GET_ITEM(workspace, 1));
    bindings.delegate = call_delegate;
    bindings.host = code;
    code->delegates = delegates;

    ws_error error = {""};
    PyThreadState *thread = ws_gpu_report_of(code->program)->waits ? PyEval_SaveThread() : NULL;
    launching = true;
    *outcome = ws_gpu_run(code->program, &bindings, &capturer, stream, address, &error);
    launching = false;
    if (thread) PyEval_RestoreThread(thread);
    Py_DECREF(workspace);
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
    PyObject *delegates = tuple_of(((const ws_delegation *)bindings->host)->delegates, code->delegate_count);
    if (!delegates) return -1;
    code->running = true;
    int status = launch(code, *bindings, delegates, outcome);
    code->running = false;
    Py_DECREF(delegates);
    return status;
}

static bool fits(const void *code, const int64_t *symbols)
{
    return ws_gpu_fits(((const gpu_code *)code)->program, symbols);
}

static bool is_tuned_for(const void *code, const int64_t *symbols)
{
    return ws_gpu_is_tuned_for(((const gpu_code *)code)->program, symbols);
}

static ws_code_description describe(const void *code, int Py_UNUSED(threads))
{
    const ws_gpu_report *report = ws_gpu_report_of(((const gpu_code *)code)->program);
    return (ws_code_description){report->schedule, report->source, report->workspace_bytes};
}

const ws_backend ws_cuda_backend = {.is_asynchronous = true,
                                    .library = "cuBLAS",
                                    .supports = ws_gpu_supports,
                                    .checks_lag = checks_lag,
                                    .note_call = note_stream,
                                    .before_flush = enter_device,
                                    .after_flush = synchronize_if_scattered,
                                    .build = build,
                                    .run = run,
                                    .fits = fits,
                                    .is_tuned_for = is_tuned_for,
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
    PyObject *program = NULL, *delegates = NULL;
    gpu_code *code = NULL;
    const char *addresses = NULL, *scalars = NULL;
    Py_ssize_t length = 0;
    if (!PyArg_ParseTuple(args, "Oy#y#O!", &program, &addresses, &length, &scalars, &length, &PyTuple_Type,
                          &delegates) ||
        !parse_code(program, &code))
        return NULL;
    const ws_bindings bindings = {.buffers = (void *const *)addresses,
                                  .scalars = (const double *)scalars,
                                  .symbols = ((ws_executable *)program)->family.symbols};
    ws_status outcome = WS_OK;
    return launch(code, bindings, delegates, &outcome) ? NULL : PyBool_FromLong(outcome == WS_OK);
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
