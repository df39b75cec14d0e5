/* Prints a schedule as one C file, whose interface is prelude/run.h. Equal schedules give equal text. */
#pragma once

#include "kernels/code.h"

typedef struct {
    int64_t scratch_bytes; /* for each thread, which may exceed the schedule's */
    int pieces;            /* that can be compiled apart: each function, and the tables */
} ws_program_needs;

/* The first of the numbers that a program whose sizes vary is given. */
enum { WS_ARENA_BYTES_AT, WS_SCRATCH_BYTES_AT, WS_TILE_SCRATCH_BYTES_AT };

/* `numbers` is NULL for fixed shapes. Otherwise it starts empty, and gets what each run must evaluate and
 * give as its `numbers`. Failure shows in `source`. */
ws_program_needs ws_emit_program(const ws_schedule *schedule, ws_size_list *numbers, ws_text *source);

/* Pastes the headers of prelude/ that `needs` has the WS_NEEDS bits of. The rest
 * are left out because parsing them is much of a small program's build. prelude/vector.h lists what they
 * offer. */
void ws_emit_prelude(ws_text *text, unsigned needs);
