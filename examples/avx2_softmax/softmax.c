// Softmax over rows, eight floats at a time.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>

#define ALL _mm256_set1_ps

// e^x for x <= 0, as 2^n * e^r with |r| <= ln(2)/2. What would be subnormal is 0.
static __m256 exp_of_negative(__m256 x) {
    static const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};
    __m256 n = _mm256_round_ps(x * ALL(1.44269504f), _MM_FROUND_TO_NEAREST_INT);
    __m256 r = _mm256_fnmadd_ps(n, ALL(0.693359375f), x);
    r = _mm256_fnmadd_ps(n, ALL(-2.12194440e-4f), r);
    __m256 p = ALL(1 / 5040.f);
    for (int i = 0; i < 7; i++) p = _mm256_fmadd_ps(p, r, ALL(taylor[i]));
    __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
    __m256 power = _mm256_castsi256_ps(_mm256_slli_epi32(exponent, 23));
    return _mm256_andnot_ps(_mm256_cmp_ps(x, ALL(-87.5f), _CMP_LT_OQ), p * power);
}

static float row_max(const float *x, int cols) {
    __m256 lanes = ALL(-INFINITY);
    int j = 0;
    for (; j + 8 <= cols; j += 8) lanes = _mm256_max_ps(lanes, _mm256_loadu_ps(x + j));
    float max = -INFINITY;
    for (int lane = 0; lane < 8; lane++) max = fmaxf(max, lanes[lane]);
    for (; j < cols; j++) max = fmaxf(max, x[j]);
    return max;
}

void softmax_rows(int rows, int cols, float *out, const float *in, int64_t in_stride) {
    for (int64_t i = 0; i < rows; i++) {
        const float *x = in + i * in_stride;
        float *y = out + i * cols;
        float max = row_max(x, cols), sum = 0;
        __m256 sums = ALL(0);
        int j = 0;
        for (; j + 8 <= cols; j += 8) {
            __m256 e = exp_of_negative(_mm256_loadu_ps(x + j) - ALL(max));
            _mm256_storeu_ps(y + j, e);
            sums += e;
        }
        for (; j < cols; j++) sum += y[j] = expf(x[j] - max);
        for (int lane = 0; lane < 8; lane++) sum += sums[lane];
        for (j = 0; j < cols; j++) y[j] /= sum;
    }
}
