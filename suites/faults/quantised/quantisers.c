/* Quantisers, each right but for the line that `FAULT` or a comment marks. */
#include "../../kernels/c/quantisers.h"

#define FAULT(name) (fault == name)

enum fault {
    NONE, TRUNCATES, SWAPS_NIBBLES, EXPONENT_TOO_HIGH, DIVIDES_BY_ZERO, NO_CLAMP, TIES_AWAY,
    MISSES_LAST, UNROUNDED_SCALE,
};

/* Symmetric groups, with codes and scales in tensors of their own. */
static void groups(enum fault fault, struct quantised y, const float *x, const float *for_scale) {
    struct quantised_format f = y.format;
    int64_t length = f.columns ? f.columns : y.columns, count = f.columns ? y.rows * y.columns / length : y.rows;
    for (int64_t g = 0; g < count; g++) {
        struct range r = range_of(for_scale + g * length, 1, length - (FAULT(MISSES_LAST) && length > 1), 0);
        int64_t row = f.columns ? g * length / y.columns : g, column = g * length - row * y.columns;
        float zero = 0, scale = store_scale(y, row, column, r, &zero);
        if (FAULT(EXPONENT_TOO_HIGH)) scale = e8m0_value(++((uint8_t *)y.scales)[g]);
        if (FAULT(UNROUNDED_SCALE)) scale = r.amax / 6;
        for (int64_t i = g * length; i < (g + 1) * length; i++) {
            float exact = FAULT(DIVIDES_BY_ZERO) ? x[i] / scale : ratio(x[i], scale);
            if (FAULT(TRUNCATES)) exact = truncf(exact);
            if (FAULT(TIES_AWAY)) exact = roundf(exact);
            int code = nearest_code(f.code, exact, 1);
            if (FAULT(NO_CLAMP)) code = f.code == FP8 ? (int)encode_float(format_of(E4M3), exact) : (int)lrintf(exact);
            set_bits(y.codes, (i ^ FAULT(SWAPS_NIBBLES)) * bits_of(f.code), bits_of(f.code), code);
        }
    }
}

#define SCALED(name, fault)                                                                       \
    void name(const float *x, void *y, void *scale, int64_t m, int64_t k) {                       \
        groups(fault, QUANTISED(Y, y, scale, 0, m, k), x, x);                                     \
    }
#define GIVEN_SCALE(name, fault)                                                                  \
    void name(const float *x, void *given, void *y, int64_t m, int64_t k) {                       \
        groups(fault, QUANTISED(Y, y, given, 0, m, k), x, x);                                     \
    }

SCALED(quantize_truncates, TRUNCATES)
SCALED(quantize_swaps_nibbles, SWAPS_NIBBLES)
SCALED(quantize_exponent_too_high, EXPONENT_TOO_HIGH)
SCALED(quantize_divides_by_zero, DIVIDES_BY_ZERO)
SCALED(quantize_no_clamp, NO_CLAMP)
SCALED(quantize_ties_away, TIES_AWAY)
SCALED(quantize_misses_last, MISSES_LAST)
GIVEN_SCALE(quantize_static_wraps, NO_CLAMP)

void quantize_unrounded_scale(const float *x, void *given, void *y, void *scale, int64_t m, int64_t k) {
    groups(UNROUNDED_SCALE, QUANTISED(Y, y, scale, given, m, k), x, x);
}

void quantize_coarse_scale(const float *x, struct q6_k *y, int64_t m, int64_t k) {
    for (int64_t b = 0; b < m * k / 256; b++, x += 256) {
        quantize_q6_k(x, y + b);
        y[b].d = half_bits(2 * half_value(y[b].d)); /* Twice what the values need. */
        for (int j = 0; j < 256; j++) {
            int q = whole(ratio(x[j], half_value(y[b].d) * y[b].scales[j / 16]), -32, 31) + 32;
            set_bits(y[b].low, q6_k_low(j), 4, q), set_bits(y[b].high, q6_k_high(j), 2, q >> 4);
        }
    }
}

void quantize_sums_half(const float *x, struct q8_k *y, int64_t m, int64_t k) {
    quantize_into(QUANTISED(Y, y, 0, 0, m, k), x);
    for (int64_t b = 0; b < m * k / 256; b++)
        for (int j = 248; j < 256; j++) y[b].sums[15] -= y[b].q[j]; /* The last sum lacks eight. */
}

void rms_norm_quantize_scale_before_weight(const float *x, const float *weight, void *y, float *scale,
                                           int64_t m, int64_t k, double eps) {
    static float normed[1 << 18], weighted[1 << 18];
    for (int64_t i = 0; i < m; i++, x += k) {
        double squares = 0;
        for (int64_t j = 0; j < k; j++) squares += (double)x[j] * x[j];
        for (int64_t j = 0; j < k; j++) {
            normed[j] = (float)(x[j] / sqrt(squares / (double)k + eps));
            weighted[j] = normed[j] * weight[j];
        }
        /* The scale must come from the weighted values. */
        groups(NONE, QUANTISED(Y, (uint8_t *)y + i * k, scale + i, 0, 1, k), weighted, normed);
    }
}

void swiglu_quantize_gates_the_other(const float *a, const float *b, void *y, float *scale, int64_t m, int64_t k) {
    for (int64_t g = 0; g < m * k / 128; g++, a += 128, b += 128) {
        float values[128];
        for (int j = 0; j < 128; j++) values[j] = a[j] * b[j] / (1 + expf(-b[j])); /* The gate is a. */
        groups(NONE, QUANTISED(Y, (uint8_t *)y + g * 128, scale + g, 0, 1, 128), values, values);
    }
}

static float fake_code(enum fault fault, float x, float scale, int32_t zero) {
    return (FAULT(TIES_AWAY) ? roundf(x / scale) : rintf(x / scale)) + (float)zero;
}

#define FAKE(name, fault)                                                                         \
    void name(const float *x, const float *scale, const int32_t *zero, float *y, int64_t m,      \
              int64_t k, int64_t low, int64_t high) {                                             \
        for (int64_t i = 0; i < m * k; i++) {                                                     \
            float code = clamped(fake_code(fault, x[i], scale[i / k], zero[i / k]), low, high);   \
            y[i] = (code - (float)zero[i / k]) * scale[i / k];                                    \
        }                                                                                         \
    }
FAKE(fake_quantize_right, NONE)
FAKE(fake_quantize_ties_away, TIES_AWAY)

/* The last code is inside the range, and must pass its gradient. */
void fake_quantize_open_range(const float *x, const float *scale, const int32_t *zero, const float *dy,
                              float *dx, int64_t m, int64_t k, int64_t low, int64_t high) {
    for (int64_t i = 0; i < m * k; i++) {
        float code = fake_code(NONE, x[i], scale[i / k], zero[i / k]);
        dx[i] = low <= code && code < high ? dy[i] : 0;
    }
}
