#include "capture/session/recorder.h"

#include <math.h>
#include <time.h>

static const double SHORTEST_NAP = 0.00002, LONGEST_NAP = 0.001;

struct ws_recorder ws_recorder;
_Thread_local bool ws_thread_waits;

bool ws_is_recorder(void)
{
    return ws_recorder.session && ws_recorder.thread == PyThread_get_thread_ident();
}

bool ws_is_another_recording(void)
{
    return ws_recorder.session && !ws_is_recorder();
}

ws_session *ws_set_recorded(ws_session *session)
{
    ws_session *previous = ws_recorder.session;
    if (!previous) ws_recorder.calls++;
    ws_recorder.session = session;
    ws_recorder.thread = PyThread_get_thread_ident();
    return previous;
}

void ws_nap(double began)
{
    double seconds = fmin(SHORTEST_NAP + (ws_seconds() - began) / 8, LONGEST_NAP);
    PyThreadState *thread = PyEval_SaveThread();
    nanosleep(&(struct timespec){0, (long)(seconds * 1e9)}, NULL);
    PyEval_RestoreThread(thread);
}

void ws_enter_capture(void)
{
    if (!ws_is_recorder()) return;
    if (ws_recorder.is_lent)
        for (double began = ws_seconds(); ws_recorder.is_lent;)
            ws_nap(began);
    ws_recorder.depth++;
}

static int deliver_signals(void *Py_UNUSED(ignored))
{
    PyObject *signals = ws_recorder.signals;
    ws_recorder.signals = NULL;
    ws_exception raised = {0};
    for (Py_ssize_t i = 0; signals && i < PyList_GET_SIZE(signals); i++) {
        if (!ws_steal_status(PyObject_CallNoArgs(PyList_GET_ITEM(signals, i)))) continue;
        ws_raise_again(raised);
        raised = ws_set_aside();
    }
    Py_XDECREF(signals);
    ws_raise_again(raised);
    return PyErr_Occurred() ? -1 : 0;
}

static void set_depth(int depth)
{
    ws_recorder.depth = depth;
    if (!depth && ws_recorder.signals) (void)Py_AddPendingCall(deliver_signals, NULL);
}

void ws_leave_capture(void)
{
    if (ws_is_recorder()) set_depth(ws_recorder.depth - 1);
}

bool ws_is_inside_capture(void)
{
    return ws_recorder.depth && ws_is_recorder();
}

int ws_suspend_capture(void)
{
    if (!ws_is_recorder()) return 0;
    int depth = ws_recorder.depth;
    set_depth(0);
    return depth;
}

void ws_resume_capture(int depth)
{
    if (!depth || !ws_is_recorder()) return;
    ws_enter_capture();
    ws_recorder.depth = depth;
}

static PyObject *put_off_signal(PyObject *Py_UNUSED(module), PyObject *handler)
{
    if (!ws_is_inside_capture()) Py_RETURN_FALSE;
    if (!ws_recorder.signals && !(ws_recorder.signals = PyList_New(0))) return NULL;
    return PyList_Append(ws_recorder.signals, handler) ? NULL : Py_NewRef(Py_True);
}

static PyObject *is_another_recording(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(ws_is_another_recording());
}

static PyObject *set_thread_waits(PyObject *Py_UNUSED(module), PyObject *waits)
{
    ws_thread_waits = waits == Py_True;
    Py_RETURN_NONE;
}

static PyObject *forget_other_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    ws_recorder.next_thread = ws_recorder.waiters = ws_recorder.is_lent = 0;
    if (!ws_is_another_recording()) Py_RETURN_NONE;
    ws_recorder.session = NULL;
    ws_recorder.depth = 0;
    Py_RETURN_NONE;
}

PyMethodDef ws_recorder_functions[] = {
    {"put_off_signal", put_off_signal, METH_O, NULL},
    {"is_another_recording", is_another_recording, METH_NOARGS, NULL},
    {"set_thread_waits", set_thread_waits, METH_O, NULL},
    {"forget_other_threads", forget_other_threads, METH_NOARGS, NULL},
    {0},
};
