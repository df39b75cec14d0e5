/* The Python type of a compiled function. */
#ifndef WS_MODULE_TYPE_H
#define WS_MODULE_TYPE_H

#include "capture/torch/host.h"

extern PyTypeObject ws_step_type;

#endif
