/* Finds, builds and runs the code of graphs, through their back ends. */
#pragma once

#include "capture/execute/backend.h"

extern PyTypeObject ws_executable_type;

/* Code for exactly this graph, or else for its family, and then `symbols` is set. Borrowed from the list; or
 * NULL, with no exception. */
ws_executable *ws_find_executable(PyObject *programs, const ws_graph *graph, int64_t *symbols);
/* For the session's device, and for the sizes of a fitted family unless that is NULL. It has no code unless
 * `built` is WS_OK. */
ws_executable *ws_build_executable(const ws_session *session, const ws_graph *graph, const ws_family *family,
                                   ws_status *built, ws_error *error);
/* Everything but the symbols is by slot. */
int ws_run_executable(ws_executable *executable, void *const *buffers, const double *scalars,
                      const int64_t *symbols, const ws_fallible_node *delegates, ws_status *outcome);

/* What code for sizes that vary would rather have at these: code for them alone, since they keep coming, or a
 * schedule for sizes like them. It goes by counts of runs, so that replicas agree. */
typedef enum { WS_CONTENT, WS_WANTS_FIXED_SIZES, WS_WANTS_RETUNING } ws_wish;
ws_wish ws_wish_of(const ws_executable *executable, const int64_t *symbols);
