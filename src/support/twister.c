#include "support/twister.h"

#include <math.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(WS_SANITIZE)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

enum { WORDS = WS_TWISTER_WORDS, REACH = 397, LANES = 8, PAIRS = WORDS / 2 };

typedef uint32_t lanes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Both work on a word or on a vector of them. */
#define TWISTED(own, next, far) \
    ((far) ^ (((own) & 0x80000000U) | ((next) & 0x7fffffffU)) >> 1 ^ (-((next) & 1) & 0x9908b0dfU))
#define TEMPER(word) \
    ((word) ^= (word) >> 11, (word) ^= (word) << 7 & 0x9d2c5680U, (word) ^= (word) << 15 & 0xefc60000U, \
     (word) ^= (word) >> 18)

static inline void twist_range(uint32_t *words, int at, int end, int reach)
{
    for (; at + LANES <= end; at += LANES)
        *(lanes *)(words + at) =
            TWISTED(*(lanes *)(words + at), *(lanes *)(words + at + 1), *(lanes *)(words + at + reach));
    for (; at < end; at++)
        words[at] = TWISTED(words[at], words[at + 1], words[at + reach]);
}

static inline void take_words(ws_twister *twister, uint32_t *taken, int count)
{
    uint32_t *words = twister->words;
    while (count) {
        if (twister->next == WORDS) {
            twist_range(words, 0, WORDS - REACH, REACH);
            twist_range(words, WORDS - REACH, WORDS - 1, REACH - WORDS);
            words[WORDS - 1] = TWISTED(words[WORDS - 1], words[0], words[REACH - 1]);
            twister->next = 0;
        }
        int some = count < WORDS - twister->next ? count : WORDS - twister->next;
        memcpy(taken, words + twister->next, (size_t)some * sizeof *taken);
        twister->next += some;
        taken += some;
        count -= some;
    }
}

#define STORE(bits) \
    for (int i = 0; i < PAIRS; i++) \
    staged.of_##bits[i] = (uint##bits##_t)(is_set[i] & one)

FOR_EACH_PROCESSOR
void ws_draw_mask(ws_twister *twister, double chance, void *elements, size_t count, size_t size, uint64_t one)
{
    int64_t bound = (int64_t)ceil(chance * 0x1p53);
    uint32_t taken[WORDS] = {0};
    uint64_t is_set[PAIRS];
    union {
        uint8_t of_8[PAIRS];
        uint16_t of_16[PAIRS];
        uint32_t of_32[PAIRS];
        uint64_t of_64[PAIRS];
    } staged;
    for (size_t at = 0; at < count; at += PAIRS) {
        size_t some = count - at < PAIRS ? count - at : PAIRS;
        take_words(twister, taken, 2 * (int)some);
        for (int i = 0; i < WORDS; i += LANES)
            TEMPER(*(lanes *)(taken + i));
        for (size_t i = 0; i < PAIRS; i++)
            is_set[i] =
                -(uint64_t)((int64_t)((uint64_t)(taken[2 * i] & 0x1fffff) << 32 | taken[2 * i + 1]) < bound);
        switch (size) {
        case 1: STORE(8); break;
        case 2: STORE(16); break;
        case 4: STORE(32); break;
        default: STORE(64);
        }
        memcpy((char *)elements + at * size, &staged, some * size);
    }
}
