/* Poisson draws at any rate, and their gradient, which is zero. */
#include "element.h"
#include "philox.h"

#define REJECTION_FROM 16.0
#define TWO_PI 6.283185307179586

/* Knuth's method, step for step as PaddlePaddle's fixed-seed values have it. */
static double by_multiplication(float rate, struct stream *stream) {
    int count = -1;
    float product = expf(rate);
    do {
        product *= next_float(stream);
        count++;
    } while (product > 1);
    return count;
}

/* count * log(rate) - rate - lgamma(count + 1) cancels to nothing at large rates. Stirling's
 * series lets the large terms cancel on paper instead. */
static double log_probability(double count, double rate) {
    if (count < REJECTION_FROM) return count * log(rate) - rate - lgamma(count + 1);
    double excess = count - rate, series = (1 - 1 / (30 * count * count)) / (12 * count);
    return excess - count * log1p(excess / rate) - log(TWO_PI * count) / 2 - series;
}

/* The transformed rejection PTRS (Hörmann, 1993). */
static double by_rejection(double rate, struct stream *stream) {
    double b = 0.931 + 2.53 * sqrt(rate), a = -0.059 + 0.02483 * b;
    double hat = 1.1239 + 1.1328 / (b - 3.4), squeeze = 0.9277 - 3.6224 / (b - 2);
    for (;;) {
        double u = next_double(stream) - 0.5, v = next_double(stream), rim = 0.5 - fabs(u);
        double count = floor((2 * a / rim + b) * u + 0.43 + rate);
        if (rim >= 0.07 && v <= squeeze) return count;
        if (count < 0 || (rim < 0.013 && v > rim)) continue;
        if (log(v * hat / (a / (rim * rim) + b)) <= log_probability(count, rate)) return count;
    }
}

static double draw(double rate, struct stream *stream) {
    if (rate <= 0) return 0;
    if (rate < REJECTION_FROM) return by_multiplication((float)rate, stream);
    /* From 2^106 on, the spread is less than an ulp. NaN and infinity end here too. */
    return rate < 0x1p106 ? by_rejection(rate, stream) : rate;
}

void poisson(const DTYPE *rate, DTYPE *y, int64_t n, uint64_t seed, uint64_t offset) {
    for (int64_t i = 0; i < n; i++) {
        struct stream stream = open_stream(seed, offset, i);
        STORE(Y, y, i, draw(LOAD(RATE, rate, i), &stream));
    }
}

void poisson_backward(const DTYPE *rate, const DTYPE *dy, DTYPE *drate, int64_t n) {
    for (int64_t i = 0; i < n; i++) STORE(DRATE, drate, i, 0);
}
