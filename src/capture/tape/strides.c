#include "capture/tape/strides.h"

static PyObject *row_major(const ws_shape *shape)
{
    int64_t strides[WS_MAX_RANK];
    ws_row_major(shape, strides);
    return ws_integers(strides, shape->rank);
}

/* Strides with no gaps, and the same order of axes, for a shape that has its ones in the same places. */
static PyObject *restride(PyObject *strides, const ws_shape *shape)
{
    int64_t old[WS_MAX_RANK], moved[WS_MAX_RANK];
    if (strides == Py_None) Py_RETURN_NONE;
    if (ws_parse_integers(strides, old, WS_MAX_RANK) < 0) return NULL;
    for (int axis = 0; axis < shape->rank; axis++) {
        moved[axis] = old[axis] != 0;
        for (int inner = 0; inner < shape->rank; inner++)
            if (old[inner] && old[inner] < old[axis]) moved[axis] *= shape->sizes[inner];
    }
    return ws_integers(moved, shape->rank);
}

/* A tuple that has strides or None for each of the template's outputs, or else for its first sources. Steals
 * `all`, which may be NULL. */
static PyObject *restride_all(PyObject *all, const ws_template *template, bool are_outputs)
{
    PyObject *moved = all ? PyTuple_New(PyTuple_GET_SIZE(all)) : NULL;
    for (Py_ssize_t i = 0; moved && i < PyTuple_GET_SIZE(all); i++) {
        const ws_tensor_desc *layout =
            are_outputs ? &template->outputs[i].layout : &template->sources[i].layout;
        PyObject *strides = restride(PyTuple_GET_ITEM(all, i), &layout->shape);
        if (strides)
            PyTuple_SET_ITEM(moved, i, strides);
        else
            Py_CLEAR(moved);
    }
    Py_XDECREF(all);
    return moved;
}

PyObject *ws_ask_gradient_strides(const ws_template *template, PyObject *given)
{
    if (!template->eager_nodes) Py_RETURN_NONE;
    if (!template->model)
        return PyObject_CallMethodOneArg(template->eager_nodes, ws_names.gradient_strides, given);
    PyObject *answer = restride_all(Py_NewRef(given), template->model, true);
    if (answer)
        Py_SETREF(answer,
                  PyObject_CallMethodOneArg(template->eager_nodes, ws_names.gradient_strides, answer));
    return restride_all(answer, template, false);
}

/* The layout that most views accept, for when eager's nodes cannot be asked, as for a second derivative. */
PyObject *ws_gradient_strides(const ws_template *template, PyObject *answer, int source)
{
    bool is_known =
        answer != Py_None && source < PyTuple_GET_SIZE(answer) && PyTuple_GET_ITEM(answer, source) != Py_None;
    return is_known ? Py_NewRef(PyTuple_GET_ITEM(answer, source))
                    : row_major(&template->sources[source].layout.shape);
}

static bool is_expanded(PyObject *strides, const ws_shape *shape, int axis)
{
    return shape->sizes[axis] > 1 && !PyObject_IsTrue(PyTuple_GET_ITEM(strides, axis));
}

static bool has_expanded_axis(PyObject *strides, const ws_shape *shape)
{
    bool found = false;
    for (int axis = 0; axis < shape->rank; axis++)
        found |= is_expanded(strides, shape, axis);
    return found && ws_shape_elements(shape);
}

PyObject *ws_strides_of_sum(PyObject *first, PyObject *second, const ws_shape *shape)
{
    if (!has_expanded_axis(first, shape)) return Py_NewRef(first);
    return has_expanded_axis(second, shape) ? row_major(shape) : Py_NewRef(second);
}

int ws_lay_out_gradient(ws_tensor_desc *layout, PyObject *strides)
{
    if (ws_parse_integers(strides, layout->strides, WS_MAX_RANK) < 0) return -1;
    if (has_expanded_axis(strides, &layout->shape)) {
        int64_t step = (int64_t)(ws_span(layout) / ws_dtypes[layout->dtype].bytes);
        for (int axis = layout->shape.rank - 1; axis >= 0; axis--) {
            if (!is_expanded(strides, &layout->shape, axis)) continue;
            layout->strides[axis] = step;
            step *= layout->shape.sizes[axis];
        }
    }
    *layout = ws_layout_like(layout);
    return 0;
}

PyObject *ws_expand_gradient(PyObject *tensor, const ws_tensor_desc *layout, PyObject *strides)
{
    if (!tensor || !has_expanded_axis(strides, &layout->shape)) return tensor;
    ws_tensor_desc expanded = *layout;
    Py_SETREF(tensor, ws_parse_integers(strides, expanded.strides, WS_MAX_RANK) < 0
                          ? NULL
                          : PyObject_CallMethod(tensor, "as_strided", "NN", ws_torch_sizes(&expanded),
                                                ws_torch_strides(&expanded)));
    return tensor;
}
