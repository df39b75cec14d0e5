#include "support/array.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

bool ws_array_grow(void *items_address, size_t *capacity, size_t needed, size_t item_size)
{
    if (needed > SIZE_MAX / 2 / item_size) return false;
    size_t grown = needed < 2 * *capacity ? 2 * *capacity : needed + 3;
    void *items = NULL;
    memcpy((void *)&items, items_address, sizeof items);
    void *moved = realloc(items, grown * item_size);
    if (!moved) return false;
    memcpy(items_address, (const void *)&moved, sizeof moved);
    *capacity = grown;
    return true;
}
