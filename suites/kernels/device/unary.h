/* Functions of one tensor: a thread per element. */
#include "device.h"

/* Both expressions see the input as `x`. */
#define UNARY(name, value, slope)                                                  \
    KERNEL name##_forward(INPUT xs, OUTPUT y, int64_t n) {                         \
        if (THREAD >= n) return;                                                   \
        real x = load(xs, THREAD);                                                 \
        store(y, THREAD, value);                                                   \
    }                                                                              \
    KERNEL name##_backward(INPUT xs, INPUT dy, OUTPUT dx, int64_t n) {             \
        if (THREAD >= n) return;                                                   \
        real x = load(xs, THREAD);                                                 \
        store(dx, THREAD, load(dy, THREAD) * (slope));                             \
    }

FUNCTION real normal_cdf(real x) { return erfc(x * (real)-0.70710678118654752440) / 2; }
FUNCTION real normal_pdf(real x) { return exp(-x * x / 2) * (real)0.39894228040143267794; }

UNARY(relu, x < 0 ? 0 : x, x > 0)
UNARY(relu6, x < 0 ? 0 : x > 6 ? 6 : x, x > 0 && x < 6)
UNARY(sigmoid, logistic(x), logistic(x) * logistic(-x))
UNARY(tanh, tanh(x), 1 - tanh(x) * tanh(x))
UNARY(softplus, larger(x, 0) + log1p(exp(-fabs(x))), logistic(x))
UNARY(silu, x * logistic(x), logistic(x) * (1 + x * logistic(-x)))
UNARY(gelu, x * normal_cdf(x), normal_cdf(x) + x * normal_pdf(x))
UNARY(exp, exp(x), exp(x))
UNARY(expm1, expm1(x), exp(x))
UNARY(log1p, log1p(x), 1 / (1 + x))
