/* Times a program's kernels now and then, for explain, and shows them to torch.profiler while that is on. */
#ifndef WS_CAPTURE_EXECUTE_MEASURE_H
#define WS_CAPTURE_EXECUTE_MEASURE_H

#include "module/function.h"

/* These bracket a run, and leave `bindings` as they found it. Neither fails: a measurement may be lost. */
void ws_begin_measuring(ws_executable *compiled, ws_bindings *bindings);
void ws_end_measuring(ws_executable *compiled, ws_bindings *bindings, ws_status outcome);

#endif
