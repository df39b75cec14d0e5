/* A compiled function's answers to its sessions: it builds their graphs as far as its policy says. */
#ifndef WS_MODULE_RUNNER_H
#define WS_MODULE_RUNNER_H

#include "module/function.h"

int ws_make_runner(ws_runner *runner);

#endif
