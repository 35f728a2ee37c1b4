#include <arm_neon.h>

static float32x4_t clamp(float32x4_t x) {
    return vminq_f32(vmaxq_f32(x, vdupq_n_f32(0)), vdupq_n_f32(6));
}

void relu6(const float *x, float *y, int64_t n) {
    int64_t i = 0;
    for (; i + 4 <= n; i += 4) vst1q_f32(y + i, clamp(vld1q_f32(x + i)));
    for (; i < n; i++) vst1q_lane_f32(y + i, clamp(vld1q_dup_f32(x + i)), 0);
}

void dot(const float *a, const float *b, float *y, int64_t n) {
    float32x4_t sums = vdupq_n_f32(0);
    int64_t i = 0;
    for (; i + 4 <= n; i += 4) sums = vfmaq_f32(sums, vld1q_f32(a + i), vld1q_f32(b + i));
    float sum = vaddvq_f32(sums);
    for (; i < n; i++) sum += a[i] * b[i];
    *y = sum;
}

#ifdef __ARM_FEATURE_DOTPROD
void dot_int8(const int8_t *a, const int8_t *b, int32_t *y, int64_t n) {
    int32x4_t sums = vdupq_n_s32(0);
    int64_t i = 0;
    for (; i + 16 <= n; i += 16) sums = vdotq_s32(sums, vld1q_s8(a + i), vld1q_s8(b + i));
    uint32_t sum = vaddvq_s32(sums);
    for (; i < n; i++) sum += a[i] * b[i];
    *y = sum;
}
#endif
