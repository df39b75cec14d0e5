#include <stdlib.h>

#include "passes/schedule/passes.h"

/* Each of these says what is wrong, or gives NULL. */

static const char *fault_in_access(const ws_schedule *schedule, const ws_nest *nest, const ws_access *access,
                                   const bool *written)
{
    if ((size_t)access->buffer >= schedule->buffers.count) return "names no buffer";
    const ws_storage *buffer = ws_storage_of(schedule, access);
    if (!access->writes && buffer->space >= WS_IN_ARENA && buffer->elements && !written[access->buffer])
        return "reads a buffer before it is written";
    if (nest->kind == WS_NEST_DELEGATE || buffer->space == WS_IN_TILE) return NULL;
    int64_t low = 0, high = 0;
    ws_access_range(nest, access, &low, &high);
    return ws_at_example(low) < 0 || ws_at_example(high) >= ws_at_example(buffer->elements)
               ? "reaches outside a buffer"
               : NULL;
}

static const char *fault_in_nest(const ws_schedule *schedule, const ws_nest *nest, bool *written)
{
    if (ws_nest_points(nest) <= 0) return "has an empty domain";
    WS_EACH (line, nest->body)
        for (int i = 0; i < 3; i++)
            if (line->operands[i] >= line - nest->body.items) return "uses a line before it is computed";
    WS_EACH_IN_MEMORY (access, nest->accesses) {
        const char *fault = fault_in_access(schedule, nest, access, written);
        if (fault) return fault;
        const ws_storage *buffer = ws_storage_of(schedule, access);
        if (access->writes) written[buffer->space == WS_IN_PARTIAL ? buffer->total : access->buffer] = true;
    }
    return NULL;
}

ws_status ws_verify_schedule(const ws_schedule *schedule, bool checks_may_lag, ws_error *error)
{
    bool *written = calloc(schedule->buffers.count + 1, sizeof *written), has_overwritten = false;
    if (!written) return ws_fail(error, WS_NO_MEMORY, "out of memory while verifying a schedule");
    ws_status status = WS_OK;
    for (size_t at = 0; status == WS_OK && at < schedule->nests.count; at++) {
        const ws_nest *nest = &schedule->nests.items[at];
        const char *fault = fault_in_nest(schedule, nest, written);
        if (has_overwritten && (checks_may_lag ? nest->kind == WS_NEST_DELEGATE : ws_nest_may_fail(nest)))
            fault = "may fail after the caller's memory was overwritten";
        if (fault)
            status = ws_fail(error, WS_INVALID, "nest %zu, a %s, %s", at, ws_nest_names[nest->kind], fault);
        else
            has_overwritten |= ws_nest_overwrites(schedule, nest);
    }
    free(written);
    return status;
}
