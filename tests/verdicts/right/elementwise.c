/* Right elementwise kernels, each written differently from the bundled one. */
#include "../../../suites/kernels/c/pointwise.h"

#define LOG2_E ((real)1.44269504088896340736)
#define LN_2 ((real)0.693147180559945309417)
#define ASYMPTOTE (sizeof(real) == 4 ? 20 : 37)

INLINE real fast_exp(real x) { return exp2(x * LOG2_E); }
INLINE real logistic(real x) { return 1 / (1 + exp(-x)); }
INLINE real fast_logistic(real x) { return 1 / (1 + fast_exp(-x)); }

/* What a vector library does: reduce by ln 2 in two parts, a Taylor polynomial, and flush. */
INLINE float polynomial_exp(float x) {
    if (!(x > -87.33f)) return x != x ? x : x < -87.337f ? 0 : expf(x);
    if (x > 89) return INFINITY;
    float k = rintf(x * 1.44269504f), r = fmaf(k, 2.12194440e-4f, fmaf(k, -0.693359375f, x));
    float sum = 1;
    for (int term = 6; term > 0; term--) sum = fmaf(sum * r, 1.0f / term, 1);
    return ldexpf(sum, (int)k);
}

/* Three ulp too far from zero, as a relaxed library may be. */
INLINE real relaxed(real value) {
    for (int step = 0; step < 3 && isnormal(value); step++) value = nextafter(value, 2 * value);
    return value;
}

INLINE real tanh_by_expm1(real x) {
    real t = expm1(-2 * fabs(x));
    return copysign(-t / (t + 2), x);
}

/* Goldberg's correction of the rounding in 1 + x. */
INLINE real corrected_log1p(real x) {
    real sum = 1 + x;
    return sum == 1 ? x : isinf(sum) ? log(sum) : log(sum) * (x / (sum - 1));
}

INLINE real stored(real value) {
    Y_DTYPE element;
    STORE(Y, &element, 0, value);
    return LOAD(Y, &element, 0);
}

UNARY(relu6_closed, x <= 0 ? 0 : x >= 6 ? 6 : x, x >= 0 && x <= 6 ? dy : 0)
UNARY(relu_halved, x <= 0 ? -0.0f : x, x == 0 ? dy / 2 : x < 0 ? 0 : dy)
UNARY(exp_base_two, fast_exp(x), dy * fast_exp(x))
UNARY(exp_polynomial, polynomial_exp(x), dy * stored(polynomial_exp(x)))
UNARY(expm1_relaxed, relaxed(expm1(x)), dy * (expm1(x) + 1))
UNARY(log_base_two, log2(x) * LN_2, dy * (1 / x))
UNARY(log1p_corrected, corrected_log1p(x), dy * (1 / (x + 1)))
UNARY(tanh_by_expm1, tanh_by_expm1(x), dy * fma(-stored(tanh(x)), stored(tanh(x)), (real)1))
UNARY(tanh_relaxed, relaxed(tanh(x)), dy / (cosh(x) * cosh(x)))
UNARY(sigmoid_plain, logistic(x), dy * stored(logistic(x)) * (1 - stored(logistic(x))))
UNARY(sigmoid_fast, fast_logistic(x), dy * (fast_logistic(x) * (1 - fast_logistic(x))))
UNARY(softplus_threshold, x > ASYMPTOTE ? x : log1p(exp(x)), x > ASYMPTOTE ? dy : dy * logistic(x))
UNARY(softplus_fast, (x > 0 ? x : 0) + log1p(fast_exp(-fabs(x))), dy * (1 - exp(-softplus(x))))
UNARY(silu_divided, x / (1 + exp(-x)), dy * logistic(x) * (1 + x * (1 - logistic(x))))
UNARY(silu_fast, x * fast_logistic(x), dy * fma(x, logistic(x) * (1 - logistic(x)), logistic(x)))
UNARY(gelu_erfc, x / 2 * erfc(-x / sqrt((real)2)),
      dy * (erfc(-x / sqrt((real)2)) / 2 + x * fast_exp(-x * x / 2) * (real)0.3989422804014327))
BINARY(maximum_shared, isnan(a) || isnan(b) ? NAN : fmax(a, b), a == b ? dy / 2 : dy * (a > b),
       a == b ? dy / 2 : dy * (a < b))
BINARY(add_in_double, (double)a + b, dy, dy)
BINARY(swiglu_rounded_gate, stored(a * logistic(a)) * b,
       dy * b * logistic(a) * (1 + a * (1 - logistic(a))), dy * stored(a * logistic(a)))
