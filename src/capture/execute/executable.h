/* Finds, builds and runs the code of graphs, through their back ends. */
#pragma once

#include "capture/execute/backend.h"

extern PyTypeObject ws_executable_type;

/* Borrowed from the list, and moved to its front; or NULL, with no exception. */
ws_executable *ws_find_executable(PyObject *programs, const ws_graph *graph);
/* For the session's device. It has no code unless `built` is WS_OK. */
ws_executable *ws_build_executable(const ws_session *session, const ws_graph *graph, ws_status *built,
                                   ws_error *error);
/* Everything is by slot. */
int ws_run_executable(ws_executable *executable, void *const *buffers, const double *scalars,
                      const ws_fallible_node *delegates, ws_status *outcome);

/* A delegate's operands or results, as python/wholestep/backends/running.py takes them. */
PyObject *ws_describe_buffers(const ws_buffer *buffers, int count, int device);
