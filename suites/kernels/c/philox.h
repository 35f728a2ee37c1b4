/* Philox4x32-10 (Salmon et al., 2011): a stream of random numbers for each element.
 *
 * The key is the seed, and the counter is (block, element). An element's draw j is word
 * (offset + j) % 4 of block (offset + j) / 4.
 */
#ifndef PHILOX_H
#define PHILOX_H

#include <stdint.h>

struct stream {
    uint64_t seed, element, position;
    uint32_t words[4];
    int filled;
};

static inline struct stream open_stream(uint64_t seed, uint64_t offset, int64_t element) {
    return (struct stream){.seed = seed, .element = (uint64_t)element, .position = offset};
}

static inline void fill_block(struct stream *s) {
    uint64_t block = s->position / 4;
    uint32_t c0 = (uint32_t)block, c1 = block >> 32, c2 = (uint32_t)s->element;
    uint32_t c3 = s->element >> 32, k0 = (uint32_t)s->seed, k1 = s->seed >> 32;
#pragma GCC unroll 10
    for (int round = 0; round < 10; round++, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
        uint64_t p0 = (uint64_t)0xD2511F53u * c0, p1 = (uint64_t)0xCD9E8D57u * c2;
        c0 = (uint32_t)(p1 >> 32) ^ c1 ^ k0;
        c1 = (uint32_t)p1;
        c2 = (uint32_t)(p0 >> 32) ^ c3 ^ k1;
        c3 = (uint32_t)p0;
    }
    s->words[0] = c0, s->words[1] = c1, s->words[2] = c2, s->words[3] = c3;
    s->filled = 1;
}

static inline uint32_t next_word(struct stream *s) {
    if (!s->filled || s->position % 4 == 0) fill_block(s);
    return s->words[s->position++ % 4];
}

/* In (0, 1]: rounding can reach 1. */
static inline float next_float(struct stream *s) {
    return (float)next_word(s) * 0x1p-32f + 0x1p-33f;
}

/* In (0, 1), with 52 random bits. */
static inline double next_double(struct stream *s) {
    uint64_t high = next_word(s), low = next_word(s);
    return ((double)(high << 20 | low >> 12) + 0.5) * 0x1p-52;
}

#endif
