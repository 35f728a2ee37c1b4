#include <arm_neon.h>

/* Loads a whole vector for the last elements, and stores only those. */
void neg_loads_first(const float *x, float *y, int64_t n) {
    for (int64_t i = 0; i < n; i += 4) {
        volatile float32x4_t value = vnegq_f32(vld1q_f32(x + i));
        for (int lane = 0; lane < 4 && i + lane < n; lane++) y[i + lane] = value[lane];
    }
}

/* Adds pairs of products in 16 bits, which two of -128 * -128 exceed. */
void dot_in_16_bits(const int8_t *a, const int8_t *b, int32_t *y, int64_t n) {
    int32x4_t sums = vdupq_n_s32(0);
    int64_t i = 0;
    for (; i + 16 <= n; i += 16) {
        int8x16_t left = vld1q_s8(a + i), right = vld1q_s8(b + i);
        int16x8_t low = vmull_s8(vget_low_s8(left), vget_low_s8(right));
        sums = vpadalq_s16(sums, vmlal_high_s8(low, left, right));
    }
    uint32_t sum = vaddvq_s32(sums);
    for (; i < n; i++) sum += a[i] * b[i];
    *y = sum;
}
