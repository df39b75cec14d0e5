#include "capture/record/grads.h"

#include "capture/session/fallible.h"
#include "ir/build.h"

/* malloc reuses smaller blocks, but gives larger ones back to the system, so they fault in again. */
enum { WORTH_REUSING = 64 * 1024, MOST_SEARCHED = 64 };

static bool fits(PyObject *object, const ws_tensor_desc *gradient, ws_tensor *tensor)
{
    return ws_describe(object, tensor) && ws_is_aligned(&tensor->layout) &&
           tensor->layout.dtype == gradient->dtype && ws_shape_equal(&tensor->layout.shape, &gradient->shape);
}

int ws_can_accumulate(PyObject *leaf, const ws_tensor_desc *gradient)
{
    int hooked = ws_steal_bool(PyObject_GetAttr(leaf, ws_names._post_accumulate_grad_hooks));
    int tracked = hooked ? 0 : ws_requires_grad(leaf);
    if (hooked < 0 || tracked < 0) return -1;
    ws_tensor tensor;
    if (!tracked || !fits(leaf, gradient, &tensor)) return 0;
    PyObject *grad = PyObject_GetAttr(leaf, ws_names.grad);
    if (!grad) return -1;
    bool can = grad == Py_None ||
               (fits(grad, gradient, &tensor) && (ws_is_dense(&tensor.layout) || !ws_span(&tensor.layout)));
    Py_DECREF(grad);
    return can;
}

static int add_in_place(ws_session *session, PyObject *grad, ws_id gradient)
{
    ws_graph *graph = &session->graph;
    ws_tensor tensor;
    ws_id old = ws_require_tensor(grad, &tensor) ? WS_NONE : ws_read(session, &tensor);
    if (old == WS_NONE) return -1;
    ws_dtype dtype = tensor.layout.dtype, wide = ws_is_half(dtype) ? WS_F32 : dtype;
    ws_id sum = ws_binary(graph, WS_ADD, ws_cast(graph, old, wide), ws_cast(graph, gradient, wide));
    PyObject *written =
        ws_write(session, &tensor, ws_cast(graph, sum, dtype)) ? NULL : Py_BuildValue("[O]", grad);
    int status = written ? ws_bump_versions(written) : -1;
    Py_XDECREF(written);
    return status;
}

static PyObject *new_grad(ws_session *session, ws_tensor_desc layout, ws_id gradient)
{
    PyObject **spent = session->spent_grads.items;
    size_t count = ws_span(&layout) < WORTH_REUSING ? 0 : session->spent_grads.count;
    for (size_t i = count; i > 0 && count - i < MOST_SEARCHED; i--) {
        ws_tensor tensor;
        if (!ws_describe(spent[i - 1], &tensor)) continue;
        layout.data = tensor.layout.data;
        if (!ws_same_layout(&layout, &tensor.layout) || layout.is_complex != tensor.layout.is_complex ||
            tensor.layout.is_conjugate)
            continue;
        spent[i - 1] = spent[--session->spent_grads.count];
        if (ws_adopt(session, &tensor, gradient)) Py_CLEAR(tensor.object);
        return tensor.object;
    }
    return ws_new_pending(session, &layout, gradient);
}

int ws_accumulate(ws_session *session, PyObject *leaf, ws_id gradient)
{
    PyObject *grad = PyObject_GetAttr(leaf, ws_names.grad);
    if (!grad) return -1;
    int status = -1;
    ws_tensor tensor;
    if (grad != Py_None) {
        status = add_in_place(session, grad, gradient);
    } else if (!ws_require_tensor(leaf, &tensor) && !ws_journal_grad(session, leaf)) {
        Py_SETREF(grad, new_grad(session, ws_layout_like(&tensor.layout), gradient));
        if (grad) status = PyObject_SetAttr(leaf, ws_names.grad, grad);
    }
    Py_XDECREF(grad);
    return status;
}

int ws_clear_grad(ws_session *session, PyObject *leaf)
{
    PyObject *grad = PyObject_GetAttr(leaf, ws_names.grad);
    if (!grad || grad == Py_None) return ws_steal_status(grad);
    ws_tensor tensor;
    int reusable = ws_journal_grad(session, leaf) || PyObject_SetAttr(leaf, ws_names.grad, Py_None) ? -1 : 0;
    if (!reusable && Py_REFCNT(grad) == 1 && ws_describe(grad, &tensor) &&
        ws_span(&tensor.layout) >= WORTH_REUSING) {
        int state = ws_state_of(session, &tensor);
        reusable = state == WS_UNTOUCHED
                       ? ws_steal_bool(PyObject_CallOneArg(ws_py_storages.is_unshared, grad))
                       : -(state < 0);
    }
    if (reusable <= 0 || !WS_PUSH(session->spent_grads, grad)) Py_DECREF(grad);
    return reusable < 0 ? -1 : 0;
}
