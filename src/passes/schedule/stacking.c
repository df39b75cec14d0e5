#include "passes/schedule/stacking.h"

#include <stdlib.h>
#include <string.h>

/* How many of the held blocks lie beneath this address. */
static size_t count_beneath(const ws_stacking *stacking, int64_t planned_at)
{
    size_t low = 0, high = stacking->held.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (stacking->blocks.items[stacking->held.items[middle]].planned_at < planned_at)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int32_t ws_hold_block(ws_stacking *stacking, int64_t planned_at, int64_t bytes)
{
    if (!WS_RESERVE(stacking->held, 1)) return WS_NONE;
    size_t place = count_beneath(stacking, planned_at), after = stacking->held.count - place;
    int32_t *own = stacking->held.items + place;
    ws_block block = {planned_at, bytes, place ? own[-1] : WS_NONE, .above = after ? *own : WS_NONE};
    if (!WS_PUSH(stacking->blocks, block)) return WS_NONE;
    memmove(own + 1, own, after * sizeof *own);
    stacking->held.count++;
    return *own = (int32_t)stacking->blocks.count - 1;
}

void ws_drop_block(ws_stacking *stacking, int32_t block)
{
    size_t place = count_beneath(stacking, stacking->blocks.items[block].planned_at);
    int32_t *own = stacking->held.items + place;
    memmove(own, own + 1, (--stacking->held.count - place) * sizeof *own);
}

typedef struct {
    int64_t planned_at;
    size_t block;
} entry;

static int by_address(const void *left, const void *right)
{
    const entry *a = left, *b = right;
    if (a->planned_at != b->planned_at) return a->planned_at < b->planned_at ? -1 : 1;
    return (a->block > b->block) - (a->block < b->block);
}

static void raise_to(int64_t *address, int64_t end)
{
    *address = *address ? ws_larger(*address, end) : end;
}

/* Two blocks that are held at once are joined by a chain of neighbours, whose planned addresses rise. */
bool ws_stack_blocks(ws_stacking *stacking, int64_t *bytes)
{
    size_t count = stacking->blocks.count;
    ws_block *blocks = stacking->blocks.items;
    entry *sorted = calloc(count + 1, sizeof *sorted);
    if (!sorted) return false;
    for (size_t i = 0; i < count; i++)
        sorted[i] = (entry){blocks[i].planned_at, i};
    qsort(sorted, count, sizeof *sorted, by_address);
    for (size_t i = 0; i < count; i++) {
        ws_block *block = &blocks[sorted[i].block];
        if (block->below != WS_NONE) {
            raise_to(&block->at, blocks[block->below].end);
            blocks[block->below].is_covered = true;
        }
        block->end = ws_plus(block->at, block->bytes);
        block->is_covered = block->above != WS_NONE;
        if (block->is_covered) raise_to(&blocks[block->above].at, block->end);
    }
    free(sorted);
    *bytes = 0;
    WS_EACH (block, stacking->blocks)
        if (!block->is_covered) raise_to(bytes, block->end);
    return true;
}

void ws_stacking_free(ws_stacking *stacking)
{
    free(stacking->blocks.items);
    free(stacking->held.items);
}
