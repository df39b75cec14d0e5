/* A hash map from addresses to numbers. Start it zeroed. It owns nothing that the addresses point to. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    struct ws_map_item {
        const void *key;
        int value;
    } *items;
    size_t count, capacity;
} ws_map;

/* -1 if the key is absent. */
int ws_map_get(const ws_map *map, const void *key);
bool ws_map_put(ws_map *map, const void *key, int value);
void ws_map_clear(ws_map *map);
void ws_map_free(ws_map *map);
