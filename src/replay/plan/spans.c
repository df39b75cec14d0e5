#include "replay/plan/spans.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_SCANS = 48 };

int ws_add_span(ws_spans *spans, size_t bytes, bool exclusive)
{
    return WS_PUSH(spans->all, (ws_span_entry){0, bytes, exclusive, false}) ? (int)spans->all.count - 1 : -1;
}

static bool lies_apart(const ws_spans *spans, const ws_span_entry *one)
{
    const ws_span_entry *other = spans->all.items, *end = other + spans->all.count;
    for (; other < end; other++) {
        /* One unsigned comparison, which nearly always fails. */
        if (other->start + other->bytes - one->start - 1 >= one->bytes + other->bytes - 1) continue;
        if (other != one && (one->exclusive || other->exclusive)) return false;
    }
    return true;
}

static int by_start(const void *a, const void *b)
{
    uintptr_t first = ((const ws_span_entry *)a)->start, second = ((const ws_span_entry *)b)->start;
    return (first > second) - (first < second);
}

static bool all_lie_apart(const ws_spans *spans)
{
    ws_span_entry *sorted = malloc(spans->all.count * sizeof *sorted);
    if (!sorted) return false;
    memcpy(sorted, spans->all.items, spans->all.count * sizeof *sorted);
    qsort(sorted, spans->all.count, sizeof *sorted, by_start);
    uintptr_t end_of_any = 0, end_of_exclusive = 0;
    bool apart = true;
    for (size_t i = 0; apart && i < spans->all.count; i++) {
        uintptr_t end = sorted[i].start + sorted[i].bytes;
        apart = sorted[i].start >= (sorted[i].exclusive ? end_of_any : end_of_exclusive);
        if (end > end_of_any) end_of_any = end;
        if (sorted[i].exclusive) end_of_exclusive = end;
    }
    free(sorted);
    return apart;
}

bool ws_spans_lie_apart(ws_spans *spans)
{
    bool scans = spans->moved_count <= MOST_SCANS;
    if (!scans && !all_lie_apart(spans)) return false;
    for (ws_span_entry *span = spans->all.items; spans->moved_count; span++) {
        if (!span->moved) continue;
        if (scans && !lies_apart(spans, span)) return false;
        span->moved = false;
        spans->moved_count--;
    }
    return true;
}
