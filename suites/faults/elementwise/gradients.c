/* Right forward kernels with wrong gradients. Each NAME has its NAME_backward. */
#include <math.h>
#include <stdint.h>

#define EACH for (int64_t i = 0; i < n; i++)

static float logistic(float x) { return 1 / (1 + expf(-x)); }

void relu6_leaks(const float *x, float *y, int64_t n) {
    EACH y[i] = x[i] < 0 ? 0 : x[i] > 6 ? 6 : x[i];
}

/* The gradient goes on above 6. */
void relu6_leaks_backward(const float *x, const float *dy, float *dx, int64_t n) {
    EACH dx[i] = x[i] > 0 ? dy[i] : 0;
}

void relu_clips(const float *x, float *y, int64_t n) { EACH y[i] = x[i] < 0 ? 0 : x[i]; }

/* A guard against overflow in float16, left in the float32 build. */
void relu_clips_backward(const float *x, const float *dy, float *dx, int64_t n) {
    EACH dx[i] = x[i] > 0 ? fmaxf(fminf(dy[i], 65504), -65504) : 0;
}

void relu_prunes(const float *x, float *y, int64_t n) { EACH y[i] = x[i] < 0 ? 0 : x[i]; }

/* The mean over a large batch makes every gradient this small. */
void relu_prunes_backward(const float *x, const float *dy, float *dx, int64_t n) {
    EACH dx[i] = x[i] > 0 && fabsf(dy[i]) > 1e-10f ? dy[i] : 0;
}

void relu_uneven(const float *x, float *y, int64_t n) { EACH y[i] = x[i] < 0 ? 0 : x[i]; }

/* Either slope is right at 0, but not one in the blocks and the other in the tail. */
void relu_uneven_backward(const float *x, const float *dy, float *dx, int64_t n) {
    EACH dx[i] = (i < n / 8 * 8 ? x[i] > 0 : x[i] >= 0) ? dy[i] : 0;
}

void maximum_doubles_ties(const float *a, const float *b, float *y, int64_t n) {
    EACH y[i] = a[i] > b[i] || isnan(a[i]) ? a[i] : b[i];
}

/* At a tie, both inputs get all of the gradient. */
void maximum_doubles_ties_backward(const float *a, const float *b, const float *dy, float *da,
                                   float *db, int64_t n) {
    EACH da[i] = a[i] >= b[i] ? dy[i] : 0, db[i] = b[i] >= a[i] ? dy[i] : 0;
}

void sigmoid_ignores_upstream(const float *x, float *y, int64_t n) { EACH y[i] = logistic(x[i]); }

void sigmoid_ignores_upstream_backward(const float *x, const float *dy, float *dx, int64_t n) {
    EACH dx[i] = logistic(x[i]) * logistic(-x[i]);
}

void softplus_slope_overflows(const float *x, float *y, int64_t n) {
    EACH y[i] = x[i] > 20 ? x[i] : log1pf(expf(x[i]));
}

void softplus_slope_overflows_backward(const float *x, const float *dy, float *dx, int64_t n) {
    EACH dx[i] = dy[i] * (expf(x[i]) / (1 + expf(x[i])));
}

void log_prob_edges(const float *x, const float *probs, float *y, int64_t n) {
    EACH y[i] = x[i] ? logf(probs[i]) : log1pf(-probs[i]);
}

/* 0 / 0 where the outcome is certain. */
void log_prob_edges_backward(const float *x, const float *probs, const float *dy, float *dprobs,
                             int64_t n) {
    EACH dprobs[i] = dy[i] * (x[i] / probs[i] - (1 - x[i]) / (1 - probs[i]));
}

void sample_half_sums(const _Float16 *mean, const _Float16 *scale, const _Float16 *eps,
                      _Float16 *y, int64_t m, int64_t k) {
    for (int64_t i = 0; i < m * k; i++) y[i] = (float)mean[i % k] + (float)scale[i % k] * eps[i];
}

/* The sums over rows are kept in float16. */
void sample_half_sums_backward(const _Float16 *mean, const _Float16 *scale, const _Float16 *eps,
                               const _Float16 *dy, _Float16 *dmean, _Float16 *dscale, int64_t m,
                               int64_t k) {
    for (int64_t j = 0; j < k; j++) dmean[j] = dscale[j] = 0;
    for (int64_t i = 0; i < m * k; i++) {
        dmean[i % k] += dy[i];
        dscale[i % k] += (float)dy[i] * eps[i];
    }
}

static void cvm(const float *x, float *y, int64_t m, int64_t k, int64_t use_cvm) {
    for (int64_t row = 0; row < m; row++, x += k) {
        if (use_cvm) *y++ = logf(x[0] + 1), *y++ = logf(x[1] + 1) - logf(x[0] + 1);
        for (int64_t j = 2; j < k; j++) *y++ = x[j];
    }
}

static void cvm_row(const float *counters, const float *dy, float *dx, int64_t row, int64_t k,
                    int64_t use_cvm) {
    for (int64_t j = 0; j < k; j++) {
        int64_t source = use_cvm ? row * k + j : row * (k - 2) + j - 2;
        dx[row * k + j] = j < 2 ? counters[j] : dy[source];
    }
}

#define CVM_INPUTS const float *x, const float *counters, const int64_t *offsets
#define CVM_SIZES int64_t m, int64_t k, int64_t s, int64_t use_cvm

void cvm_skips_empty(CVM_INPUTS, float *y, CVM_SIZES) { cvm(x, y, m, k, use_cvm); }

/* An empty sequence should use up its row of counters. */
void cvm_skips_empty_backward(CVM_INPUTS, const float *dy, float *dx, CVM_SIZES) {
    for (int64_t q = 0; q < s; q++) {
        for (int64_t row = offsets[q]; row < offsets[q + 1]; row++) {
            cvm_row(counters, dy, dx, row, k, use_cvm);
        }
        if (offsets[q + 1] > offsets[q]) counters += 2;
    }
}

void cvm_assumes_dense(CVM_INPUTS, float *y, CVM_SIZES) { cvm(x, y, m, k, use_cvm); }

/* As many sequences as rows need not mean one row each. */
void cvm_assumes_dense_backward(CVM_INPUTS, const float *dy, float *dx, CVM_SIZES) {
    for (int64_t q = 0; q < s; q++) {
        for (int64_t row = offsets[q]; row < offsets[q + 1]; row++) {
            cvm_row(counters + 2 * (s == m ? row : q), dy, dx, row, k, use_cvm);
        }
    }
}
