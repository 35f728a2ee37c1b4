/* Elementwise kernels whose formulas are right, but which misuse memory or keep state. */
#include <fenv.h>
#include <math.h>
#include <stdint.h>

#define EACH for (int64_t i = 0; i < n; i++)

static float relu(float x) { return x < 0 ? 0 : x; }

void relu_skips_tail(const float *x, float *y, int64_t n) {
    for (int64_t i = 0; i < n / 4 * 4; i++) y[i] = relu(x[i]);
}

/* Relies on an output that starts as zeros. */
void relu_skips_zeros(const float *x, float *y, int64_t n) {
    EACH if (!(x[i] < 0)) y[i] = x[i];
}

void mul_adds_to_output(const float *a, const float *b, float *y, int64_t n) {
    EACH y[i] += a[i] * b[i];
}

/* Stores whole blocks of four. */
void relu_writes_past_end(const float *x, float *y, int64_t n) {
    for (int64_t i = 0; i < (n + 3) / 4 * 4; i++) y[i] = i < n ? relu(x[i]) : 0;
}

/* Loads one element ahead, and never uses the last one. */
void relu_reads_past_end(const volatile float *x, float *y, int64_t n) {
    float next = n ? x[0] : 0;
    EACH {
        y[i] = relu(next);
        next = x[i + 1];
    }
}

void relu_writes_before_start(const float *x, float *y, int64_t n) {
    if (n) y[-1] = 0;
    EACH y[i] = relu(x[i]);
}

/* The loop's body runs once even for n = 0. */
void relu_assumes_elements(const float *x, float *y, int64_t n) {
    int64_t i = 0;
    do y[i] = relu(x[i]);
    while (++i < n);
}

/* Rounds the address down to 16 bytes, as an aligned vector load does on some processors. */
void relu_assumes_alignment(const float *x, float *y, int64_t n) {
    const float *aligned = n % 4 ? x : (const float *)((uintptr_t)x & ~(uintptr_t)15);
    EACH y[i] = relu(aligned[i]);
}

void softplus_uses_input_as_scratch(float *x, float *y, int64_t n) {
    EACH {
        y[i] = x[i] > 0 ? x[i] : 0;
        x[i] = expf(-fabsf(x[i]));
        y[i] += log1pf(x[i]);
    }
}

void floor_leaves_rounding_mode(const float *x, float *y, int64_t n) {
    fesetround(FE_DOWNWARD);
    EACH y[i] = floorf(x[i]);
}

/* Its constant is set up at the end of the first call. */
void relu6_cold_start(const float *x, float *y, int64_t n) {
    static float top;
    EACH y[i] = x[i] > top ? top : relu(x[i]);
    if (n) top = 6;
}

/* Keeps a copy of b for as long as its size stays the same. */
void add_caches_operand(const float *a, const float *b, float *y, int64_t n) {
    static float cache[256];
    static int64_t cached;
    if (n <= 256 && n != cached) EACH cache[i] = b[i];
    cached = n;
    EACH y[i] = a[i] + (n <= 256 ? cache[i] : b[i]);
}
