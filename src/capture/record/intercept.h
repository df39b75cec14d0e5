/* Catches calls of C functions that reach a tensor's bytes without asking any mode.
 *
 * The function object itself is changed, so it does not matter who imported it, or when. Its handler hears of
 * a call only while some thread records a step, or this one has the mode of flush/waiting.h. */
#pragma once

#include "capture/torch/host.h"

extern PyMethodDef ws_intercept_functions[];

/* Whether or not a step was being recorded. */
extern unsigned long ws_intercepted_calls;
