/* From a graph to a schedule. With WHOLESTEP_DUMP_DIR set, what each pass leaves is verified and written
 * there. A build with assertions, as the tests' is, always verifies it. */
#pragma once

#include "passes/schedule/schedule.h"

/* The graph must be verified. Fails for want of memory, or if a pass is found at fault. Free the schedule
 * either way. */
ws_status ws_schedule_graph(const ws_graph *graph, const ws_target *target, ws_schedule *schedule,
                            ws_error *error);

struct ws_sizing;

/* The same for a graph whose sizes vary, in the sizing's open algebra. Fails with WS_UNSUPPORTED if some
 * number may not vary. */
ws_status ws_schedule_sized_graph(const ws_graph *graph, const struct ws_sizing *sizing,
                                  const ws_target *target, ws_schedule *schedule, ws_error *error);

/* A run of passes, for a back end that has more of its own. */
typedef struct {
    const ws_graph *graph; /* that it began with */
    const ws_schedule *schedule;
    ws_error *error;
    ws_status status;
    bool checks_may_lag; /* as for ws_verify_schedule */
} ws_pipeline;

/* Follows each pass, which made `rewritten` or, if that is NULL, changed the schedule. False to stop. */
bool ws_after_pass(ws_pipeline *run, const char *name, bool succeeded, const ws_graph *rewritten);

/* Writes WHOLESTEP_DUMP_DIR/HASH.ENDING, named for the graph, if that is set and can be written. */
void ws_write_dump(const ws_graph *graph, const char *ending, const ws_text *text);
