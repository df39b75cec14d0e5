#include "capture/session/mode_stack.h"

#include "capture/session/recorder.h"

static int push(PyObject *pusher, PyObject *mode)
{
    ws_exception raised = ws_set_aside();
    int status = ws_steal_status(PyObject_CallOneArg(pusher, mode));
    ws_raise_again(raised);
    return status;
}

/* 1 if the top of the stack was `mode`. Any other is left where it was. */
static int pop(PyObject *top, PyObject *pusher, PyObject *mode)
{
    if (!top) {
        PyErr_Clear(); /* the stack is empty */
        return 0;
    }
    int status = top == mode ? 1 : push(pusher, top);
    Py_DECREF(top);
    return status;
}

int ws_pop_function_mode(void)
{
    return pop(PyObject_CallNoArgs(ws_py_modes.pop_function_mode), ws_py_modes.push_function_mode,
               ws_py_modes.function_mode);
}

int ws_pop_dispatch_mode(void)
{
    return pop(PyObject_CallOneArg(ws_py_modes.pop_dispatch_mode, Py_None), ws_py_modes.push_dispatch_mode,
               ws_py_modes.dispatch_mode);
}

int ws_push_function_mode(void)
{
    return push(ws_py_modes.push_function_mode, ws_py_modes.function_mode);
}

int ws_push_dispatch_mode(void)
{
    return push(ws_py_modes.push_dispatch_mode, ws_py_modes.dispatch_mode);
}

int ws_push_modes(void)
{
    return ws_push_function_mode() ? -1 : ws_push_dispatch_mode();
}

int ws_pop_modes(void)
{
    ws_exception raised = ws_set_aside();
    int status = ws_pop_dispatch_mode() == 1 && ws_pop_function_mode() == 1 ? 0 : -1;
    if (status && !PyErr_Occurred()) status = ws_steal_status(PyObject_CallNoArgs(ws_py_modes.remove_modes));
    ws_raise_again(raised);
    return status;
}

int ws_hide_function_modes(ws_hiding *hiding)
{
    *hiding = (ws_hiding){PyObject_CallNoArgs(ws_py_modes.DisableTorchFunction), false};
    if (hiding->guard && ws_steal_status(PyObject_CallMethodNoArgs(hiding->guard, ws_names.__enter__)))
        Py_CLEAR(hiding->guard);
    if (hiding->guard) ws_enter_capture();
    return hiding->guard ? 0 : -1;
}

int ws_hide_modes(ws_hiding *hiding)
{
    if (ws_hide_function_modes(hiding)) return -1;
    int popped = ws_active ? ws_pop_dispatch_mode() : 0;
    hiding->dispatch = popped == 1;
    return popped < 0 ? ws_steal_status(ws_show_modes(hiding, NULL)) : 0;
}

PyObject *ws_show_modes(ws_hiding *hiding, PyObject *result)
{
    if (hiding->dispatch && ws_push_dispatch_mode()) Py_CLEAR(result);
    if (hiding->guard) {
        ws_exception raised = ws_set_aside();
        if (ws_steal_status(PyObject_CallMethodNoArgs(hiding->guard, ws_names.__exit__))) Py_CLEAR(result);
        Py_CLEAR(hiding->guard);
        ws_raise_again(raised);
        ws_leave_capture();
    }
    return result;
}
