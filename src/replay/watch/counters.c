/* Turns the reading of a counter (capture/record/counters.h) into guards that compute it again. */
#include "replay/watch/listener.h"
#include "replay/watch/watch.h"

static int add_step(ws_guard guard)
{
    return ws_add_guard(ws_watching, guard, WS_IS_PRESENT, NULL);
}

int ws_watch_arithmetic(PyObject *function, int first, int second)
{
    return ws_watching ? add_step(ws_guard_from(first, WS_FETCH_ARITHMETIC, function, second)) : 0;
}

int ws_watch_element(const void *address, ws_dtype dtype)
{
    ws_watch *watch = ws_watching;
    for (size_t i = watch ? watch->plan->guards.count : 0; i--;) {
        const ws_guard *guard = &watch->plan->guards.items[i];
        ws_tensor_guard *tensor =
            guard->check == WS_IS_TENSOR ? &watch->plan->tensors.items[guard->number] : NULL;
        if (tensor && tensor->layout.data == address && tensor->layout.dtype == dtype &&
            ws_shape_elements(&tensor->layout.shape) == 1) {
            tensor->is_used = true;
            return ws_watch_arithmetic(ws_host.item, (int)i, WS_NONE);
        }
    }
    if (watch) ws_refuse(watch, "Python reads a value of a new tensor, or of part of one");
    return 0;
}

int ws_watch_number(PyObject *number, int slot)
{
    if (!ws_watching || !number) return 0;
    const ws_plan *plan = ws_watching->plan;
    for (size_t i = plan->variables.count; i--;)
        if (plan->variables.items[i].slot == slot) return plan->variables.items[i].source;
    return add_step(ws_guard_from(0, WS_FETCH_HELD, number, 0));
}

void ws_watch_reading(PyObject *number, int source)
{
    ws_watch *watch = ws_watching;
    if (!watch) return;
    PyThreadState_EnterTracing(PyThreadState_Get());
    ws_admit(watch, ws_guard_from(source, WS_FETCH_AGAIN, NULL, 0), number);
    if (watch->handler_depth != 1 || !watch->answers_python) ws_use_operand(watch, number, WS_WHOLE);
    watch->has_read_counter = watch->handler_depth == 1;
    PyThreadState_LeaveTracing(PyThreadState_Get());
}
