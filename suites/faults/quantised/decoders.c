/* Kernels that read quantised tensors, each right but for the line with a comment. */
#include <stdlib.h>

#include "../../kernels/c/formats.h"

void dequantize_neighbouring_nibbles(const struct q4_0 *x, float *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m * k; i++) /* Byte j holds codes j and j + 16, not 2j and 2j + 1. */
        y[i] = half_value(x[i / 32].d) * (float)(get_bits(x[i / 32].q, i % 32 * 4, 4) - 8);
}

void dequantize_symmetric_range(const uint8_t *x, const uint16_t *scale, float *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m * k; i++) {
        int code = get_bits(x, i * 4, 4);
        y[i] = half_value(scale[i / 32]) * (float)(code > 8 ? code - 16 : code); /* 8 is -8. */
    }
}

void dequantize_shifts_the_exponent(const uint8_t *x, const uint8_t *scale, float *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m * k; i++) {
        uint32_t bits = (uint32_t)scale[i / 32] << 23; /* That makes 0 of 2^-127. */
        float factor;
        memcpy(&factor, &bits, sizeof factor);
        y[i] = (scale[i / 32] == 255 ? NAN : factor) * code_value(E2M1, get_bits(x, i * 4, 4));
    }
}

void dequantize_four_bit_minimums(const struct q4_k *x, float *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m * k; i++) {
        const struct q4_k *b = x + i / 256;
        int j = (int)(i % 256), least = q4_k_six_bits(b->scales, 1, j / 32);
        if (j >= 128) least &= 15; /* Their top two bits lie in other bytes. */
        float step = half_value(b->d) * (float)q4_k_six_bits(b->scales, 0, j / 32);
        y[i] = step * (float)get_bits(b->q, q4_k_place(j), 4) - half_value(b->dmin) * (float)least;
    }
}

void quantized_embedding_first_scale(const struct q4_0 *table, const int32_t *ids, float *y, int64_t v,
                                     int64_t d, int64_t n) {
    for (int64_t i = 0; i < n * d; i++) {
        const struct q4_0 *row = table + ids[i / d] * (d / 32);
        int code = get_bits(row[i % d / 32].q, halves_place((int)(i % 32)), 4);
        y[i] = half_value(row->d) * (float)(code - 8); /* Each block has its own. */
    }
}

static float q8_dot(const struct q8_0 *a, const struct q8_0 *b, int64_t blocks, int moves_sign, int narrow) {
    float total = 0;
    for (int64_t i = 0; i < blocks; i++) {
        int sum = 0;
        for (int j = 0; j < 32; j++) {
            int p = a[i].q[j], q = b[i].q[j];
            sum += moves_sign ? abs(p) * (int8_t)(p < 0 ? -q : q) : p * q;
        }
        total += (float)(narrow ? (int16_t)sum : sum) * half_value(a[i].d) * half_value(b[i].d);
    }
    return total;
}

void quantized_dot_moves_the_sign(const struct q8_0 *a, const struct q8_0 *b, float *y, int64_t k) {
    *y = q8_dot(a, b, k / 32, 1, 0); /* -(-128) does not fit a byte. */
}

void quantized_dot_short_sum(const struct q8_0 *a, const struct q8_0 *b, float *y, int64_t k) {
    *y = q8_dot(a, b, k / 32, 0, 1); /* A block's sum needs 20 bits. */
}

void quantized_dot_drops_odd_block(const struct q8_0 *a, const struct q8_0 *b, float *y, int64_t k) {
    *y = q8_dot(a, b, k > 64 ? k / 64 * 2 : k / 32, 0, 0); /* It takes blocks in pairs. */
}

void quantized_linear_wraps_the_zero(const float *x, const void *w, const void *scale, const void *zero,
                                     float *y, int64_t m, int64_t k, int64_t n) {
    struct quantised t = QUANTISED(W, w, scale, zero, n, k);
    for (int64_t i = 0; i < m * n; i++) {
        float sum = 0;
        for (int64_t l = 0, row = i % n; l < k; l++) {
            int least = (get_bits(zero, zero_place(t, row, l), 4) + 1) & 15; /* 15 + 1 is 16. */
            float step = half_value(((const uint16_t *)scale)[scale_index(t, row, l)]);
            sum += x[i / n * k + l] * step * (float)(get_bits(w, code_place(t, row, l), 4) - least);
        }
        y[i] = sum;
    }
}

void quantized_matmul_rounds_rows_down(const uint8_t *a, const float *a_scale, const uint8_t *b,
                                       const float *b_scale, float *y, int64_t m, int64_t k, int64_t n) {
    for (int64_t i = 0; i < m; i++)
        for (int64_t j = 0; j < n; j++) {
            int64_t tile = j / 128 < n / 128 || n < 128 ? j / 128 : n / 128 - 1; /* A short tile has a scale too. */
            float sum = 0;
            for (int64_t l = 0; l < k; l++)
                sum += code_value(FP8, a[i * k + l]) * a_scale[(i * k + l) / 128] *
                       (code_value(FP8, b[j * k + l]) * b_scale[(tile * k + l) / 128]);
            y[i * n + j] = sum;
        }
}
