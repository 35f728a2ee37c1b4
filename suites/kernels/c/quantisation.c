/* The ops on quantised tensors. Each such tensor comes as three pointers: its codes, its scales, and
 * its zero points or the scale of the whole. The suite passes null for those that a format lacks. */
#include <stdlib.h>

#include "quantisers.h"

#define PARTS(name) const void *name, const void *name##_scale, const void *name##_extra
#define VIEW(T, name, rows, columns) QUANTISED(T, name, name##_scale, name##_extra, rows, columns)
#define OUTPUT_PARTS(name) void *name, void *name##_scale, void *name##_extra

#if QUANTIZE
void quantize(const X_DTYPE *x, OUTPUT_PARTS(y), int64_t m, int64_t k) {
    float *values = malloc((size_t)(m * k + 1) * sizeof *values);
    for (int64_t i = 0; i < m * k; i++) values[i] = LOAD(X, x, i);
    quantize_into(VIEW(Y, y, m, k), values);
    free(values);
}
#endif

#if RMS_NORM
void rms_norm_quantize(const X_DTYPE *x, const WEIGHT_DTYPE *weight, OUTPUT_PARTS(y), int64_t m,
                       int64_t k, double eps) {
    float *values = malloc((size_t)(m * k + 1) * sizeof *values);
    for (int64_t row = 0; row < m * k; row += k) {
        float squares = 0;
        for (int64_t j = 0; j < k; j++) squares += LOAD(X, x, row + j) * LOAD(X, x, row + j);
        float factor = 1 / sqrtf(squares / (float)k + (float)eps);
        for (int64_t j = 0; j < k; j++)
            values[row + j] = LOAD(X, x, row + j) * factor * LOAD(WEIGHT, weight, j);
    }
    quantize_into(VIEW(Y, y, m, k), values);
    free(values);
}
#endif

#if SWIGLU
void swiglu_quantize(const A_DTYPE *a, const B_DTYPE *b, OUTPUT_PARTS(y), int64_t m, int64_t k) {
    float *values = malloc((size_t)(m * k + 1) * sizeof *values);
    for (int64_t i = 0; i < m * k; i++)
        values[i] = LOAD(A, a, i) / (1 + expf(-LOAD(A, a, i))) * LOAD(B, b, i);
    quantize_into(VIEW(Y, y, m, k), values);
    free(values);
}
#endif

#if DEQUANTIZE
void dequantize(PARTS(x), Y_DTYPE *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m; i++)
        for (int64_t j = 0; j < k; j++) STORE(Y, y, i * k + j, value_at(VIEW(X, x, m, k), i, j));
}
#endif

#if EMBEDDING
void quantized_embedding(PARTS(table), const int32_t *ids, Y_DTYPE *y, int64_t v, int64_t d, int64_t n) {
    for (int64_t i = 0; i < n; i++)
        for (int64_t j = 0; j < d; j++)
            STORE(Y, y, i * d + j, value_at(VIEW(TABLE, table, v, d), ids[i], j));
}
#endif

#if LINEAR
void quantized_linear(const X_DTYPE *x, PARTS(w), Y_DTYPE *y, int64_t m, int64_t k, int64_t n) {
    for (int64_t i = 0; i < m; i++)
        for (int64_t j = 0; j < n; j++) {
            float sum = 0;
            for (int64_t l = 0; l < k; l++) {
                X_DTYPE weight; /* Rounded to the type of x, as for a matrix unit. */
                STORE(X, &weight, 0, value_at(VIEW(W, w, n, k), j, l));
                sum += LOAD(X, x, i * k + l) * LOAD(X, &weight, 0);
            }
            STORE(Y, y, i * n + j, sum);
        }
}
#endif

#if MATMUL
void quantized_matmul(PARTS(a), PARTS(b), Y_DTYPE *y, int64_t m, int64_t k, int64_t n) {
    for (int64_t i = 0; i < m; i++)
        for (int64_t j = 0; j < n; j++) {
            float sum = 0;
            for (int64_t l = 0; l < k; l++)
                sum += value_at(VIEW(A, a, m, k), i, l) * value_at(VIEW(B, b, n, k), j, l);
            STORE(Y, y, i * n + j, sum);
        }
}
#endif

#if FAKE
INLINE float unclamped(float x, float scale, int32_t zero) { return rintf(x * (1 / scale)) + (float)zero; }

void fake_quantize(const X_DTYPE *x, const float *scale, const int32_t *zero_point, Y_DTYPE *y,
                   int64_t m, int64_t k, int64_t low, int64_t high) {
    for (int64_t i = 0; i < m; i++)
        for (int64_t j = i * k; j < i * k + k; j++) {
            float code = clamped(unclamped(LOAD(X, x, j), scale[i], zero_point[i]), low, high);
            STORE(Y, y, j, (code - (float)zero_point[i]) * scale[i]);
        }
}

void fake_quantize_grad(const X_DTYPE *x, const float *scale, const int32_t *zero_point,
                        const DY_DTYPE *dy, DX_DTYPE *dx, int64_t m, int64_t k, int64_t low, int64_t high) {
    for (int64_t i = 0; i < m; i++)
        for (int64_t j = i * k; j < i * k + k; j++) {
            float code = unclamped(LOAD(X, x, j), scale[i], zero_point[i]);
            STORE(DX, dx, j, low <= code && code <= high ? LOAD(DY, dy, j) : 0);
        }
}
#endif
