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

/* The distance between the two values of y's dtype that x lies between. */
static double spacing_at(double x) {
    if (IS_INTEGER(Y)) return 1;
    struct format f = DTYPE_OF(Y) == F32 ? (struct format){8, 23, 1} : format_of(DTYPE_OF(Y));
    int least = 2 - (1 << (f.exponent_bits - 1)), exponent = x ? ilogb(x) : least;
    return ldexp(1.0, (exponent > least ? exponent : least) - f.fraction_bits);
}

void stochastic_round(const void *x, void *y, int64_t n, uint64_t seed, uint64_t offset) {
    EACH {
        double value = LOAD(X, x, i);
        if (isfinite(value)) {
            double spacing = spacing_at(value), steps = value / spacing, below = floor(steps);
            value = (below + (unit_uniform(seed, offset, i) < steps - below)) * spacing;
        }
        STORE(Y, y, i, IS_INTEGER(Y) && !(fabs(value) < 0x1p63) ? 0 : value);
    }
}
