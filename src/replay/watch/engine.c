/* Follows the Python that PyTorch's engine runs: hooks, and the backward of custom Functions. */
#include "capture/session/mode_stack.h"
#include "replay/watch/watch.h"

static bool guard_hooks(ws_watch *watch, PyObject *leaf, PyObject *getter)
{
    PyObject *hooks = ws_call_recording(watch, "get", PyTuple_Pack(2, getter, leaf)), *hook = NULL;
    if (!hooks || !PyDict_Check(hooks) || !PyDict_GET_SIZE(hooks)) return false;
    ws_use_operand(watch, ws_read_descriptor(watch, leaf, getter), WS_OPENED);
    for (Py_ssize_t at = 0; PyDict_Next(hooks, &at, NULL, &hook);)
        ws_watch_hook(watch, hook);
    return true;
}

void ws_guard_leaf(ws_watch *watch, PyObject *leaf)
{
    ws_known *old = ws_old(watch, leaf);
    if (!old || old->is_unhooked) return;
    old->is_unhooked = true;
    PyObject *getters[] = {ws_py_replay.backward_hooks_getter, ws_py_replay.accumulate_hooks_getter};
    bool has_hooks = guard_hooks(watch, leaf, getters[0]);
    has_hooks |= guard_hooks(watch, leaf, getters[1]);
    for (int i = 0; has_hooks && i < 2; i++)
        ws_use_operand(watch, ws_read_descriptor(watch, leaf, getters[i]), WS_SIZED);
    ws_hiding hiding;
    if (watch->is_refused || (ws_hide_modes(&hiding) && ws_failed(watch, NULL))) return;
    int is_unhooked = ws_is_unhooked(leaf, has_hooks);
    if (ws_failed(watch, ws_show_modes(&hiding, is_unhooked < 0 ? NULL : Py_NewRef(Py_None)))) return;
    if (!is_unhooked)
        ws_refuse(watch, "backward reaches a leaf whose autograd node is held, and may have a hook");
    ws_guard guard = ws_guard_from(old->guard, WS_FETCH_AGAIN, NULL, 0);
    guard.number = has_hooks;
    ws_add_guard(watch, guard, WS_IS_UNHOOKED, NULL);
}

/* The call of backward has paused the watch. It goes on beneath a frame that stands for the engine. */
PyObject *ws_follow_callbacks(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                              PyObject *keywords)
{
    if (!count) return PyErr_Format(PyExc_TypeError, "expected a function");
    ws_watch *watch = ws_watching;
    if (watch && !watch->is_paused) ws_refuse(watch, "backward is called in a way that is not followed");
    if (!watch || watch->is_refused ||
        ws_out_of_memory(watch, WS_PUSH(watch->frames, (ws_watched_frame){.is_library = true})))
        return PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, keywords);
    int trusted_depth = watch->trusted_depth, torch_depth = watch->torch_depth,
        general_depth = watch->general_depth;
    size_t frames = watch->frames.count - 1;
    watch->trusted_depth = watch->torch_depth = 0;
    watch->is_paused = false;
    watch->general_depth = watch->listener.session->general_depth;
    PyThreadState_LeaveTracing(PyThreadState_Get());
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, keywords);
    PyThreadState_EnterTracing(PyThreadState_Get());
    watch->frames.count = frames;
    watch->trusted_depth = trusted_depth;
    watch->general_depth = general_depth;
    watch->torch_depth = torch_depth;
    watch->is_paused = true;
    watch->has_read_counter = false;
    watch->peeked = watch->assumed = 0;
    return result;
}
