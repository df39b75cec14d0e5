/* What Python's tools ask of the core. python/wholestep/_core.pyi describes each function. */
#ifndef WS_MODULE_INSPECT_H
#define WS_MODULE_INSPECT_H

#include "capture/torch/host.h"

extern PyMethodDef ws_inspect_functions[];

#endif
