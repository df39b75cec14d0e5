/* Prints a schedule as one C file, whose interface is prelude/run.h. The same schedule gives the same text.
 */
#ifndef WS_KERNELS_CPU_EMIT_H
#define WS_KERNELS_CPU_EMIT_H

#include "passes/schedule/schedule.h"

/* `scratch_bytes` gets what each thread needs, which may exceed the schedule's. Failure shows in `source`. */
void ws_emit_program(const ws_schedule *schedule, ws_text *source, int64_t *scratch_bytes);

#endif
