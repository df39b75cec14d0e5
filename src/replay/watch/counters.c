/* Turns the terms of a counter (capture/record/counters.h) into guards that compute it again. A tag is a
 * register. */
#include "capture/record/counters.h"
#include "replay/watch/watch.h"

void ws_watch_arithmetic(ws_listener *self, PyObject *function, int first, int second, int *tag)
{
    if (((ws_watch *)self)->is_refused) return; /* the tag may be a later watch's */
    *tag = ws_add_guard((ws_watch *)self, ws_guard_from(first, WS_FETCH_ARITHMETIC, function, second),
                        WS_IS_PRESENT, NULL);
}

void ws_watch_element(ws_listener *self, const void *address, ws_dtype dtype, int *tag)
{
    ws_watch *watch = (ws_watch *)self;
    for (size_t i = watch->is_refused ? 0 : watch->plan->guards.count; i--;) {
        const ws_guard *guard = &watch->plan->guards.items[i];
        ws_tensor_guard *tensor =
            guard->check == WS_IS_TENSOR ? &watch->plan->tensors.items[guard->number] : NULL;
        if (tensor && tensor->layout.data == address && tensor->layout.dtype == dtype &&
            ws_shape_elements(&tensor->layout.shape) == 1) {
            tensor->is_used = true;
            PyObject *item = ws_hold(watch, ws_current_item());
            if (item) ws_watch_arithmetic(self, item, (int)i, WS_NONE, tag);
            return;
        }
    }
    ws_refuse(watch, "Python reads a value of a new tensor, or of part of one");
}

void ws_watch_number(ws_listener *self, PyObject *number, int slot, int *tag)
{
    ws_watch *watch = (ws_watch *)self;
    if (watch->is_refused) return;
    size_t at = watch->plan->variables.count;
    while (at && watch->plan->variables.items[at - 1].slot != slot)
        at--;
    *tag = at ? watch->plan->variables.items[at - 1].source
              : ws_add_guard(watch, ws_guard_from(0, WS_FETCH_HELD, number, 0), WS_IS_PRESENT, NULL);
}

void ws_watch_counter(ws_listener *self, PyObject *number, int tag)
{
    ws_watch *watch = (ws_watch *)self;
    if (watch->is_refused) return;
    PyThreadState_EnterTracing(PyThreadState_Get());
    ws_admit(watch, ws_guard_from(tag, WS_FETCH_AGAIN, NULL, 0), number);
    if (!watch->is_paused || !watch->answers_python) ws_use_operand(watch, number, WS_WHOLE);
    watch->has_read_counter = watch->is_paused;
    PyThreadState_LeaveTracing(PyThreadState_Get());
}

bool ws_watch_conversion(ws_watch *watch, const ws_call *call, PyObject *number)
{
    PyObject *conversion = PyDict_GetItem(ws_py_builtins.conversions, call->function);
    const ws_known *old = conversion ? ws_old(watch, PyTuple_GET_ITEM(call->args, 0)) : NULL;
    if (!old || old->kind != WS_KIND_TENSOR) return false;
    PyObject *item = ws_hold(watch, ws_current_item());
    if (!item || !ws_call_recording(watch, "read", PyTuple_Pack(1, old->object))) return true;
    int tag = WS_NONE;
    ws_watch_arithmetic(&watch->listener, item, old->guard, WS_NONE, &tag);
    if (conversion != Py_None) ws_watch_arithmetic(&watch->listener, conversion, tag, WS_NONE, &tag);
    ws_watch_counter(&watch->listener, number, tag);
    return true;
}
