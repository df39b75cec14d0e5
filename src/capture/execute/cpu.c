/* The back end for the CPU, with the timing of its kernels for `explain` and torch.profiler. */
#include "capture/execute/backend.h"
#include "runtime/cpu/program.h"

/* Below this, other threads would gain less from the GIL than we could lose in waiting to get it back. */
enum { WORTH_RELEASING_THE_GIL = 2000000 };

static size_t timer_count(const ws_executable *executable)
{
    const ws_schedule *schedule = ws_program_schedule(executable->code);
    return schedule->nests.count + schedule->kernels.count;
}

/* `ranges` ends the profiler's current range, and begins this kernel's unless it is WS_NONE. */
static void enter_kernel(void *ranges, int kernel)
{
    PyGILState_STATE state = PyGILState_Ensure();
    if (ws_steal_status(PyObject_CallFunction(ranges, "i", kernel))) {
        /* A run cannot be stopped half way, so Ctrl-C is raised after it. */
        if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
        PyErr_Clear();
    }
    PyGILState_Release(state);
}

static void begin_measuring(ws_executable *executable, ws_bindings *bindings)
{
    long long earlier_runs = executable->runs++;
    /* Runs 1, 2, 4, 8... are timed, which costs a long job nothing. */
    if (!(executable->runs & earlier_runs))
        bindings->seconds = PyMem_Calloc(timer_count(executable), sizeof(double));
    if (PyDict_GetItem(ws_py_torch.profiler_globals, ws_names._is_profiler_enabled) != Py_True) return;
    if ((bindings->listener = PyObject_CallOneArg(ws_py_running.kernel_ranges, (PyObject *)executable)))
        bindings->enter_kernel = enter_kernel;
    else
        PyErr_Clear();
}

static void end_measuring(ws_executable *executable, ws_bindings *bindings, ws_status outcome)
{
    if (bindings->listener) {
        enter_kernel(bindings->listener, WS_NONE);
        Py_DECREF(bindings->listener);
        bindings->listener = NULL;
        bindings->enter_kernel = NULL;
    }
    double *seconds = bindings->seconds;
    if (!seconds) return;
    bindings->seconds = NULL;
    if (outcome == WS_OK && !executable->seconds) {
        executable->seconds = seconds;
        return;
    }
    for (size_t i = 0; outcome == WS_OK && i < timer_count(executable); i++)
        if (seconds[i] < executable->seconds[i]) executable->seconds[i] = seconds[i];
    PyMem_Free(seconds);
}

/* At least 1, or -1. */
static int thread_count(void)
{
    PyObject *threads = PyObject_CallNoArgs(ws_py_torch.get_num_threads);
    int count = threads ? (int)PyLong_AsLong(threads) : -1;
    Py_XDECREF(threads);
    return count;
}

static bool supports(ws_op Py_UNUSED(op))
{
    return true;
}

static int build(ws_executable *executable, const ws_session *Py_UNUSED(session), ws_status *built,
                 ws_error *error)
{
    ws_target target;
    if (ws_host_target(&target, error) != WS_OK) {
        PyErr_Format(PyExc_ValueError, "%s", error->message);
        return -1;
    }
    if ((target.threads = thread_count()) < 0) return -1;
    ws_program *program = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const ws_sizing *sizing = executable->family.is_fitted ? &executable->family.sizing : NULL;
    *built = ws_program_compile_for(&executable->graph, sizing, &target, &program, error);
    PyEval_RestoreThread(thread);
    executable->code = program;
    executable->is_trusted = true;
    return 0;
}

static int run(ws_executable *executable, ws_bindings *bindings, ws_status *outcome)
{
    if ((bindings->threads = thread_count()) < 0) return -1;
    begin_measuring(executable, bindings);
    PyThreadState *thread =
        ws_program_work(executable->code) < WORTH_RELEASING_THE_GIL ? NULL : PyEval_SaveThread();
    *outcome = ws_program_run(executable->code, bindings);
    if (thread) PyEval_RestoreThread(thread);
    end_measuring(executable, bindings, *outcome);
    return 0;
}

static bool fits(const void *code, const int64_t *symbols)
{
    return ws_program_fits(code, symbols);
}

static bool is_tuned_for(const void *code, const int64_t *symbols)
{
    return ws_program_is_tuned_for(code, symbols);
}

static ws_code_description describe(const void *code, int threads)
{
    return (ws_code_description){ws_program_schedule(code), ws_program_source(code),
                                 ws_program_memory(code, threads)};
}

static void free_code(void *code)
{
    ws_program_free(code);
}

const ws_backend ws_cpu_backend = {.library = "oneDNN",
                                   .supports = supports,
                                   .build = build,
                                   .run = run,
                                   .fits = fits,
                                   .is_tuned_for = is_tuned_for,
                                   .describe = describe,
                                   .free = free_code};
