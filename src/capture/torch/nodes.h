/* Graphs as Python sees them: lists of ir.Node tuples. */
#pragma once

#include "capture/torch/host.h"
#include "ir/graph.h"

PyObject *ws_nodes_of(const ws_graph *graph);
/* Fills an empty graph, and raises ValueError unless the verifier accepts it. */
int ws_parse_nodes(PyObject *nodes, ws_graph *graph);
