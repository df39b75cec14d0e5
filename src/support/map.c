#include "support/map.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SMALLEST = 64 };

static struct ws_map_item *find(const ws_map *map, const void *key)
{
    size_t at = (size_t)((uint64_t)(uintptr_t)key * 0x9E3779B97F4A7C15U >> 32);
    for (;; at++) {
        struct ws_map_item *item = &map->items[at & (map->capacity - 1)];
        if (!item->key || item->key == key) return item;
    }
}

int ws_map_get(const ws_map *map, const void *key)
{
    const struct ws_map_item *item = map->count ? find(map, key) : NULL;
    return item && item->key ? item->value : -1;
}

static bool grow(ws_map *map)
{
    ws_map larger = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : SMALLEST};
    larger.items = calloc(larger.capacity, sizeof *larger.items);
    if (!larger.items) return false;
    for (size_t i = 0; i < map->capacity; i++)
        if (map->items[i].key) *find(&larger, map->items[i].key) = map->items[i];
    free(map->items);
    *map = larger;
    return true;
}

bool ws_map_put(ws_map *map, const void *key, int value)
{
    if (2 * (map->count + 1) > map->capacity && !grow(map)) return false;
    struct ws_map_item *item = find(map, key);
    map->count += !item->key;
    *item = (struct ws_map_item){key, value};
    return true;
}

void ws_map_clear(ws_map *map)
{
    /* Clearing must not cost more than filling did. */
    if (map->capacity > SMALLEST && map->capacity > 16 * map->count)
        ws_map_free(map);
    else if (map->count)
        memset(map->items, 0, map->capacity * sizeof *map->items);
    map->count = 0;
}

void ws_map_free(ws_map *map)
{
    free(map->items);
    *map = (ws_map){0};
}
