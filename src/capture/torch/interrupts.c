#include "capture/torch/interrupts.h"

#include <signal.h>

static volatile sig_atomic_t interrupted;
static struct sigaction python_handler;
static int deferrals;

static void note_interrupt(int Py_UNUSED(number))
{
    interrupted = 1;
}

ws_exception ws_defer_interrupts(void)
{
    if (!deferrals++) sigaction(SIGINT, &(struct sigaction){.sa_handler = note_interrupt}, &python_handler);
    (void)PyErr_CheckSignals();
    return ws_set_aside();
}

void ws_allow_interrupts(void)
{
    if (--deferrals) return;
    sigaction(SIGINT, &python_handler, NULL);
    if (interrupted) {
        interrupted = 0;
        (void)raise(SIGINT);
    }
}

PyObject *ws_keep_signal_action(PyObject *Py_UNUSED(module), PyObject *args)
{
    int number = 0;
    PyObject *function = NULL;
    struct sigaction action;
    if (!PyArg_ParseTuple(args, "iO", &number, &function)) return NULL;
    if (sigaction(number, NULL, &action)) return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *result = PyObject_CallNoArgs(function);
    sigaction(number, &action, NULL);
    return result;
}
