/* Derives, from a call's template, the template that maps its outputs' cotangents to its sources' gradients.
 *
 * A derivative reads the outputs that eager saves, and recomputes all else from the call's sources; within
 * one graph the back end merges that with the forward pass. It is a template like any other, so create_graph
 * only has to apply it as a differentiable call.
 *
 * In the call's own graph it also reads the intermediates that eager saves, as far as they can be told. So a
 * write through `.data` in between changes the gradient as it changes eager's. */
#pragma once

#include "capture/tape/template.h"

/* A request has a byte for each source, then one for each output, then one for the manner. */
enum { WS_UNWANTED = 0, WS_WANTED = 1, WS_TRACKED_SINCE = 2 }; /* the last is added to either */
enum { WS_NO_COTANGENT, WS_COTANGENT, WS_DIFFERENTIABLE_COTANGENT };
enum { WS_IN_ANOTHER_GRAPH, WS_IN_THE_SAME_GRAPH, WS_CREATING_A_GRAPH };

static inline size_t ws_request_size(const ws_template *template)
{
    return (size_t)template->source_count + (size_t)template->output_count + 1;
}

/* Borrowed from `template`. */
ws_template *ws_derivative(ws_template *template, const char *request);

/* The one with every cotangent and every gradient. Borrowed. */
ws_template *ws_full_derivative(ws_template *template, char manner);

/* Marks the sources that derivatives read. Raises NotImplementedError if the tape cannot serve the call. */
int ws_prepare_derivative(ws_template *template);

/* differentiate(nodes, output, cotangent, inputs), for the rules of backward operators. */
PyObject *ws_differentiate_nodes(PyObject *module, PyObject *args);
