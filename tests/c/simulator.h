/* Runs a schedule exactly as passes/schedule/schedule.h describes it, in its planned memory, without
 * compiling anything. Tiles run last to first and dead memory is left dirty, so a hidden dependence or an
 * overlap changes the result. */
#ifndef WS_TESTS_SIMULATOR_H
#define WS_TESTS_SIMULATOR_H

#include "runtime/cpu/program.h"

ws_status simulator_run(const void *subject, const ws_bindings *bindings); /* a trial_runner, of a schedule */

#endif
