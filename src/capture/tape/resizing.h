/* Describes Python objects as examples (sizes/example.h), and makes them again at other sizes.
 *
 * Both look inside integers, tuples, lists, dicts, slices, templates and instances of `Resizable`. Anything
 * else is a leaf, which must be the same at every size. */
#pragma once

#include "capture/tape/template.h"

/* Appends to `example`, and to the list `leaves`. */
int ws_describe_object(PyObject *object, ws_example *example, PyObject *leaves);
/* The object itself if none of its numbers varies. */
PyObject *ws_resize_object(PyObject *object, ws_cursor *cursor);
/* Whether two lists of leaves are alike. */
int ws_same_leaves(PyObject *first, PyObject *second);
