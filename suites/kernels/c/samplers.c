/* Samplers with a closed form. Each element has its own parameters and its own stream. */
#include "philox.h"
#include "pointwise.h"

#define TWO_PI 6.283185307179586

static double unit_uniform(uint64_t seed, uint64_t offset, int64_t element) {
    struct stream stream = open_stream(seed, offset, element);
    return next_double(&stream);
}

void uniform(const void *lows, const void *highs, void *y, int64_t n, uint64_t seed,
             uint64_t offset) {
    EACH {
        double low = LOAD(LOW, lows, i), high = LOAD(HIGH, highs, i);
        STORE(Y, y, i, low + (high - low) * unit_uniform(seed, offset, i));
    }
}

/* The Box-Muller transform. */
void normal(const void *mean, const void *std, void *y, int64_t n, uint64_t seed, uint64_t offset) {
    EACH {
        struct stream stream = open_stream(seed, offset, i);
        double radius = sqrt(-2 * log(next_double(&stream)));
        double standard = radius * cos(TWO_PI * next_double(&stream));
        STORE(Y, y, i, LOAD(MEAN, mean, i) + LOAD(STD, std, i) * standard);
    }
}

void bernoulli(const void *probs, void *y, int64_t n, uint64_t seed, uint64_t offset) {
    EACH STORE(Y, y, i, unit_uniform(seed, offset, i) < LOAD(PROBS, probs, i));
}

void dropout(const void *x, void *y, int64_t n, double p, uint64_t seed, uint64_t offset) {
    EACH STORE(Y, y, i, unit_uniform(seed, offset, i) < p ? 0 : LOAD(X, x, i) / (1 - p));
}

/* The mask is drawn again from the forward launch's seed, which saves storing it. */
void dropout_backward(const void *dy, void *dx, int64_t n, double p, uint64_t seed,
                      uint64_t offset) {
    EACH STORE(DX, dx, i, unit_uniform(seed, offset, i) < p ? 0 : LOAD(DY, dy, i) / (1 - p));
}
