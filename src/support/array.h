/* A growing array: any struct with `items`, `count` and `capacity`. Start it zeroed; free `items`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define WS_ARRAY(type) \
    struct { \
        type *items; /* NOLINT(bugprone-macro-parentheses) */ \
        size_t count, capacity; \
    }

bool ws_array_grow(void *items_address, size_t *capacity, size_t needed, size_t item_size);

/* Both are false, with the array unchanged, if memory runs out. */
#define WS_RESERVE(array, extra) \
    ((array).count + (extra) <= (array).capacity || \
     ws_array_grow((void *)&(array).items, &(array).capacity, (array).count + (extra), \
                   sizeof *(array).items))
#define WS_PUSH(array, ...) (WS_RESERVE(array, 1) && ((array).items[(array).count++] = (__VA_ARGS__), true))

/* Runs the statement after it with `item` pointing at each element of a WS_ARRAY. */
#define WS_EACH(item, array) \
    for (__typeof__(*(array).items) *item = (array).items; /* NOLINT(bugprone-macro-parentheses) */ \
         (item) && (item) < (array).items + (array).count; (item)++)
