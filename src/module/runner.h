/* A compiled function's answers to its sessions: it builds their graphs as far as its policy says. */
#pragma once

#include "module/function.h"

int ws_make_runner(ws_runner *runner);
