/* Exported steps as Python sees them: the type SavedGraph, and the functions that saving needs. */
#ifndef WS_MODULE_SAVED_H
#define WS_MODULE_SAVED_H

#include "capture/torch/host.h"

int ws_add_saved_graphs(PyObject *module);

#endif
