/* Tells whether ranges of addresses lie apart, at a cost that depends on how many have moved since they last
 * did. Two ranges may overlap if neither is exclusive. Start it zeroed. */
#pragma once

#include <stdint.h>

#include "support/array.h"

typedef struct {
    uintptr_t start, bytes;
    bool exclusive, moved;
} ws_span_entry;

typedef struct {
    WS_ARRAY(ws_span_entry) all;
    size_t moved_count;
} ws_spans;

/* Its number, or -1 if memory runs out. It has no place yet. */
int ws_add_span(ws_spans *spans, size_t bytes, bool exclusive);

static inline void ws_place_span(ws_spans *spans, int number, const void *start)
{
    ws_span_entry *span = &spans->all.items[number];
    if (span->start == (uintptr_t)start) return;
    span->start = (uintptr_t)start;
    spans->moved_count += !span->moved;
    span->moved = true;
}

static inline void ws_resize_span(ws_spans *spans, int number, size_t bytes)
{
    ws_span_entry *span = &spans->all.items[number];
    if (span->bytes != bytes) span->start = 0; /* so that it is placed again */
    span->bytes = bytes;
}

bool ws_spans_lie_apart(ws_spans *spans);
