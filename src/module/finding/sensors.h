/* How a finder hears of backward passes and of calls of modules, at no cost to the rest of the program. */
#pragma once

#include "capture/torch/host.h"

extern PyMethodDef ws_sensor_functions[];
