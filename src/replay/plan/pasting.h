/* The functions that only a region's effects call, while its graph is being pasted. */
#pragma once

#include "capture/torch/host.h"

extern PyMethodDef ws_pasting_functions[];
