/* Poisson draws: a thread per element, each with a Philox4x32-10 stream of its own. */
#include "device.h"

/* The product of uniforms starts from exp(rate), which overflows a float at about 88. */
#define LARGE_RATE 64

typedef struct {
    uint64_t seed, element, position;
    uint32_t words[4]; /* The block that holds the word before `position`. */
} Stream;

FUNCTION void refill(Stream *stream) {
    uint64_t block = stream->position / 4;
    uint32_t a = block, b = block >> 32, c = stream->element, d = stream->element >> 32;
    uint32_t low_key = stream->seed, high_key = stream->seed >> 32;
#pragma unroll
    for (int round = 0; round < 10; round++) {
        uint64_t first = (uint64_t)0xD2511F53u * a, second = (uint64_t)0xCD9E8D57u * c;
        a = (uint32_t)(second >> 32) ^ b ^ low_key;
        b = second;
        c = (uint32_t)(first >> 32) ^ d ^ high_key;
        d = first;
        low_key += 0x9E3779B9u;
        high_key += 0xBB67AE85u;
    }
    stream->words[0] = a, stream->words[1] = b, stream->words[2] = c, stream->words[3] = d;
}

FUNCTION uint32_t next_word(Stream *stream) {
    if (stream->position % 4 == 0) refill(stream);
    return stream->words[stream->position++ % 4];
}

FUNCTION double next_double(Stream *stream) {
    uint64_t high = next_word(stream);
    return ((high << 20 | next_word(stream) >> 12) + 0.5) * 0x1p-52;
}

FUNCTION int by_product(Stream *stream, float rate) {
    int count = 0;
    float product = exp(rate);
    do { /* Four at a time, with no branch: a product that has fallen to 1 stays there or below. */
#pragma unroll
        for (int j = 0; j < 4; j++) {
            product *= (float)next_word(stream) * 0x1p-32f + 0x1p-33f;
            count += product > 1;
        }
    } while (product > 1);
    return count;
}

/* By Stirling's series where count log(rate) - rate - log(count!) would cancel. */
FUNCTION double log_probability(double count, double rate) {
    if (count < 16) return count * log(rate) - rate - lgamma(count + 1);
    double excess = count - rate, t = excess / rate;
    double deviance = fabs(t) < 1e-4 ? excess * t * (0.5 - t / 6 + t * t / 12)
                                     : count * log1p(t) - excess;
    double series = (1 - 1 / (30 * count * count)) / (12 * count);
    return -deviance - (1.8378770664093455 + log(count)) / 2 - series;
}

/* Hoermann's transformed rejection with squeeze (PTRS). */
FUNCTION double by_rejection(Stream *stream, double rate) {
    double b = 0.931 + 2.53 * sqrt(rate), a = -0.059 + 0.02483 * b;
    double inverse_alpha = 1.1239 + 1.1328 / (b - 3.4), squeeze = 0.9277 - 3.6224 / (b - 2);
    for (;;) {
        double u = next_double(stream) - 0.5, v = next_double(stream), edge = 0.5 - fabs(u);
        double count = floor((2 * a / edge + b) * u + 0.43 + rate);
        if (edge >= 0.07 && v <= squeeze) return count;
        if (count < 0 || (edge < 0.013 && v > edge)) continue;
        double height = v * inverse_alpha / (a / (edge * edge) + b);
        if (log(height) <= log_probability(count, rate)) return count;
    }
}

KERNEL poisson(INPUT rates, OUTPUT y, int64_t n, uint64_t seed, uint64_t offset) {
    if (THREAD >= n) return;
    Stream stream = {seed, (uint64_t)THREAD, offset};
    if (offset % 4) refill(&stream);
    real rate = load(rates, THREAD);
    if (rate < LARGE_RATE) store(y, THREAD, by_product(&stream, rate));
    else store(y, THREAD, isfinite(rate) ? (real)by_rejection(&stream, rate) : rate);
}

KERNEL poisson_backward(INPUT rates, INPUT dy, OUTPUT drates, int64_t n) {
    if (THREAD < n) store(drates, THREAD, 0);
}
