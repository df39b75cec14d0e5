/* Collectives as nodes of the graph. python/wholestep/distributed decides which, and issues them.
 *
 * A session's `reductions` is that package's record of the DistributedDataParallel forwards that await a
 * backward. Our own walk reduces their gradients. Any other backward needs PyTorch's reducer, so they are
 * handed over to it first. */
#pragma once

#include "capture/session/session.h"

extern PyMethodDef ws_collective_functions[];
