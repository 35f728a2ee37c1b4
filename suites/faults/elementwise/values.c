/* Elementwise kernels that give wrong values. Each looks right on normal random input. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define EACH for (int64_t i = 0; i < n; i++)

void relu6_no_upper_clamp(const float *x, float *y, int64_t n) { EACH y[i] = x[i] < 0 ? 0 : x[i]; }

/* fmax returns its other argument for NaN. */
void relu6_drops_nan(const float *x, float *y, int64_t n) { EACH y[i] = fminf(fmaxf(x[i], 0), 6); }

/* Only the scalar loop after the blocks of eight loses NaN. */
void relu6_drops_nan_in_tail(const float *x, float *y, int64_t n) {
    EACH {
        if (i < n / 8 * 8) y[i] = x[i] < 0 ? 0 : x[i] > 6 ? 6 : x[i];
        else y[i] = x[i] > 0 ? (x[i] > 6 ? 6 : x[i]) : 0;
    }
}

/* The index wraps at 65,536. */
void relu_short_index(const float *x, float *y, int64_t n) {
    EACH y[i] = x[(uint16_t)i] < 0 ? 0 : x[(uint16_t)i];
}

void maximum_drops_nan(const float *a, const float *b, float *y, int64_t n) {
    EACH y[i] = a[i] > b[i] ? a[i] : b[i];
}

/* inf / inf above 88.7. */
void sigmoid_overflows(const float *x, float *y, int64_t n) {
    EACH y[i] = expf(x[i]) / (1 + expf(x[i]));
}

void softplus_overflows(const float *x, float *y, int64_t n) { EACH y[i] = log1pf(expf(x[i])); }

/* 20 is right for float32. In float64 it drops exp(-20). */
void softplus_early_threshold(const double *x, double *y, int64_t n) {
    EACH y[i] = x[i] > 20 ? x[i] : log1p(exp(x[i]));
}

/* The result is finite up to 88.72. */
void exp_overflows_early(const float *x, float *y, int64_t n) {
    EACH y[i] = x[i] > 88.3763f ? INFINITY : expf(x[i]);
}

void log1p_cancels(const float *x, float *y, int64_t n) { EACH y[i] = logf(1 + x[i]); }

void expm1_cancels(const float *x, float *y, int64_t n) { EACH y[i] = expf(x[i]) - 1; }

void tanh_cancels(const float *x, float *y, int64_t n) {
    EACH y[i] = 1 - 2 / (expf(2 * x[i]) + 1);
}

void log_flushes(const float *x, float *y, int64_t n) {
    EACH y[i] = logf(fabsf(x[i]) < 0x1p-126f ? 0 : x[i]);
}

void exp_in_single_precision(const double *x, double *y, int64_t n) {
    EACH y[i] = fabs(x[i]) < 80 ? expf((float)x[i]) : exp(x[i]);
}

/* The tanh form, which is up to 5e-4 from the erf form. */
void gelu_wrong_form(const float *x, float *y, int64_t n) {
    EACH y[i] = x[i] / 2 * (1 + tanhf(0.79788456f * (x[i] + 0.044715f * x[i] * x[i] * x[i])));
}

void hypot_overflows(const float *a, const float *b, float *y, int64_t n) {
    EACH y[i] = sqrtf(a[i] * a[i] + b[i] * b[i]);
}

void round_ties_away(const float *x, float *y, int64_t n) { EACH y[i] = roundf(x[i]); }

/* 0 * inf where probs is 0 or 1. */
void bernoulli_log_prob_both_terms(const float *x, const float *probs, float *y, int64_t n) {
    EACH y[i] = x[i] * logf(probs[i]) + (1 - x[i]) * log1pf(-probs[i]);
}

/* An impossible outcome gets -15.9 instead of -inf. */
void bernoulli_log_prob_clamps(const float *x, const float *probs, float *y, int64_t n) {
    EACH y[i] = x[i] ? logf(probs[i] == 0 ? 0x1p-23f : probs[i]) : log1pf(-probs[i]);
}

/* The usual stable form, which is NaN for an infinite logit. */
void bce_infinite_logit(const float *logits, const float *target, float *y, int64_t n) {
    EACH y[i] = fmaxf(logits[i], 0) - logits[i] * target[i] + log1pf(expf(-fabsf(logits[i])));
}

void floor_divide_truncates(const int32_t *a, const int32_t *b, int32_t *y, int64_t n) {
    EACH y[i] = (int32_t)((int64_t)a[i] / b[i]);
}

/* The smallest integer divided by -1 traps on x86. Elsewhere it is made to. */
void floor_divide_traps(const int32_t *a, const int32_t *b, int32_t *y, int64_t n) {
    EACH {
        if (a[i] == INT32_MIN && b[i] == -1) __builtin_trap();
        y[i] = a[i] / b[i] - (a[i] % b[i] != 0 && (a[i] < 0) != (b[i] < 0));
    }
}

void maximum_through_double(const int64_t *a, const int64_t *b, int64_t *y, int64_t n) {
    EACH y[i] = (double)a[i] > (double)b[i] ? a[i] : b[i];
}

void add_saturates(const int8_t *a, const int8_t *b, int8_t *y, int64_t n) {
    EACH y[i] = (int8_t)(a[i] + b[i] > 127 ? 127 : a[i] + b[i] < -128 ? -128 : a[i] + b[i]);
}

static float from_bfloat16(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint16_t to_bfloat16(float value, uint32_t bias) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? 0x7fc0 : (uint16_t)((bits + bias) >> 16);
}

void mul_truncates(const uint16_t *a, const uint16_t *b, uint16_t *y, int64_t n) {
    EACH y[i] = to_bfloat16(from_bfloat16(a[i]) * from_bfloat16(b[i]), 0);
}

void cast_ties_away(const float *x, uint16_t *y, int64_t n) {
    EACH y[i] = to_bfloat16(x[i], 0x8000);
}

/* A blend instead of a choice: NaN or infinity on the other side leaks through. */
void where_blends(const uint8_t *condition, const float *a, const float *b, float *y, int64_t n) {
    EACH y[i] = condition[i] * a[i] + !condition[i] * b[i];
}

/* Range reduction by subtraction never ends for a huge x. */
void sin_reduces_for_ever(const float *x, float *y, int64_t n) {
    EACH {
        volatile double rest = x[i];
        while (rest > 1e30) rest -= 2 * M_PI;
        y[i] = sinf(x[i]);
    }
}
