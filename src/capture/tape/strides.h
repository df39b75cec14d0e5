/* Gives the gradients that Python gets to see the strides that eager's would have, so that `view` works on
 * both.
 *
 * They depend on each operator's formula and on the strides of its cotangents, so they are passed back along
 * with the gradients. Strides are a tuple of integers here, in which zero means that an axis is expanded. */
#pragma once

#include "capture/tape/template.h"

/* `given` has strides or None for each output. The result is what ws_gradient_strides reads. */
PyObject *ws_ask_gradient_strides(const ws_template *template, PyObject *given);
/* Those of one source's gradient. */
PyObject *ws_gradient_strides(const ws_template *template, PyObject *answer, int source);
/* Those of the sum of two gradients of this shape. */
PyObject *ws_strides_of_sum(PyObject *first, PyObject *second, const ws_shape *shape);

/* The dense layout that a gradient with these strides is stored in. */
int ws_lay_out_gradient(ws_tensor_desc *layout, PyObject *strides);
/* A tensor in that layout, as a view that has the strides themselves. Steals it, and it may be NULL. */
PyObject *ws_expand_gradient(PyObject *tensor, const ws_tensor_desc *layout, PyObject *strides);
