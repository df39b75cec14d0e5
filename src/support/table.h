/* A hash set of numbers that stand for things the caller keeps. Start it zeroed; free `entries`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint32_t hash;
    int32_t number_plus_one;
} ws_table_entry;

typedef struct {
    ws_table_entry *entries;
    size_t count, capacity;
} ws_table;

typedef bool (*ws_same)(const void *context, int32_t a, int32_t b);

/* Returns the number already there that is the same as `number`; or adds `number` and returns it; or
 * returns -1 if memory runs out. */
int32_t ws_table_intern(ws_table *table, uint64_t hash, int32_t number, ws_same same, const void *context);
