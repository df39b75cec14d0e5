#include "capture/flush/waiting.h"

#include "capture/flush/breaks.h"
#include "capture/session/mode_stack.h"
#include "capture/session/recorder.h"

/* Seconds for which the recorder must stand still before its graph is run for it. A step that was waited for
 * in its previous call probably will be again, and one that must not break gets the benefit of the doubt. */
static const double STALL = 0.005, FAMILIAR_STALL = 0.0003, FULLGRAPH_STALL = 0.1;
static const double LONGEST_TURN = 1;

static uint64_t stalled_call; /* the latest whose graph another thread had to run */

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

static bool has_stalled(wait_state *waiting)
{
    const ws_session *session = ws_recorder.session;
    double now = ws_seconds();
    if (ws_recorder.depth || ws_recorder.is_lent || session->epoch != waiting->epoch ||
        ws_count(&session->graph) != waiting->nodes)
        *waiting = (wait_state){waiting->began, now, session->epoch, ws_count(&session->graph)};
    bool is_familiar = stalled_call && ws_recorder.calls - stalled_call <= 1;
    return now - waiting->moved > (session->runner->fullgraph ? FULLGRAPH_STALL
                                   : is_familiar              ? FAMILIAR_STALL
                                                              : STALL);
}

bool ws_await_turn(void)
{
    unsigned long self = PyThread_get_thread_ident();
    if (ws_is_recorder() || !(ws_recorder.session || ws_recorder.next_thread || ws_recorder.waiters))
        return true;
    wait_state waiting = begin_waiting();
    bool has_turn = false;
    while (ws_seconds() - waiting.began < LONGEST_TURN && !(ws_recorder.session && has_stalled(&waiting))) {
        if (!ws_recorder.next_thread) ws_recorder.next_thread = self;
        if ((has_turn = !ws_recorder.session && !ws_recorder.waiters && ws_recorder.next_thread == self))
            break;
        ws_nap(waiting.began);
    }
    if (ws_recorder.next_thread == self) ws_recorder.next_thread = 0;
    return has_turn;
}

int ws_is_awaited(PyObject *tensor)
{
    PyObject *storage = PyObject_CallOneArg(ws_py_torch.untyped_storage, tensor);
    if (!storage) return -1;
    ws_session *session = ws_is_another_recording() ? ws_recorder.session : NULL;
    ws_tensor described = {.object = tensor};
    bool is_awaited =
        session && ws_read_layout(tensor, &described.layout) &&
        ws_graph_uses(&session->memory, storage, &described.layout, session->runner->is_symbolic);
    Py_DECREF(storage);
    return is_awaited;
}

/* With `tensors` None, whether the recorder has any tensor in hand. */
static int must_wait(PyObject *tensors)
{
    if (!ws_is_another_recording()) return 0;
    if (tensors == Py_None)
        return ws_recorder.depth ||
               (ws_recorder.session->memory.pieces.count && !ws_recorder.session->runner->is_symbolic);
    int found = 0;
    for (Py_ssize_t i = 0; !found && i < PyList_GET_SIZE(tensors); i++)
        found = ws_is_awaited(PyList_GET_ITEM(tensors, i));
    return found > 0 ? ws_is_another_recording() : found;
}

static int run_for_recorder(void)
{
    ws_session *session = ws_recorder.session;
    ws_recorder.is_lent = true;
    stalled_call = ws_recorder.calls;
    int status = ws_break(session, WS_OTHER_THREAD, NULL, true);
    ws_recorder.is_lent = false;
    return status;
}

/* Running the graph may bring this thread here again. */
static _Thread_local bool is_waiting;

static int wait_for(PyObject *tensors)
{
    is_waiting = true;
    ws_recorder.waiters++;
    int status = 0;
    for (wait_state waiting = begin_waiting(); (status = must_wait(tensors)) > 0; ws_nap(waiting.began)) {
        if (!has_stalled(&waiting)) continue;
        status = run_for_recorder();
        break;
    }
    ws_recorder.waiters--;
    is_waiting = false;
    return status;
}

PyObject *ws_await_graph(PyObject *Py_UNUSED(module), PyObject *tensors)
{
    if (tensors != Py_None && !PyList_Check(tensors)) return PyErr_Format(PyExc_TypeError, "expected a list");
    ws_hiding hiding;
    if (is_waiting || !ws_is_another_recording()) Py_RETURN_NONE;
    return ws_hide_modes(&hiding) ? NULL
                                  : ws_show_modes(&hiding, wait_for(tensors) ? NULL : Py_NewRef(Py_None));
}

PyObject *ws_exclude_recorder(PyObject *module, PyObject *function)
{
    if (is_waiting || ws_is_recorder()) return PyObject_CallNoArgs(function);
    for (wait_state waiting = begin_waiting(); ws_recorder.is_lent || must_wait(Py_None);) {
        if (ws_recorder.is_lent) ws_nap(waiting.began);
        if (ws_steal_status(ws_await_graph(module, Py_None))) return NULL;
    }
    ws_recorder.is_lent = is_waiting = true;
    PyObject *result = PyObject_CallNoArgs(function);
    ws_recorder.is_lent = is_waiting = false;
    return result;
}
