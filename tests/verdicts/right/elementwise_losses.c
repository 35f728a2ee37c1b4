/* Right kernels of bce_with_logits, normal_diag_sample and cvm, unlike the bundled ones. */
#include <math.h>
#include <stdint.h>

/* PyTorch's form, which cancels, with infinite logits taken apart. */
void bce_cancelling(const float *logits, const float *target, float *y, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        float x = logits[i], t = target[i];
        if (isinf(x)) y[i] = t == (x > 0) ? 0 : INFINITY;
        else y[i] = (1 - t) * x + fmaxf(-x, 0) + logf(1 + expf(-fabsf(x)));
    }
}

void bce_cancelling_backward(const float *logits, const float *target, const float *dy,
                             float *dlogits, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        dlogits[i] = dy[i] * (1 - target[i] - 1 / (1 + expf(logits[i])));
    }
}

void sample_fused(const float *mean, const float *scale, const float *eps, float *y, int64_t m,
                  int64_t k) {
    for (int64_t i = 0; i < m * k; i++) y[i] = fmaf(scale[i % k], eps[i], mean[i % k]);
}

/* Row by row, from the last one. */
void sample_fused_backward(const float *mean, const float *scale, const float *eps,
                           const float *dy, float *dmean, float *dscale, int64_t m, int64_t k) {
    for (int64_t j = 0; j < k; j++) dmean[j] = dscale[j] = 0;
    for (int64_t i = m * k - 1; i >= 0; i--) {
        dmean[i % k] += dy[i];
        dscale[i % k] = fmaf(eps[i], dy[i], dscale[i % k]);
    }
}

/* As the definition is written, reading y[0] back from its storage. */
void cvm_literal(const DTYPE *x, const DTYPE *counters, const int64_t *offsets, DTYPE *y,
                 int64_t m, int64_t k, int64_t s, int64_t use_cvm) {
    for (int64_t row = 0; row < m; row++, x += k) {
        if (use_cvm) {
            y[0] = logf((float)x[0] + 1);
            y[1] = logf((float)x[1] + 1) - y[0];
            y += 2;
        }
        for (int64_t j = 2; j < k; j++) *y++ = x[j];
    }
}
