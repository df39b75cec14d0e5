#include "capture/execute/measure.h"

static size_t timer_count(const ws_compiled *compiled)
{
    const ws_schedule *schedule = ws_program_schedule(compiled->program);
    return schedule->nests.count + schedule->kernels.count;
}

/* `ranges` ends the profiler's current range, and begins this kernel's unless it is WS_NONE. */
static void enter_kernel(void *ranges, int kernel)
{
    PyGILState_STATE state = PyGILState_Ensure();
    if (ws_discard(PyObject_CallFunction(ranges, "i", kernel))) {
        /* A run cannot be stopped half way, so Ctrl-C is raised after it. */
        if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
        PyErr_Clear();
    }
    PyGILState_Release(state);
}

void ws_begin_measuring(ws_compiled *compiled, ws_bindings *bindings)
{
    long long earlier_runs = compiled->runs++;
    /* Runs 1, 2, 4, 8... are timed, which costs a long job nothing. */
    if (!(compiled->runs & earlier_runs))
        bindings->seconds = PyMem_Calloc(timer_count(compiled), sizeof(double));
    if (PyDict_GetItem(ws_host.profiler_globals, ws_names._is_profiler_enabled) != Py_True) return;
    if ((bindings->listener = PyObject_CallOneArg(ws_host.kernel_ranges, (PyObject *)compiled)))
        bindings->enter_kernel = enter_kernel;
    else
        PyErr_Clear();
}

void ws_end_measuring(ws_compiled *compiled, ws_bindings *bindings, ws_status outcome)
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
    if (outcome == WS_OK && !compiled->seconds) {
        compiled->seconds = seconds;
        return;
    }
    for (size_t i = 0; outcome == WS_OK && i < timer_count(compiled); i++)
        if (seconds[i] < compiled->seconds[i]) compiled->seconds[i] = seconds[i];
    PyMem_Free(seconds);
}
