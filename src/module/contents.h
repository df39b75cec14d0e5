/* What each file adds to the module. python/wholestep/_core.pyi describes it all. */
#pragma once

#include "capture/torch/host.h"

extern PyTypeObject ws_step_type;           /* type.c: a compiled function */
extern PyMethodDef ws_inspect_functions[];  /* inspect.c: what Python's tools ask of the core */
extern PyMethodDef ws_operator_functions[]; /* operators.c: the table of ir/ops.h */
extern PyMethodDef ws_system_functions[];   /* system.c: the operating system */
int ws_add_saved_graphs(PyObject *module);  /* saved.c: the type SavedGraph, and what saving needs */
