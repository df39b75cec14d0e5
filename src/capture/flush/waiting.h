/* How other threads wait for the recorder's graph.
 *
 * While a step is recorded, every other thread that runs Python has a function mode
 * (python/wholestep/capture/threads.py), which holds a call on one of the graph's tensors until the graph has
 * run. If the recorder stalls, as it does when it waits for that very thread, the other runs the graph
 * itself. */
#pragma once

#include "capture/torch/host.h"

/* Waits for another thread's call to end. False if it will not soon. */
bool ws_await_turn(void);
/* Whether another thread's graph reads or writes this tensor's storage. */
int ws_is_awaited(PyObject *tensor);

/* await_graph(tensors): returns once no other thread's graph uses these, or with None any tensor. */
PyObject *ws_await_graph(PyObject *module, PyObject *tensors);
/* exclude_recorder(function): calls one that moves a storage, at a time when no graph has or can take its
 * address. */
PyObject *ws_exclude_recorder(PyObject *module, PyObject *function);
