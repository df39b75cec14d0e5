#include "support/table.h"

#include <stdlib.h>

static bool grow(ws_table *table)
{
    size_t capacity = table->capacity ? 2 * table->capacity : 256;
    ws_table_entry *entries = calloc(capacity, sizeof *entries);
    if (!entries) return false;
    for (size_t i = 0; i < table->capacity; i++) {
        if (!table->entries[i].number_plus_one) continue;
        size_t at = table->entries[i].hash & (capacity - 1);
        while (entries[at].number_plus_one)
            at = (at + 1) & (capacity - 1);
        entries[at] = table->entries[i];
    }
    free(table->entries);
    table->entries = entries;
    table->capacity = capacity;
    return true;
}

int32_t ws_table_intern(ws_table *table, uint64_t hash, int32_t number, ws_same same, const void *context)
{
    if (2 * table->count >= table->capacity && !grow(table)) return -1;
    uint32_t folded = (uint32_t)(hash ^ hash >> 32U);
    size_t at = folded & (table->capacity - 1);
    for (; table->entries[at].number_plus_one; at = (at + 1) & (table->capacity - 1)) {
        int32_t other = table->entries[at].number_plus_one - 1;
        if (table->entries[at].hash == folded && same(context, other, number)) return other;
    }
    table->entries[at] = (ws_table_entry){folded, number + 1};
    table->count++;
    return number;
}
