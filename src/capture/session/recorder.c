#include "capture/session/recorder.h"

#include <math.h>
#include <time.h>

#include "capture/record/modes.h"
#include "capture/record/record.h"
#include "module/function.h"

/* Seconds for which the recorder must stand still before its graph is run for it. A step that was waited for
 * in its previous call probably will be again, and one that must not break gets the benefit of the doubt. */
static const double STALL = 0.005, FAMILIAR_STALL = 0.0003, FULLGRAPH_STALL = 0.1;
static const double LONGEST_TURN = 1, SHORTEST_NAP = 0.00002, LONGEST_NAP = 0.001;

static struct {
    ws_session *session; /* the innermost, or NULL */
    unsigned long thread;
    unsigned long next_thread; /* one that waits for its turn, or 0 */
    int depth;                 /* of ws_enter_capture */
    int waiters;               /* threads that wait for its graph. They go before its next call */
    bool is_lent;              /* another thread is running its graph, or moving a storage */
    PyObject *signals; /* a list of the handlers that were put off, each with its arguments; or NULL */
} recorder;

_Thread_local bool ws_thread_waits;

static bool is_recorder(void)
{
    return recorder.session && recorder.thread == PyThread_get_thread_ident();
}

bool ws_is_anyone_recording(void)
{
    return recorder.session;
}

bool ws_is_another_recording(void)
{
    return recorder.session && !is_recorder();
}

ws_session *ws_set_recorded(ws_session *session)
{
    ws_session *previous = recorder.session;
    recorder.session = session;
    recorder.thread = PyThread_get_thread_ident();
    return previous;
}

/* Waiting */

typedef struct {
    double began, moved; /* when the wait did, and when the recorder last did */
    uint64_t epoch;
    ws_id nodes;
} wait_state;

static wait_state begin_waiting(void)
{
    double now = ws_seconds();
    return (wait_state){now, now, 0, 0};
}

static void nap(const wait_state *waiting)
{
    double seconds = fmin(SHORTEST_NAP + (ws_seconds() - waiting->began) / 8, LONGEST_NAP);
    PyThreadState *thread = PyEval_SaveThread();
    nanosleep(&(struct timespec){0, (long)(seconds * 1e9)}, NULL);
    PyEval_RestoreThread(thread);
}

static bool has_stalled(wait_state *waiting)
{
    const ws_session *session = recorder.session;
    double now = ws_seconds();
    if (recorder.depth || recorder.is_lent || session->epoch != waiting->epoch ||
        ws_count(&session->graph) != waiting->nodes)
        *waiting = (wait_state){waiting->began, now, session->epoch, ws_count(&session->graph)};
    const ws_compiled_function *step = session->step;
    bool is_familiar = step->stalled_call && step->calls - step->stalled_call <= 1;
    return now - waiting->moved > (step->fullgraph ? FULLGRAPH_STALL : is_familiar ? FAMILIAR_STALL : STALL);
}

bool ws_await_turn(void)
{
    unsigned long self = PyThread_get_thread_ident();
    if (is_recorder() || !(recorder.session || recorder.next_thread || recorder.waiters)) return true;
    wait_state waiting = begin_waiting();
    bool has_turn = false;
    while (ws_seconds() - waiting.began < LONGEST_TURN && !(recorder.session && has_stalled(&waiting))) {
        if (!recorder.next_thread) recorder.next_thread = self;
        if ((has_turn = !recorder.session && !recorder.waiters && recorder.next_thread == self)) break;
        nap(&waiting);
    }
    if (recorder.next_thread == self) recorder.next_thread = 0;
    return has_turn;
}

/* Our own work */

void ws_enter_capture(void)
{
    if (!is_recorder()) return;
    if (recorder.is_lent)
        for (wait_state waiting = begin_waiting(); recorder.is_lent;)
            nap(&waiting);
    recorder.depth++;
}

static int deliver_signals(void *unused)
{
    (void)unused;
    PyObject *signals = recorder.signals;
    recorder.signals = NULL;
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
    recorder.depth = depth;
    if (!depth && recorder.signals) (void)Py_AddPendingCall(deliver_signals, NULL);
}

void ws_leave_capture(void)
{
    if (is_recorder()) set_depth(recorder.depth - 1);
}

bool ws_is_inside_capture(void)
{
    return recorder.depth && is_recorder();
}

int ws_suspend_capture(void)
{
    if (!is_recorder()) return 0;
    int depth = recorder.depth;
    set_depth(0);
    return depth;
}

void ws_resume_capture(int depth)
{
    if (!depth || !is_recorder()) return;
    ws_enter_capture();
    recorder.depth = depth;
}

static PyObject *put_off_signal(PyObject *module, PyObject *handler)
{
    (void)module;
    if (!ws_is_inside_capture()) Py_RETURN_FALSE;
    if (!recorder.signals && !(recorder.signals = PyList_New(0))) return NULL;
    return PyList_Append(recorder.signals, handler) ? NULL : Py_NewRef(Py_True);
}

/* Other threads */

int ws_is_awaited(PyObject *tensor)
{
    PyObject *storage = PyObject_CallOneArg(ws_host.untyped_storage, tensor);
    if (!storage) return -1;
    ws_session *session = ws_is_another_recording() ? recorder.session : NULL;
    ws_tensor described = {.object = tensor};
    bool is_awaited = session && ws_read_layout(tensor, &described.layout) &&
                      ws_graph_uses(&session->memory, storage, &described.layout, session->step->is_dry_run);
    Py_DECREF(storage);
    return is_awaited;
}

/* With `tensors` None, whether the recorder has any tensor in hand. */
static int must_wait(PyObject *tensors)
{
    if (!ws_is_another_recording()) return 0;
    if (tensors == Py_None)
        return recorder.depth ||
               (recorder.session->memory.regions.count && !recorder.session->step->is_dry_run);
    int found = 0;
    for (Py_ssize_t i = 0; !found && i < PyList_GET_SIZE(tensors); i++)
        found = ws_is_awaited(PyList_GET_ITEM(tensors, i));
    return found > 0 ? ws_is_another_recording() : found;
}

static int run_for_recorder(void)
{
    ws_session *session = recorder.session;
    recorder.is_lent = true;
    session->step->stalled_call = session->step->calls;
    int status = ws_break(session, "another thread needs a tensor that the step is using", NULL, true);
    recorder.is_lent = false;
    return status;
}

/* Running the graph may bring this thread here again. */
static _Thread_local bool is_waiting;

static int wait_for(PyObject *tensors)
{
    is_waiting = true;
    recorder.waiters++;
    int status = 0;
    for (wait_state waiting = begin_waiting(); (status = must_wait(tensors)) > 0; nap(&waiting)) {
        if (!has_stalled(&waiting)) continue;
        status = run_for_recorder();
        break;
    }
    recorder.waiters--;
    is_waiting = false;
    return status;
}

static PyObject *await_graph(PyObject *module, PyObject *tensors)
{
    (void)module;
    if (tensors != Py_None && !PyList_Check(tensors)) return PyErr_Format(PyExc_TypeError, "expected a list");
    ws_hiding hiding;
    if (is_waiting || !ws_is_another_recording()) Py_RETURN_NONE;
    return ws_hide_modes(&hiding) ? NULL
                                  : ws_show_modes(&hiding, wait_for(tensors) ? NULL : Py_NewRef(Py_None));
}

/* Calls a function that moves a storage, at a time when no graph has its address and none can take it. */
static PyObject *exclude_recorder(PyObject *module, PyObject *function)
{
    if (is_waiting || is_recorder()) return PyObject_CallNoArgs(function);
    for (wait_state waiting = begin_waiting(); recorder.is_lent || must_wait(Py_None);) {
        if (recorder.is_lent) nap(&waiting);
        if (ws_steal_status(await_graph(module, Py_None))) return NULL;
    }
    recorder.is_lent = is_waiting = true;
    PyObject *result = PyObject_CallNoArgs(function);
    recorder.is_lent = is_waiting = false;
    return result;
}

static PyObject *is_another_recording(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return PyBool_FromLong(ws_is_another_recording());
}

static PyObject *set_thread_waits(PyObject *module, PyObject *waits)
{
    (void)module;
    ws_thread_waits = waits == Py_True;
    Py_RETURN_NONE;
}

static PyObject *forget_other_threads(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    recorder.next_thread = recorder.waiters = recorder.is_lent = 0;
    if (!ws_is_another_recording()) Py_RETURN_NONE;
    recorder.session = NULL;
    recorder.depth = 0;
    Py_RETURN_NONE;
}

PyMethodDef ws_recorder_functions[] = {
    {"put_off_signal", put_off_signal, METH_O, NULL},
    {"await_graph", await_graph, METH_O, NULL},
    {"exclude_recorder", exclude_recorder, METH_O, NULL},
    {"is_another_recording", is_another_recording, METH_NOARGS, NULL},
    {"set_thread_waits", set_thread_waits, METH_O, NULL},
    {"forget_other_threads", forget_other_threads, METH_NOARGS, NULL},
    {0},
};
