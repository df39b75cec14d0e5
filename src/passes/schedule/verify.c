#include <stdlib.h>

#include "passes/schedule/passes.h"

/* Each of these says what is wrong, or gives NULL. */

static const char *fault_in_access(const ws_schedule *schedule, const ws_step *step, const ws_access *access,
                                   const bool *written)
{
    if ((size_t)access->buffer >= schedule->buffers.count) return "names no buffer";
    const ws_storage *buffer = &schedule->buffers.items[access->buffer];
    if (!access->writes && buffer->space >= WS_IN_ARENA && buffer->elements && !written[access->buffer])
        return "reads a buffer before it is written";
    if (step->kind == WS_STEP_DELEGATE || buffer->space == WS_IN_TILE) return NULL;
    int64_t low = 0, high = 0;
    ws_access_range(step, access, &low, &high);
    return low < 0 || high >= buffer->elements ? "reaches outside a buffer" : NULL;
}

static const char *fault_in_step(const ws_schedule *schedule, const ws_step *step, bool *written)
{
    if (ws_step_points(step) <= 0) return "has an empty domain";
    WS_EACH (line, step->body)
        for (int i = 0; i < 3; i++)
            if (line->operands[i] >= line - step->body.items) return "uses a line before it is computed";
    WS_EACH_IN_MEMORY (access, step->accesses) {
        const char *fault = fault_in_access(schedule, step, access, written);
        if (fault) return fault;
        const ws_storage *buffer = &schedule->buffers.items[access->buffer];
        if (access->writes) written[buffer->space == WS_IN_PARTIAL ? buffer->total : access->buffer] = true;
    }
    return NULL;
}

ws_status ws_verify_schedule(const ws_schedule *schedule, bool checks_may_lag, ws_error *error)
{
    bool *written = calloc(schedule->buffers.count + 1, sizeof *written), has_overwritten = false;
    if (!written) return ws_fail(error, WS_NO_MEMORY, "out of memory while verifying a schedule");
    ws_status status = WS_OK;
    for (size_t at = 0; status == WS_OK && at < schedule->steps.count; at++) {
        const ws_step *step = &schedule->steps.items[at];
        const char *fault = fault_in_step(schedule, step, written);
        if (has_overwritten && (checks_may_lag ? step->kind == WS_STEP_DELEGATE : ws_step_may_fail(step)))
            fault = "may fail after the caller's memory was overwritten";
        if (fault)
            status = ws_fail(error, WS_INVALID, "step %zu, a %s, %s", at, ws_step_names[step->kind], fault);
        else
            has_overwritten |= ws_step_overwrites(schedule, step);
    }
    free(written);
    return status;
}
