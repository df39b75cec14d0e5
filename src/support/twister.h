/* The Mersenne Twister (MT19937), which is PyTorch's generator on the CPU, a block of words at a time. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { WS_TWISTER_WORDS = 624 };

typedef struct {
    uint32_t words[WS_TWISTER_WORDS];
    int next; /* the first that has not been used */
} ws_twister;

/* Sets each element to `one` with this chance, and otherwise to zero. Two words make a fraction of 53 bits
 * for each. An element has 1, 2, 4 or 8 bytes. */
void ws_draw_mask(ws_twister *twister, double chance, void *elements, size_t count, size_t size,
                  uint64_t one);
