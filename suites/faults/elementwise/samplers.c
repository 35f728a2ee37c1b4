/* Faulty samplers. Most are the bundled Poisson sampler with one thing changed. */
#include "../../kernels/c/poisson.c"

#define SAMPLER(name, stream_of_element, value)                                                    \
    void name(const float *parameters, float *y, int64_t n, uint64_t seed, uint64_t offset) {      \
        for (int64_t i = 0; i < n; i++) {                                                          \
            struct stream stream = stream_of_element, *s = &stream;                                \
            double rate = parameters[i];                                                           \
            y[i] = (float)(value);                                                                 \
        }                                                                                          \
    }
#define OWN_STREAM open_stream(seed, offset, i)

static double standard_normal(struct stream *s) {
    double radius = sqrt(-2 * log(next_double(s)));
    return radius * cos(TWO_PI * next_double(s));
}

static double rounded_normal(double rate, struct stream *s) {
    return fmax(rint(rate + sqrt(rate) * standard_normal(s)), 0);
}

/* Waiting times never add up to NaN. */
static double by_waiting(double rate, struct stream *s) {
    volatile double count = 0;
    for (double time = -log(next_double(s)); !(time > rate); time -= log(next_double(s))) count++;
    return count;
}

static uint64_t calls;

SAMPLER(poisson_low_rates_off, OWN_STREAM, draw(rate < 10 ? rate * 1.003 : rate, s))
SAMPLER(poisson_normal_too_early, OWN_STREAM,
        rate > 30 && rate < 1e9 ? rounded_normal(rate, s) : draw(rate, s))
SAMPLER(poisson_cut_tail, OWN_STREAM, fmin(draw(rate, s), ceil(fabs(rate) + 3 * sqrt(rate) + 1)))
SAMPLER(poisson_multiplies_to_100, OWN_STREAM,
        rate > 0 && rate < 100 ? by_multiplication(fmin(rate, 88.7), s) : draw(rate, s))
SAMPLER(poisson_first_rate, OWN_STREAM, draw(rate > 0 ? parameters[i / 4 * 4] : rate, s))
SAMPLER(poisson_negative, OWN_STREAM, rate < 0 ? -1 : draw(rate, s))
SAMPLER(poisson_hangs_on_nan, OWN_STREAM, rate >= 16 ? draw(rate, s) : by_waiting(rate, s))
SAMPLER(poisson_ignores_seed, open_stream(1, offset, i), draw(rate, s))
SAMPLER(poisson_ignores_offset, open_stream(seed, 0, i), draw(rate, s))
SAMPLER(poisson_short_period, open_stream(seed, offset, (uint16_t)i), draw(rate, s))
SAMPLER(poisson_overlapping_streams, open_stream(seed, offset + i, 0), draw(rate, s))
SAMPLER(poisson_keeps_state, open_stream(seed + calls++, offset, i), draw(rate, s))

/* Here the parameter is a probability. */
SAMPLER(bernoulli_eight_bits, OWN_STREAM, (next_word(s) >> 24) / 256.0 < rate)

/* The sum of twelve uniform numbers has the right mean and variance, and thin tails. */
void normal_sum_of_twelve(const float *mean, const float *std, float *y, int64_t n, uint64_t seed,
                          uint64_t offset) {
    for (int64_t i = 0; i < n; i++) {
        struct stream stream = OWN_STREAM;
        float sum = -6;
        for (int j = 0; j < 12; j++) sum += next_float(&stream);
        y[i] = mean[i] + std[i] * sum;
    }
}

/* Neighbours share one random number. */
void dropout_in_pairs(const float *x, float *y, int64_t n, double p, uint64_t seed,
                      uint64_t offset) {
    for (int64_t i = 0; i < n; i++) {
        struct stream stream = open_stream(seed, offset, i / 2);
        y[i] = next_double(&stream) < p ? 0 : (float)(x[i] / (1 - p));
    }
}

/* To bfloat16, by adding noise to the bits that are cut off. */
#define ROUNDER(name, noise)                                                                       \
    void name(const uint32_t *x, uint16_t *y, int64_t n, uint64_t seed, uint64_t offset) {         \
        for (int64_t i = 0; i < n; i++) {                                                          \
            struct stream stream = OWN_STREAM;                                                     \
            y[i] = (x[i] + (noise)) >> 16;                                                         \
        }                                                                                          \
    }

ROUNDER(round_with_eight_bits, next_word(&stream) & 0xff00)
ROUNDER(round_with_half_the_noise, next_word(&stream) & 0x7fff)
ROUNDER(round_past_exact_values, (next_word(&stream) & 0xffff) + 0x80)
