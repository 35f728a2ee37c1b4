// Kernels whose failures have a smallest case, a pattern or a convention to be found.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#define KERNEL(name) void name(const float *x, float *y, int64_t n)
#define EACH for (int64_t i = 0; i < n; i++)

static float clamp(float v) { return v < 0 ? 0 : v > 6 ? 6 : v; }

KERNEL(no_upper_clamp) { EACH y[i] = x[i] < 0 ? 0 : x[i]; }
KERNEL(no_tail) { n = n / 8 * 8; EACH y[i] = clamp(x[i]); }
KERNEL(loses_nan) { EACH y[i] = fminf(fmaxf(x[i], 0), 6); }
KERNEL(flushes) { EACH y[i] = fabsf(x[i]) < 0x1p-126f ? 0 : clamp(x[i]); }
KERNEL(short_scratch) { EACH y[i] = i < 300 ? clamp(x[i]) : -1; }
KERNEL(wrong_from_65) { EACH y[i] = i < 64 ? clamp(x[i]) : -1; }
KERNEL(in_place) { EACH y[i] = ((float *)x)[i] = clamp(x[i]); }
KERNEL(adds_to_output) { EACH y[i] += clamp(x[i]); }
KERNEL(inexact) { EACH y[i] = clamp(x[i]) > 1 ? clamp(x[i]) * (1 + 0x1p-21f) : clamp(x[i]); }
KERNEL(aborts_on_infinity) { EACH { if (x[i] == INFINITY) abort(); y[i] = clamp(x[i]); } }
KERNEL(hangs_on_nan) { EACH { for (volatile float v = x[i]; v != v;) {} y[i] = clamp(x[i]); } }
KERNEL(reads_whole_vectors) {
    if (n) (void)((volatile const float *)x)[(n + 3) / 4 * 4 - 1];
    EACH y[i] = clamp(x[i]);
}
KERNEL(needs_alignment) { if ((uintptr_t)x % 32) abort(); EACH y[i] = clamp(x[i]); }

// Two faults each.
KERNEL(narrow_index_loses_nan) { EACH y[i] = fminf(fmaxf(x[(uint8_t)i], 0), 6); }
KERNEL(narrow_index_wrong_tail) { EACH y[i] = i < n / 4 * 4 ? clamp(x[(uint8_t)i]) : -1; }
KERNEL(wrong_tail_loses_nan) { EACH y[i] = i < n / 8 * 8 ? fminf(fmaxf(x[i], 0), 6) : -1; }
KERNEL(crashes_at_two_lines) {
    if (n == 3) *(volatile int *)0 = 1;
    EACH y[i] = clamp(x[i]);
    if (n > 40) *(volatile int *)8 = 2;
}

// One fault each, which shows at many sizes and in many profiles.
KERNEL(wrong_tail) { EACH y[i] = i < n / 8 * 8 ? clamp(x[i]) : -1; }
KERNEL(wrong_for_rare_values) { EACH y[i] = x[i] > 2.5f && x[i] < 3 ? 0 : clamp(x[i]); }
KERNEL(no_lower_clamp) { EACH y[i] = x[i] > 6 ? 6 : x[i]; }

void truncating_divide(const int32_t *a, const int32_t *b, int32_t *y, int64_t n) {
    EACH y[i] = b[i] == -1 ? (int32_t)(0u - a[i]) : a[i] / b[i];
}
