/* Shows Python the operator table of ir/ops.h. python/wholestep/_core.pyi describes the rows. */
#ifndef WS_MODULE_OPERATORS_H
#define WS_MODULE_OPERATORS_H

#include <Python.h>

extern PyMethodDef ws_operator_functions[];

#endif
